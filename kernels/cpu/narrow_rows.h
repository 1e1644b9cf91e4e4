// The row engine's passes over a block of short rows. They are transposed on the way in and out,
// so that each row has a lane throughout.
#pragma once

#include "kernels/cpu/packed_rows.h"
#include "kernels/cursor.h"
#include "kernels/math/row_steps.h"

namespace lf::inline LF_TARGET {

inline constexpr int kNarrowDim = 16;
// Rows stored by columns need no transposing on the way in, so longer ones gain too.
inline constexpr int kNarrowColumns = 64;

// Whether each of the first `inputs` is stored by columns or broadcast, and not all are broadcast.
template <class T>
bool has_narrow_columns(const RowProblem<T>& problem, int inputs) {
  bool by_columns = false;
  for (const Source& rows : std::span(problem.rows, inputs)) {
    if (rows.element_stride == 1 && rows.inner_stride != 0) return false;
    by_columns |= rows.element_stride != 1;
  }
  return by_columns && problem.dim <= kNarrowColumns;
}

template <class T, class Pass, int MostDim>
class NarrowRows {
  using V = Vec<Exact<T>>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kElements = Pass::kElements;

 public:
  // Short rows leave a formula waiting on its own results, so several blocks go through each step
  // together.
  static constexpr int kTogether = MostDim == kNarrowDim ? 4 : 2;
  static int together(const RowInputs<kElements>& inputs) {
    return MostDim > kNarrowDim && inputs.reach == Reach::kMemory ? 1 : kTogether;
  }
  static int64_t height(const RowInputs<kElements>& /*inputs*/) { return kLanes; }

  // Passes 1 and 2: x·x, and the rest of the Gram matrix. `find_shifts` turns the anchor's products
  // into the shifts.
  template <class F>
  void take_dots(const RowInputs<kElements>& inputs, const Places& places, const F& find_shifts,
                 V* sums) {
    dim_ = static_cast<int>(inputs.dim);
    count_ = places.count;
    for (int k = 0; k < kElements; ++k) gather(inputs.rows[k], places, k);
    const auto anchor_dots = add_up<Pass::kRows>([](const V* rows, V* into) {
      LF_UNROLL
      for (int k = 0; k < Pass::kRows; ++k) into[k] = fma(rows[0], rows[k], into[k]);
    });
    const V* shift = find_shifts(anchor_dots.term);
    if constexpr (Pass::kSums > 0) {
      const auto found = add_up<Pass::kSums>([shift](V* rows, V* into) {
        to_basis<Pass::kRows>(rows, shift);
        Pass::accumulate(rows, into);
      });
      LF_UNROLL
      for (int k = 0; k < Pass::kSums; ++k) sums[k] = found[k];
    }
  }

  [[gnu::noinline, gnu::flatten]] void combine(const V* /*shift*/, const RowOutput<V>* outputs,
                                               int output_count) const {
    for (const RowOutput<V>* output = outputs; output < outputs + output_count; ++output) {
      const int width = dim_ + output->time_column;
      V columns[MostDim + 1];
      columns[0] = output->time;
      for (int at = 0; at < dim_; ++at)
        columns[output->time_column + at] = weighted_sum<kElements>(output->weights, cells_[at]);
      with_format<T, kConvertsHalves>(output->out.data, output->out.format, [&](auto* data) {
        scatter(columns, width, data + output->first * width);
      });
    }
  }

 private:
  // Calls add(each component's cells, sums), in runs that keep the chain of roundings short.
  template <int Count, class F>
  [[gnu::always_inline]] Terms<V, Count> add_up(const F& add) {
    const auto run = [&](int first) __attribute__((always_inline)) {
      auto sums = Terms<V, Count>::zeros();
      const int end = MostDim > kNarrowDim && first + kNarrowDim < dim_ ? first + kNarrowDim : dim_;
      for (int at = first; at < end; ++at) add(cells_[at], sums.term);
      return sums;
    };
    Terms<V, Count> sums = run(0);
    for (int first = kNarrowDim; first < MostDim && first < dim_; first += kNarrowDim)
      sums = sums + run(first);
    return sums;
  }

  [[gnu::noinline, gnu::flatten]] void gather(const Source& rows, const Places& places, int k) {
    const int dim = dim_;
    with_format<T, kConvertsHalves>(rows.data, rows.format, [&](const auto* data) {
      const auto* first = data + places.first(rows);
      if (rows.element_stride != 1) {
        for (int at = 0; at < dim; ++at, first += rows.element_stride) {
          prefetch_ahead(first);
          cells_[at][k] = load_stored<V>(first, places.count);
        }
      } else if (rows.inner_stride == 0 && places.is_one_run()) {
        for (int at = 0; at < dim; ++at) cells_[at][k] = load_stored<V>(first + at, 1)[0];
      } else if (rows.inner_stride <= kMostPacked<V> && dim <= rows.inner_stride &&
                 places.is_one_run() && places.count == kLanes) {
        unpack_columns<V>(first, static_cast<int>(rows.inner_stride), dim,
                          [&](int at, V column) { cells_[at][k] = column; });
      } else {
        int64_t offsets[kLanes];
        places.find(rows, offsets);
        for (int at = 0; at < dim; at += kLanes) {
          const int lanes = static_cast<int>(least(kLanes, dim - at));
          const auto row = [&](int index) {
            // Skipping a line here would mislead the hardware's prefetcher.
            prefetch_ahead(data + offsets[index] + at);
            return load_stored<V>(data + offsets[index] + at, lanes);
          };
          transpose_square<Exact<T>>(row, lanes,
                                     [&](int column, V value) { cells_[at + column][k] = value; });
        }
      }
    });
  }

  template <class U>
  void scatter(const V* columns, int width, U* out) const {
    if (width <= kMostPacked<V> && count_ == kLanes) return pack_columns(columns, width, out);
    for (int at = 0; at < width; at += kLanes) {
      const int lanes = static_cast<int>(least(kLanes, width - at));
      transpose_square<Exact<T>>([&](int k) { return columns[at + (k < lanes ? k : 0)]; }, count_,
                                 [=](int row, V value) {
                                   prefetch_ahead<1>(out + row * width + at);
                                   store_rounded(value, out + row * width + at, lanes);
                                 });
    }
  }

  int dim_;
  int count_;
  V cells_[MostDim][kElements];  // in the basis, after pass 2
};

}  // namespace lf::inline LF_TARGET
