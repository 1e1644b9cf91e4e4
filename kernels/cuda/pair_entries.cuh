// From a thread's product to its gap on the GPU, redone from the rows where it has cancelled.
#pragma once

#include "kernels/cuda/halves.cuh"
#include "kernels/cuda/pair_operands.cuh"
#include "kernels/pair/jobs.h"

namespace lf::inline LF_TARGET {

// Up to this width a thread redoes its own entry; beyond it the warp shares the work.
inline constexpr int kSoloRedoDim = 16;

template <class T>
struct ColumnCursor {
  int64_t column;
  __device__ T load(const T* row) const { return row[column]; }
  __device__ T load(StoredRow row) const {
    return Cells<T, kSingle<T>>({{row.data}, row.format}, 0)[column];
  }
  __device__ bool is(int64_t index) const { return index == column; }
};

// The lanes of a warp hold entries of one row.
template <class T>
struct Entry {
  int64_t row;
  int64_t column;
  bool valid;  // inside the problem; other threads only keep the warp whole
  bool redone;
  T gap;
  Polar<T> x;
  Polar<T> y;
};

// The entries of one batch entry. The whole warp must make each call.
template <class T>
struct Entries {
  const PairOperands<T>& operands;
  T curv;
  T threshold;
  int64_t batch;

  __device__ __forceinline__ void set_gap(Entry<T>& entry, const PairTerms<T>& terms, T product,
                                          bool forced) const {
    const Side<T>& x = operands.x.side;
    entry.gap = terms.gap(product);
    entry.redone = entry.valid && entry.gap < threshold * terms.scale;
    if (entry.redone && same_row(x.polar(batch * x.count + entry.row), entry.y)) {
      entry.redone = false;
      entry.gap = 0;
    }
    entry.redone |= entry.valid && forced;
    const T angular = exact_angular(entry, false);
    if (entry.redone) entry.gap = terms.radial + angular;
  }

  __device__ __forceinline__ AngleTerms<T> angle_terms(Entry<T>& entry, const PairTerms<T>& pair,
                                                       T product) const {
    AngleTerms<T> terms(entry.x, entry.y, pair.scale - product);
    entry.redone = entry.valid && terms.cancelled(pair.scale, threshold);
    const T exact = exact_angular(entry, terms.flipped());
    if (entry.redone) terms.redo(exact);
    return terms;
  }

 private:
  // The angular term of a redone entry.
  __device__ __forceinline__ T exact_angular(const Entry<T>& entry, bool flipped) const {
    if (operands.dim <= kSoloRedoDim) {
      return entry.redone ? angular_of(entry.row, entry.column, flipped, false) : 0;
    }
    T own = 0;
    for (unsigned bits = __ballot_sync(kAllLanes, entry.redone); bits != 0; bits &= bits - 1) {
      const int owner = __ffs(static_cast<int>(bits)) - 1;
      const int64_t column = __shfl_sync(kAllLanes, entry.column, owner);
      const bool owner_flipped = __shfl_sync(kAllLanes, int{flipped}, owner) != 0;
      const T angular = angular_of(entry.row, column, owner_flipped, true);
      if (owner == lane_index()) own = angular;
    }
    return own;
  }

  // By one thread, or by the whole warp.
  __device__ T angular_of(int64_t row, int64_t column, bool flipped, bool by_warp) const {
    const Side<T>& x = operands.x.side;
    const Side<T>& y = operands.y.side;
    const Chord<T> chord(x.norm[batch * x.count + row], y.norm[batch * y.count + column], curv,
                         flipped);
    const T* x_row = row_at(x.source, batch, row);
    const T* y_row = row_at(y.source, batch, column);
    T squares = 0;
    for (int64_t at = by_warp ? lane_index() : 0; at < operands.dim; at += by_warp ? kWarp : 1) {
      const T element = chord.element(x_row[at], y_row[at]);
      squares = fma(element, element, squares);
    }
    return chord.angular(by_warp ? sum_across(squares) : squares);
  }
};

}  // namespace lf::inline LF_TARGET
