// The row engine's passes over a block of long rows, with the lanes along a row.
#pragma once

#include "kernels/cpu/row/row_block.h"
#include "kernels/math/row/passes.h"

namespace lf::inline LF_TARGET {

// All of the rows have one format.
template <class T, class Pass>
class LongRows {
  using V = Vec<Exact<T>>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kRows = Pass::kRows;
  static constexpr int kElements = Pass::kElements;

 public:
  static constexpr int kTogether = 1;

  // A block stays in L1 from the first pass to the last.
  static int64_t height(const RowInputs<kElements>& inputs) {
    const int64_t fitting = (32 << 10) / (inputs.dim * kElements * int64_t{sizeof(T)});
    return inputs.combines ? min(kLanes, max(1, fitting)) : kLanes;
  }

  // As in ShortRows. A row that keeps much of its length when it is split has not cancelled, so
  // its sums follow from those of pass 1; only the others are read again.
  template <class F>
  void take_dots(const RowInputs<kElements>& inputs, const RowPositions& positions,
                 const F& find_shifts, V* sums) {
    inputs_ = &inputs;
    count_ = positions.count;
    for (int k = 0; k < kElements; ++k) positions.find(inputs.rows[k], offsets_[k]);
    V dots[1 + Pass::kSums];
    const unsigned rows = (1U << count_) - 1;
    sum_rows<1 + Pass::kSums, false>(rows, nullptr, dots);
    V anchor_dots[kRows];
    for (int k = 0; k < kRows; ++k) anchor_dots[k] = dots[Pass::dot_index(0, k)];
    const V* shift = find_shifts(anchor_dots);
    if constexpr (Pass::kSums > 0) {
      const unsigned cancelled = derive_dots(dots, shift, sums) & rows;
      if (cancelled == 0) return;
      sum_rows<Pass::kSums, true>(cancelled, shift, dots);
      for (int k = 0; k < Pass::kSums; ++k)
        sums[k] = where(lanes_of<Exact<T>>(cancelled), dots[k], sums[k]);
    }
  }

  [[gnu::noinline, gnu::flatten]] void combine(const V* shift, const RowOutput<V>* outputs,
                                               int output_count) const {
    for (const RowOutput<V>& output : std::span(outputs, output_count)) {
      with_format<T, kConvertsHalves>(output.out.data, output.out.format, [&](auto* to) {
        const int64_t dim = inputs_->dim;
        const int64_t width = dim + output.time_column;
        for_each_row<true>((1U << count_) - 1, shift, [&](int row, const auto& read) {
          auto* const out = to + (output.first + row) * width + output.time_column;
          V weight[kElements];
          for (int k = 0; k < kElements; ++k) weight[k] = output.weights[k][row];
          if (output.time_column > 0) store_one(output.time[row], out - 1);
          for_each_vector<V>(dim, [&](int64_t at, auto... lanes) {
            V parts[kElements];
            read(parts, at, lanes...);
            prefetch_ahead<1>(out + at);
            store_rounded(weighted_sum<kElements>(weight, parts), out + at, lanes...);
          });
        });
      });
    }
  }

 private:
  // Calls body(row, read) for each row whose bit is set. read(elements, at, lanes...) loads a
  // vector of each input, or of each basis vector.
  template <bool InBasis, class F>
  void for_each_row(unsigned rows, const V* shifts, const F& body) const {
    const Source* const sources = inputs_->rows;
    with_format<T, kConvertsHalves>(sources->data, sources->format, [&]<class U>(const U*) {
      for (; rows != 0; rows &= rows - 1) {
        const int row = __builtin_ctz(rows);
        const U* from[kElements];
        V shift[kRows];
        for (int k = 0; k < kElements; ++k)
          from[k] = static_cast<const U*>(sources[k].data) + offsets_[k][row];
        for (int k = 1; InBasis && k < kRows; ++k) shift[k] = shifts[k][row];
        body(row, [&](V* elements, int64_t at, auto... lanes) {
          LF_UNROLL
          for (int k = 0; k < kElements; ++k) {
            if (!InBasis) prefetch_ahead(from[k] + at);
            elements[k] = load_stored<V>(from[k] + at, lanes...);
          }
          if constexpr (InBasis) to_basis<kRows>(elements, shift);
        });
      }
    });
  }

  // The sums of pass 2; or x·x, and then those sums taken over the rows as they are.
  template <int Sums, bool InBasis>
  [[gnu::noinline, gnu::flatten]] void sum_rows(unsigned rows, const V* shift, V* dots) const {
    const int64_t dim = inputs_->dim;
    V sums[Sums][kLanes];
    for (unsigned rest = ~rows & ((1U << kLanes) - 1); rest != 0; rest &= rest - 1) {
      for (int k = 0; k < Sums; ++k) sums[k][__builtin_ctz(rest)] = 0;
    }
    for_each_row<InBasis>(rows, shift, [&](int row, const auto& read) {
      // Two sets of sums hide the FMA's latency and halve the rounding chain.
      auto even = Terms<V, Sums>::zeros();
      auto odd = even;
      const auto add = [&](V* into, int64_t at, auto... lanes) {
        V elements[kElements];
        read(elements, at, lanes...);
        if (!InBasis) into[0] = fma(elements[0], elements[0], into[0]);
        Pass::accumulate(elements, into + !InBasis);
      };
      int64_t first = 0;
      for (; first + 2 * kLanes <= dim; first += 2 * kLanes) {
        add(even.term, first);
        add(odd.term, first + kLanes);
      }
      for_each_vector<V>(dim - first,
                         [&](int64_t at, auto... lanes) { add(even.term, first + at, lanes...); });
      LF_UNROLL
      for (int k = 0; k < Sums; ++k) sums[k][row] = even[k] + odd[k];
    });
    for (int k = 0; k < Sums; ++k) dots[k] = sum_each(sums[k]);
  }

  // Returns a bit for each row whose dots have cancelled.
  [[gnu::noinline, gnu::flatten]] static unsigned derive_dots(const V* row_dots, const V* shift,
                                                              V* dots) {
    const auto shift_of = [&](int k) { return k < kRows ? shift[k] : V(0); };
    const auto raw = [&](int k, int l) { return row_dots[Pass::dot_index(k, l)]; };
    auto cancelled = V(0) < V(0);
    LF_UNROLL
    for (int l = 1; l < kElements; ++l) {
      const V with_anchor = raw(0, l) - shift_of(l) * raw(0, 0);
      dots[Pass::dot_index(0, l) - 1] = with_anchor;
      LF_UNROLL
      for (int k = 1; k < kRows; ++k) {
        if (k > l) continue;
        const V product = raw(k, l) - shift_of(l) * raw(0, k) - shift[k] * with_anchor;
        dots[Pass::dot_index(k, l) - 1] = product;
        if (k == l)
          cancelled = cancelled | !(3 * product > raw(k, k) + shift[k] * shift[k] * raw(0, 0));
      }
    }
    return lane_bits(cancelled);
  }

  const RowInputs<kElements>* inputs_;
  int count_;
  int64_t offsets_[kElements][kLanes];
};

}  // namespace lf::inline LF_TARGET
