// The three passes of the row engine over a block of rows. Between passes each lane holds one row's
// numbers, so a formula serves the whole block. Within a pass the lanes run along a row, unless the
// rows are narrow: those are transposed on the way in and out, and keep a lane each throughout.
#pragma once

#include "kernels/cpu/vec.h"
#include "kernels/math/row_steps.h"

namespace lf::inline LF_TARGET {

// `Elements` counts the input rows and, if there is one, the upstream row.
template <class T, int Rows, int Elements>
struct RowBlock {
  using V = Vec<Exact<T>>;
  static constexpr int kLanes = V::kLanes;

  int64_t dim;
  int count;
  const T* source[Elements][kLanes];

  // The hardware's prefetcher stops at each page, so the first pass gets help.
  static constexpr int kAhead = 2048 / sizeof(T);
  static constexpr int kNarrowDim = 16;
  V narrow[Elements][kNarrowDim];

  // One weighted sum per row, written with the rows adjacent.
  struct Output {
    T* data;
    int time_column;
    const V* weights;
    V time;
  };

  // The lanes past `count` must have sources too.
  [[gnu::noinline]] void gather_narrow_rows() {
    for (int k = 0; k < Elements; ++k) {
      for (int at = 0; at < dim; at += kLanes) {
        const int lanes = static_cast<int>(least(kLanes, dim - at));
        transpose_square<Exact<T>>(
            [&](int row) {
              __builtin_prefetch(source[k][row] + at + kAhead);
              return V::load(source[k][row] + at, lanes);
            },
            lanes, [&](int column, V value) { narrow[k][at + column] = value; });
      }
    }
  }

  // Pass 1: x·x, then the sums of pass 2 taken over the rows as they are.
  template <class Pass>
  [[gnu::noinline]] void row_dots(V* dots) const {
    reduce<1 + Pass::kSums, false>(~0U, nullptr, dots, [](const V* rows, V* sums) {
      sums[0] = fma(rows[0], rows[0], sums[0]);
      Pass::accumulate(rows, sums + 1);
    });
  }

  // Pass 2. A row that keeps much of its length when it is split has not cancelled, so its sums
  // follow from those of pass 1; only the others are read again.
  template <class Pass>
  [[gnu::noinline]] void basis_dots(const V* row_dots, const V* shift, V* dots) const {
    const auto shift_of = [&](int k) { return k < Rows ? shift[k] : V(0); };
    const auto raw = [&](int k, int l) { return row_dots[gram_index(k, l)]; };
    auto cancelled = V(0) < V(0);
    LF_UNROLL
    for (int l = 1; l < Elements; ++l) {
      const V with_anchor = raw(0, l) - shift_of(l) * raw(0, 0);
      dots[gram_index(0, l) - 1] = with_anchor;
      LF_UNROLL
      for (int k = 1; k < Rows; ++k) {
        if (k > l) continue;
        const V product = raw(k, l) - shift_of(l) * raw(0, k) - shift[k] * with_anchor;
        dots[gram_index(k, l) - 1] = product;
        if (k == l)
          cancelled = cancelled | !(3 * product > raw(k, k) + shift[k] * shift[k] * raw(0, 0));
      }
    }
    const unsigned rows = lane_bits(cancelled) & ((1U << count) - 1);
    if (rows == 0) return;
    V exact[Pass::kSums];
    reduce<Pass::kSums, true>(rows, shift, exact,
                              [](const V* basis, V* sums) { Pass::accumulate(basis, sums); });
    for (int k = 0; k < Pass::kSums; ++k) dots[k] = choose(cancelled, exact[k], dots[k]);
  }

  // Each row serves every output while it is in L1.
  [[gnu::noinline]] void combine(const V* shift, const Output* outputs, int output_count) const {
    const int64_t width = dim;
    if (width <= kNarrowDim) {
      for (int k = 0; k < output_count; ++k) combine_narrow(shift, outputs[k]);
      return;
    }
    for (int row = 0; row < count; ++row) {
      const Reader<true> read(*this, row, shift);
      for (const Output* output = outputs; output < outputs + output_count; ++output) {
        T* const out = output->data + row * (width + output->time_column) + output->time_column;
        if (output->time_column > 0) out[-1] = T(output->time[row]);
        V weight[Elements];
        for (int k = 0; k < Elements; ++k) weight[k] = output->weights[k][row];
        for_each_vector<V>(width, [&](int64_t at, auto... lanes) {
          V basis[Elements];
          read(basis, at, lanes...);
          weighted_sum<Elements>(weight, basis).store(out + at, lanes...);
        });
      }
    }
  }

 private:
  void combine_narrow(const V* shift, const Output& output) const {
    const int64_t width = dim + output.time_column;
    V columns[kNarrowDim + 1];
    columns[0] = output.time;
    for (int at = 0; at < dim; ++at) {
      V basis[Elements];
      read_narrow<true>(basis, at, shift);
      columns[output.time_column + at] = weighted_sum<Elements>(output.weights, basis);
    }
    for (int at = 0; at < width; at += kLanes) {
      const int lanes = static_cast<int>(least(kLanes, width - at));
      T* const out = output.data + at;
      transpose_square<Exact<T>>([&](int k) { return columns[at + (k < lanes ? k : 0)]; }, count,
                                 [=](int row, V value) {
                                   __builtin_prefetch(out + row * width + kAhead, 1);
                                   value.store(out + row * width, lanes);
                                 });
    }
  }

  template <bool InBasis>
  void read_narrow(V* elements, int at, const V* shift) const {
    LF_UNROLL
    for (int k = 0; k < Elements; ++k) elements[k] = narrow[k][at];
    if constexpr (InBasis) to_basis<Rows>(elements, shift);
  }

  // One row's pointers and shifts, held in registers.
  template <bool InBasis>
  struct Reader {
    const T* from[Elements];
    V shift[Rows];

    Reader(const RowBlock& block, int row, const V* shifts) {
      for (int k = 0; k < Elements; ++k) from[k] = block.source[k][row];
      if constexpr (InBasis) {
        for (int k = 1; k < Rows; ++k) shift[k] = shifts[k][row];
      }
    }
    [[gnu::always_inline]] void operator()(V* elements, int64_t at, auto... lanes) const {
      LF_UNROLL
      for (int k = 0; k < Elements; ++k) elements[k] = V::load(from[k] + at, lanes...);
      if constexpr (InBasis) to_basis<Rows>(elements, shift);
    }
  };

  // For the rows whose bit is set.
  template <int Sums, bool InBasis, class F>
  [[gnu::always_inline]] void reduce(unsigned rows, const V* shift, V* dots,
                                     const F& accumulate) const {
    if (dim <= kNarrowDim) {
      for (int k = 0; k < Sums; ++k) dots[k] = 0;
      for (int at = 0; at < dim; ++at) {
        V elements[Elements];
        read_narrow<InBasis>(elements, at, shift);
        accumulate(elements, dots);
      }
      return;
    }
    V sums[Sums][kLanes];
    for (int row = 0; row < kLanes; ++row) {
      if (row >= count || (rows >> row & 1U) == 0) {
        for (int k = 0; k < Sums; ++k) sums[k][row] = 0;
        continue;
      }
      const Reader<InBasis> read(*this, row, shift);
      const auto step = [&](V * into, int64_t at, auto... lanes) __attribute__((always_inline)) {
        V elements[Elements];
        read(elements, at, lanes...);
        accumulate(elements, into);
        LF_UNROLL
        for (int k = 0; !InBasis && k < Elements; ++k)
          __builtin_prefetch(read.from[k] + at + kAhead);
      };
      // Two sets of sums hide the FMA's latency and halve the rounding chain.
      V even[Sums];
      V odd[Sums];
      LF_UNROLL
      for (int k = 0; k < Sums; ++k) even[k] = odd[k] = 0;
      int64_t at = 0;
      for (; at + 2 * kLanes <= dim; at += 2 * kLanes) {
        step(even, at);
        step(odd, at + kLanes);
      }
      if (at + kLanes <= dim) {
        step(even, at);
        at += kLanes;
      }
      if (at < dim) step(odd, at, static_cast<int>(dim - at));
      LF_UNROLL
      for (int k = 0; k < Sums; ++k) sums[k][row] = even[k] + odd[k];
    }
    for (int k = 0; k < Sums; ++k) dots[k] = sum_each(sums[k]);
  }
};

}  // namespace lf::inline LF_TARGET
