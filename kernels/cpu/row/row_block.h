// Where the rows of a block lie in memory.
#pragma once

#include <span>

#include "kernels/api/row.h"
#include "kernels/cpu/simd/lanes.h"

namespace lf::inline LF_TARGET {

// A block's rows on the grid.
struct RowPositions {
  int64_t outer;
  int64_t inner;
  int64_t wrap;  // the grid's inner size
  int count;

  bool is_one_run() const { return inner + count <= wrap; }
  int64_t first(const Source& rows) const { return offset_of(rows, outer, inner); }
  void advance() {
    for (inner += count; inner >= wrap; inner -= wrap) ++outer;
  }

  // Each row's offset in `rows`. The spare lanes repeat the first row.
  template <int Lanes>
  [[gnu::always_inline]] void find(const Source& rows, int64_t (&offsets)[Lanes]) const {
    const int64_t start = first(rows);
    if (count == Lanes && is_one_run()) {
      const int64_t stride = rows.inner_stride;
      LF_UNROLL
      for (int row = 0; row < Lanes; ++row) offsets[row] = start + row * stride;
      return;
    }
    RowPositions at{outer, inner, wrap, 1};
    for (int row = 0; row < Lanes; ++row, at.advance())
      offsets[row] = row < count ? offset_of(rows, at.outer, at.inner) : start;
  }
};

// A row op's inputs, then the extra rows of a derivative.
template <int Elements>
struct RowInputs {
  Source rows[Elements];
  int64_t dim;
  bool combines;  // the op has a third pass
};

// One weighted sum for each of a block's rows, from row `first` of `out` on.
template <class V>
struct RowOutput {
  Destination out;
  int64_t first;
  int time_column;
  const V* weights;
  V time;
};

// The hardware's prefetcher stops at each page, so the first pass over the rows gets help.
template <int Writes = 0>
[[gnu::always_inline]] inline void prefetch_ahead(const void* cell) {
  constexpr int kBytesAhead = 2752;
  __builtin_prefetch(static_cast<const char*>(cell) + kBytesAhead, Writes);
}

// Element `index` of each row, one to a lane.
template <class T>
[[gnu::noinline]] Vec<Exact<T>> one_per_row(const Source& rows, const RowPositions& positions,
                                            int64_t index) {
  using V = Vec<Exact<T>>;
  V lanes = 0;
  with_format<T, kConvertsHalves>(rows.data, rows.format, [&]<class U>(const U* data) {
    data += index;
    if (positions.is_one_run() && rows.inner_stride == 1) {
      lanes = load_stored<V>(data + positions.first(rows), positions.count);
      return;
    }
    int64_t offsets[V::kLanes];
    positions.find(rows, offsets);
    if constexpr (Real<U>) {
      lanes = V::from_lanes([&](int row) { return data[offsets[row]]; });
    } else {
      U gathered[V::kLanes];
      for (int row = 0; row < V::kLanes; ++row) gathered[row] = data[offsets[row]];
      lanes = load_stored<V>(gathered);
    }
  });
  return lanes;
}

}  // namespace lf::inline LF_TARGET
