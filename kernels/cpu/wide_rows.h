// The row engine's passes over a block of long rows, with the lanes along a row.
#pragma once

#include <memory>

#include "kernels/cpu/row_places.h"
#include "kernels/math/row_steps.h"

namespace lf::inline LF_TARGET {

// Rows are read in place if all have one format. Others pass through a copy that stays in cache.
template <class T, class Pass>
class WideRows {
  using V = Vec<Exact<T>>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kRows = Pass::kRows;
  static constexpr int kElements = Pass::kElements;

 public:
  static constexpr int kTogether = 1;

  // A block stays in cache from the first pass to the last. Rows stored by columns share their
  // cache lines, so those blocks are full.
  static int64_t height(const RowInputs<kElements>& inputs) {
    constexpr int64_t kBlockBytes = 65536;
    if (inputs.by_columns()) return kLanes;
    return least(kLanes, most(1, kBlockBytes / (inputs.dim * kElements * int64_t{sizeof(T)})));
  }

  // As in NarrowRows. A row that keeps much of its length when it is split has not cancelled, so
  // its sums follow from those of pass 1; only the others are read again.
  template <class F>
  void take_dots(const RowInputs<kElements>& inputs, const Places& places, const F& find_shifts,
                 V* sums) {
    locate(inputs, places);
    V dots[1 + Pass::kSums];
    row_dots(dots);
    V anchor_dots[kRows];
    for (int k = 0; k < kRows; ++k) anchor_dots[k] = dots[gram_index(0, k)];
    const V* shift = find_shifts(anchor_dots);
    if constexpr (Pass::kSums > 0) basis_dots(dots, shift, sums);
  }

  // Each row serves every output while it is in L1.
  [[gnu::noinline, gnu::flatten]] void combine(const V* shift, const RowOutput<V>* outputs,
                                               int output_count) const {
    const int64_t dim = dim_;
    with_reader<true>([&](auto read) {
      for (int row = 0; row < count_; ++row) {
        read.start(*this, row, shift);
        for (const RowOutput<V>* output = outputs; output < outputs + output_count; ++output) {
          V weight[kElements];
          for (int k = 0; k < kElements; ++k) weight[k] = output->weights[k][row];
          with_format<T, kConvertsHalves>(output->out.data, output->out.format, [&](auto* out) {
            out += (output->first + row) * (dim + output->time_column) + output->time_column;
            if (output->time_column > 0) store_rounded(V(output->time[row]), out - 1, 1);
            for_each_vector<V>(dim, [&](int64_t at, auto... lanes) {
              V basis[kElements];
              read(basis, at, lanes...);
              store_rounded(weighted_sum<kElements>(weight, basis), out + at, lanes...);
            });
          });
        }
      }
    });
  }

 private:
  [[gnu::noinline]] void locate(const RowInputs<kElements>& inputs, const Places& places) {
    dim_ = inputs.dim;
    count_ = places.count;
    format_ = inputs.rows[0].format;
    for (const Source& rows : inputs.rows) {
      if (rows.format != inputs.rows[0].format || rows.element_stride != 1)
        format_ = Format::kNative;
    }
    for (int k = 0; k < kElements; ++k) {
      const Source& rows = inputs.rows[k];
      data_[k] = rows.data;
      places.find(rows, offsets_[k]);
      if (rows.format == format_ && rows.element_stride == 1) continue;
      if (copied_rows_ < count_) copies_.reset(new T[kElements * count_ * dim_]);
      copied_rows_ = static_cast<int>(most(copied_rows_, count_));
      copy(rows, k);
    }
  }

  [[gnu::noinline, gnu::flatten]] void copy(const Source& rows, int k) {
    const int64_t dim = dim_;
    const int count = count_;
    T* const to = copies_.get() + k * count * dim;
    with_format<T, kConvertsHalves>(rows.data, rows.format, [&]<class U>(const U* data) {
      for (int row = 0; rows.element_stride == 1 && row < count; ++row) {
        for_each_vector<V>(dim, [=, from = data + offsets_[k][row]](int64_t at, auto... lanes) {
          prefetch_ahead(from + at);
          load_stored<V>(from + at, lanes...).store(to + row * dim + at, lanes...);
        });
      }
      for (int64_t at = 0; rows.element_stride != 1 && at < dim; at += kLanes) {
        const int lanes = static_cast<int>(least(kLanes, dim - at));
        const auto column = [&](int index) {
          const U* cells =
              data + offsets_[k][0] + (at + (index < lanes ? index : 0)) * rows.element_stride;
          // Each column is a stream of its own: too many for the hardware's prefetcher.
          __builtin_prefetch(cells + 128 / sizeof(U));
          return load_stored<V>(cells, count);
        };
        transpose_square<Exact<T>>(
            column, count, [=](int row, V value) { value.store(to + row * dim + at, lanes); });
      }
    });
    data_[k] = to;
    for (int row = 0; row < count; ++row) offsets_[k][row] = row * dim;
  }

  // One row's pointers and shifts, held in registers.
  template <class U, bool InBasis>
  struct Reader {
    const U* from[kElements];
    V shift[kRows];

    void start(const WideRows& block, int row, const V* shifts) {
      for (int k = 0; k < kElements; ++k)
        from[k] = static_cast<const U*>(block.data_[k]) + block.offsets_[k][row];
      if constexpr (InBasis) {
        for (int k = 1; k < kRows; ++k) shift[k] = shifts[k][row];
      }
    }
    void operator()(V* elements, int64_t at, auto... lanes) const {
      LF_UNROLL
      for (int k = 0; k < kElements; ++k) {
        elements[k] = load_stored<V>(from[k] + at, lanes...);
        if constexpr (!InBasis) prefetch_ahead(from[k] + at);
      }
      if constexpr (InBasis) to_basis<kRows>(elements, shift);
    }
  };

  template <bool InBasis, class F>
  void with_reader(const F& body) const {
    with_format<T, kConvertsHalves>(data_[0], format_,
                                    [&]<class U>(const U*) { body(Reader<U, InBasis>{}); });
  }

  // Pass 1: x·x, then the sums of pass 2 taken over the rows as they are.
  [[gnu::noinline, gnu::flatten]] void row_dots(V* dots) const {
    reduce<1 + Pass::kSums, false>(~0U, nullptr, dots, [](const V* rows, V* sums) {
      sums[0] = fma(rows[0], rows[0], sums[0]);
      Pass::accumulate(rows, sums + 1);
    });
  }

  [[gnu::noinline, gnu::flatten]] void basis_dots(const V* row_dots, const V* shift,
                                                  V* dots) const {
    const auto shift_of = [&](int k) { return k < kRows ? shift[k] : V(0); };
    const auto raw = [&](int k, int l) { return row_dots[gram_index(k, l)]; };
    auto cancelled = V(0) < V(0);
    LF_UNROLL
    for (int l = 1; l < kElements; ++l) {
      const V with_anchor = raw(0, l) - shift_of(l) * raw(0, 0);
      dots[gram_index(0, l) - 1] = with_anchor;
      LF_UNROLL
      for (int k = 1; k < kRows; ++k) {
        if (k > l) continue;
        const V product = raw(k, l) - shift_of(l) * raw(0, k) - shift[k] * with_anchor;
        dots[gram_index(k, l) - 1] = product;
        if (k == l)
          cancelled = cancelled | !(3 * product > raw(k, k) + shift[k] * shift[k] * raw(0, 0));
      }
    }
    const unsigned rows = lane_bits(cancelled) & ((1U << count_) - 1);
    if (rows == 0) return;
    V exact[Pass::kSums];
    reduce<Pass::kSums, true>(rows, shift, exact,
                              [](const V* basis, V* sums) { Pass::accumulate(basis, sums); });
    for (int k = 0; k < Pass::kSums; ++k) dots[k] = choose(cancelled, exact[k], dots[k]);
  }

  // For the rows whose bit is set.
  template <int Sums, bool InBasis, class F>
  void reduce(unsigned rows, const V* shift, V* dots, const F& accumulate) const {
    const int64_t dim = dim_;
    V sums[Sums][kLanes];
    with_reader<InBasis>([&](auto read) {
      const auto step = [&](V* into, int64_t at, auto... lanes) {
        V elements[kElements];
        read(elements, at, lanes...);
        accumulate(elements, into);
      };
      for (int row = 0; row < kLanes; ++row) {
        // Two sets of sums hide the FMA's latency and halve the rounding chain.
        V even[Sums];
        V odd[Sums];
        LF_UNROLL
        for (int k = 0; k < Sums; ++k) even[k] = odd[k] = 0;
        if (row < count_ && (rows >> row & 1U) != 0) {
          read.start(*this, row, shift);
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
        }
        LF_UNROLL
        for (int k = 0; k < Sums; ++k) sums[k][row] = even[k] + odd[k];
      }
    });
    for (int k = 0; k < Sums; ++k) dots[k] = sum_each(sums[k]);
  }

  int64_t dim_;
  int count_;
  Format format_;
  const void* data_[kElements];
  int64_t offsets_[kElements][kLanes];
  std::unique_ptr<T[]> copies_;
  int copied_rows_ = 0;
};

}  // namespace lf::inline LF_TARGET
