// The row engine's passes over a block of long rows, with the lanes along a row.
#pragma once

#include <memory>

#include "kernels/cpu/column_dots.h"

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

  // A block stays in L1 from the first pass to the last, unless L2 holds every row: then fewer
  // turns of the formula gain more. Rows stored by columns share their cache lines, so those are
  // full.
  static int64_t height(const RowInputs<kElements>& inputs) {
    if (!inputs.combines || inputs.by_columns()) return kLanes;
    const int64_t kilobytes = inputs.reach == Reach::kL2   ? 96
                              : inputs.reach == Reach::kL3 ? 40
                                                           : 20;
    return least(kLanes, most(1, kilobytes * 1024 / (inputs.dim * kElements * int64_t{sizeof(T)})));
  }

  // As in NarrowRows. A row that keeps much of its length when it is split has not cancelled, so
  // its sums follow from those of pass 1; only the others are read again.
  template <class F>
  void take_dots(const RowInputs<kElements>& inputs, const Places& places, const F& find_shifts,
                 V* sums) {
    V own[1 + Pass::kSums];
    const V* dots = own;
    if (ColumnDots<T, Pass>::suit(inputs)) {
      dots = column_dots_.next(inputs, places);
    } else {
      locate(inputs, places);
      inputs.reach == Reach::kL2 || inputs.by_columns() ? row_dots<false>(own)
                                                        : row_dots<true>(own);
    }
    V anchor_dots[kRows];
    for (int k = 0; k < kRows; ++k) anchor_dots[k] = dots[gram_index(0, k)];
    const V* shift = find_shifts(anchor_dots);
    if constexpr (Pass::kSums > 0) {
      const unsigned cancelled = derive_dots(dots, shift, sums) & ((1U << places.count) - 1);
      if (cancelled == 0) return;
      if (dots != own) locate(inputs, places);
      basis_dots(cancelled, shift, sums);
    }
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
            const auto write = [&](int64_t at, auto... lanes) {
              V basis[kElements];
              read(basis, at, lanes...);
              store_rounded(weighted_sum<kElements>(weight, basis), out + at, lanes...);
            };
            // A store across two cache lines costs several.
            const int head = dim < 4 * kLanes ? 0 : to_boundary<V>(out);
            if (head > 0) write(0, head);
            const auto write_rest = [&](auto fetches) {
              for_each_vector<V>(dim - head, [&](int64_t at, auto... lanes) {
                if (fetches) read.prefetch_next_block(at);
                write(head + at, lanes...);
              });
            };
            fetches_next_&& output == outputs ? write_rest(std::true_type{})
                                              : write_rest(std::false_type{});
          });
        }
      }
    });
  }

 private:
  [[gnu::noinline]] void locate(const RowInputs<kElements>& inputs, const Places& places) {
    dim_ = inputs.dim;
    count_ = places.count;
    fetches_next_ = inputs.reach == Reach::kMemory && !inputs.by_columns();
    format_ = inputs.rows[0].format;
    for (const Source& rows : inputs.rows) {
      if (rows.format != inputs.rows[0].format || rows.element_stride != 1)
        format_ = Format::kNative;
    }
    for (int k = 0; k < kElements; ++k) {
      const Source& rows = inputs.rows[k];
      data_[k] = rows.data;
      places.find(rows, offsets_[k]);
      const bool in_place = rows.format == format_ && rows.element_stride == 1;
      block_strides_[k] = in_place ? count_ * rows.inner_stride : 0;
      if (in_place) continue;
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
    int64_t block_stride[kElements];
    V shift[kRows];

    void start(const WideRows& block, int row, const V* shifts) {
      for (int k = 0; k < kElements; ++k)
        from[k] = static_cast<const U*>(block.data_[k]) + block.offsets_[k][row];
      if constexpr (InBasis) {
        for (int k = 1; k < kRows; ++k) shift[k] = shifts[k][row];
        for (int k = 0; k < kElements; ++k) block_stride[k] = block.block_strides_[k];
      }
    }
    void prefetch(int64_t at) const {
      LF_UNROLL
      for (int k = 0; k < kElements; ++k) prefetch_ahead(from[k] + at);
    }
    // Memory is then read and written at once, and not in turns.
    void prefetch_next_block(int64_t at) const {
      LF_UNROLL
      for (int k = 0; k < kElements; ++k) __builtin_prefetch(from[k] + block_stride[k] + at, 0, 2);
    }
    void operator()(V* elements, int64_t at, auto... lanes) const {
      LF_UNROLL
      for (int k = 0; k < kElements; ++k) elements[k] = load_stored<V>(from[k] + at, lanes...);
      if constexpr (InBasis) to_basis<kRows>(elements, shift);
    }
  };

  template <bool InBasis, class F>
  void with_reader(const F& body) const {
    with_format<T, kConvertsHalves>(data_[0], format_,
                                    [&]<class U>(const U*) { body(Reader<U, InBasis>{}); });
  }

  template <bool Fetches>
  [[gnu::noinline, gnu::flatten]] void row_dots(V* dots) const {
    reduce<1 + Pass::kSums, false, Fetches>(
        ~0U, nullptr, dots, [](const V* rows, V* sums) { accumulate_raw<Pass>(rows, sums); });
  }

  // Returns a bit for each row whose dots have cancelled.
  [[gnu::noinline, gnu::flatten]] static unsigned derive_dots(const V* row_dots, const V* shift,
                                                              V* dots) {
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
    return lane_bits(cancelled);
  }

  [[gnu::noinline, gnu::flatten]] void basis_dots(unsigned rows, const V* shift, V* dots) const {
    V exact[Pass::kSums];
    reduce<Pass::kSums, true, false>(
        rows, shift, exact, [](const V* basis, V* sums) { Pass::accumulate(basis, sums); });
    for (int k = 0; k < Pass::kSums; ++k)
      dots[k] = choose(lanes_of<Exact<T>>(rows), exact[k], dots[k]);
  }

  // For the rows whose bit is set. Loads are aligned, which only rotates the lanes of the sums, so
  // a row's dots do not depend on where it lies.
  template <int Sums, bool InBasis, bool Fetches, class F>
  void reduce(unsigned rows, const V* shift, V* dots, const F& accumulate) const {
    const int64_t dim = dim_;
    V sums[Sums][kLanes];
    with_reader<InBasis>([&](auto read) {
      const auto step = [&](V* into, int64_t at, auto... lanes) {
        V elements[kElements];
        if (Fetches) read.prefetch(at);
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
          int64_t at = InBasis || dim < 8 * kLanes ? 0 : to_boundary<V>(read.from[kRows - 1]);
          if (at > 0) {
            V head[kElements];
            read(head, 0, static_cast<int>(at));
            LF_UNROLL
            for (int k = 0; k < kElements; ++k) head[k] = rotated(head[k], static_cast<int>(at));
            accumulate(head, odd);
          }
          for (; at + 2 * kLanes <= dim; at += 2 * kLanes) {
            step(even, at);
            step(odd, at + kLanes);
          }
          if (at + kLanes <= dim) {
            step(even, at);
            if (at + kLanes < dim) step(odd, at + kLanes, static_cast<int>(dim - at - kLanes));
          } else if (at < dim) {
            step(even, at, static_cast<int>(dim - at));
          }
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
  int64_t block_strides_[kElements];
  bool fetches_next_;
  ColumnDots<T, Pass> column_dots_;
  std::unique_ptr<T[]> copies_;
  int copied_rows_ = 0;
};

}  // namespace lf::inline LF_TARGET
