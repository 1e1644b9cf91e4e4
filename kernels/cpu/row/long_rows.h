// The row engine's passes over a block of long rows, with the lanes along a row.
#pragma once

#include <memory>

#include "kernels/cpu/row/row_block.h"
#include "kernels/math/row/passes.h"

namespace lf::inline LF_TARGET {

// Rows are read in place if all have one format. Others are widened into a copy in cache.
template <class T, class Pass>
class LongRows {
  using V = Vec<Exact<T>>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kRows = Pass::kRows;
  static constexpr int kElements = Pass::kElements;
  // Shorter rows spend more on starting a loop than on alignment or latency.
  static constexpr int kLongDim = 8 * kLanes;

 public:
  // As in ShortRows, for rows that are still short.
  static constexpr int kTogether = 4;
  static int together(const RowInputs<kElements>& inputs) {
    const int64_t fitting = 2 * kLongDim / (inputs.dim * kElements);
    // Long turns of reading and of writing would leave memory idle.
    const bool streams = inputs.combines && inputs.residence == Residence::kMemory;
    return streams ? 1 : static_cast<int>(max(1, min(kTogether, fitting)));
  }

  // A block stays in L1 from the first pass to the last, unless L2 holds every row: then fewer
  // turns of the formula gain more.
  static int64_t height(const RowInputs<kElements>& inputs) {
    if (!inputs.combines) return kLanes;
    const int64_t kilobytes = inputs.residence == Residence::kL2   ? 96
                              : inputs.residence == Residence::kL3 ? 40
                                                                   : 20;
    return min(kLanes, max(1, kilobytes * 1024 / (inputs.dim * kElements * int64_t{sizeof(T)})));
  }

  // As in ShortRows. A row that keeps much of its length when it is split has not cancelled, so
  // its sums follow from those of pass 1; only the others are read again.
  template <class F>
  void take_dots(const RowInputs<kElements>& inputs, const RowPositions& positions,
                 const F& find_shifts, V* sums) {
    V dots[1 + Pass::kSums];
    locate(inputs, positions);
    inputs.residence == Residence::kL2 ? row_dots<false>(dots) : row_dots<true>(dots);
    V anchor_dots[kRows];
    for (int k = 0; k < kRows; ++k) anchor_dots[k] = dots[Pass::dot_index(0, k)];
    const V* shift = find_shifts(anchor_dots);
    if constexpr (Pass::kSums > 0) {
      const unsigned cancelled = derive_dots(dots, shift, sums) & ((1U << positions.count) - 1);
      if (cancelled != 0) basis_dots(cancelled, shift, sums);
    }
  }

  // Each row serves every output while it is in L1.
  [[gnu::noinline, gnu::flatten]] void combine(const V* shift, const RowOutput<V>* outputs,
                                               int output_count) const {
    with_reader<true>([&](auto read) {
      const auto write = [&](auto is_long, int top, int bottom) {
        for (int k = 0; k < output_count; ++k) {
          with_format<T, kConvertsHalves>(
              outputs[k].out.data, outputs[k].out.format, [&](auto* out) {
                write_rows<is_long>(read, shift, outputs[k], out, top, bottom, k == 0);
              });
        }
      };
      if (dim_ < kLongDim) return write(std::false_type{}, 0, count_);
      for (int row = 0; row < count_; ++row) write(std::true_type{}, row, row + 1);
    });
  }

 private:
  template <bool IsLong, class Read, class U>
  void write_rows(Read read, const V* shift, const RowOutput<V>& output, U* out, int top,
                  int bottom, bool reads_first) const {
    const int64_t dim = dim_;
    const int time_column = output.time_column;
    const V* const weights = output.weights;
    out += (output.first + top) * (dim + time_column) + time_column;
    for (int row = top; row < bottom; ++row, out += dim + time_column) {
      read.start(*this, row, shift);
      V weight[kElements];
      for (int k = 0; k < kElements; ++k) weight[k] = weights[k][row];
      if (time_column > 0) store_one(output.time[row], out - 1);
      const auto write = [&](int64_t at, auto... lanes) {
        V parts[kElements];
        read(parts, at, lanes...);
        store_rounded(weighted_sum<kElements>(weight, parts), out + at, lanes...);
      };
      // A store across two cache lines costs several.
      const int head = IsLong ? to_boundary<V>(out) : 0;
      if (head > 0) write(0, head);
      const auto write_rest = [&](auto fetching) {
        for_each_vector<V>(dim - head, [&](int64_t at, auto... lanes) {
          if (fetching && reads_first) read.prefetch(at);
          if (fetching) prefetch_ahead<1>(out + at);
          write(head + at, lanes...);
        });
      };
      from_memory_ ? write_rest(std::true_type{}) : write_rest(std::false_type{});
    }
  }

  // What lies between distant rows is not worth fetching, so those look whole rows
  // ahead.
  static int64_t elements_ahead(const Source& rows, int64_t dim) {
    const int64_t count = rows.format == Format::kNative
                              ? kBytesAhead / kElements / int64_t{sizeof(T)}
                              : kBytesAhead / kElements / 2;
    return rows.inner_stride <= dim + 4 * kLanes ? count : ceil_div(count, dim) * rows.inner_stride;
  }

  [[gnu::noinline]] void locate(const RowInputs<kElements>& inputs, const RowPositions& positions) {
    dim_ = inputs.dim;
    count_ = positions.count;
    from_memory_ = inputs.residence == Residence::kMemory;
    format_ = inputs.rows[0].format;
    for (const Source& rows : inputs.rows) {
      if (rows.format != inputs.rows[0].format) format_ = Format::kNative;
    }
    for (int k = 0; k < kElements; ++k) {
      const Source& rows = inputs.rows[k];
      data_[k] = rows.data;
      positions.find(rows, offsets_[k]);
      const bool in_place = rows.format == format_;
      aheads_[k] = in_place ? elements_ahead(rows, dim_) : 0;
      block_strides_[k] = in_place ? count_ * rows.inner_stride : 0;
      if (in_place) continue;
      if (copied_rows_ < count_) copies_.reset(new T[kElements * count_ * dim_]);
      copied_rows_ = static_cast<int>(max(copied_rows_, count_));
      copy(rows, k);
    }
  }

  [[gnu::noinline, gnu::flatten]] void copy(const Source& rows, int k) {
    const int64_t dim = dim_;
    const int count = count_;
    T* const to = copies_.get() + k * count * dim;
    with_format<T, kConvertsHalves>(rows.data, rows.format, [&]<class U>(const U* data) {
      for (int row = 0; row < count; ++row) {
        for_each_vector<V>(dim, [=, from = data + offsets_[k][row]](int64_t at, auto... lanes) {
          prefetch_ahead(from + at);
          load_stored<V>(from + at, lanes...).store(to + row * dim + at, lanes...);
        });
      }
    });
    data_[k] = to;
    for (int row = 0; row < kLanes; ++row) offsets_[k][row] = row < count ? row * dim : 0;
  }

  // One row's pointers and shifts, held in registers.
  template <class U, bool InBasis>
  struct Reader {
    static constexpr int kLocality = InBasis ? 2 : 3;
    const U* from[kElements];
    int64_t ahead[kElements];  // to pass 1's next lines, or from pass 3 to the next block
    V shift[kRows];

    void start(const LongRows& block, int row, const V* shifts) {
      for (int k = 0; k < kElements; ++k)
        from[k] = static_cast<const U*>(block.data_[k]) + block.offsets_[k][row];
      if constexpr (InBasis) {
        for (int k = 1; k < kRows; ++k) shift[k] = shifts[k][row];
      }
      for (int k = 0; k < kElements; ++k)
        ahead[k] = InBasis ? block.block_strides_[k] : block.aheads_[k];
    }
    // Pass 3 fetches into L2, so that memory is read and written at once, and not in turns.
    void prefetch(int64_t at) const {
      LF_UNROLL
      for (int k = 0; k < kElements; ++k) __builtin_prefetch(from[k] + ahead[k] + at, 0, kLocality);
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
    // x·x, then the sums of pass 2 taken over the rows as they are.
    reduce<1 + Pass::kSums, false, Fetches>(~0U, nullptr, dots, [](const V* rows, V* sums) {
      sums[0] = fma(rows[0], rows[0], sums[0]);
      Pass::accumulate(rows, sums + 1);
    });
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

  [[gnu::noinline, gnu::flatten]] void basis_dots(unsigned rows, const V* shift, V* dots) const {
    V exact[Pass::kSums];
    reduce<Pass::kSums, true, false>(
        rows, shift, exact, [](const V* parts, V* sums) { Pass::accumulate(parts, sums); });
    for (int k = 0; k < Pass::kSums; ++k)
      dots[k] = where(lanes_of<Exact<T>>(rows), exact[k], dots[k]);
  }

  // For at least the rows whose bit is set.
  template <int Sums, bool InBasis, bool Fetches, class F>
  void reduce(unsigned rows, const V* shift, V* dots, const F& accumulate) const {
    V sums[Sums][kLanes];
    rows &= (1U << count_) - 1;
    with_reader<InBasis>([&]<class Read>(Read) {
      const auto step = [&](const Read& read, V* into, int64_t at, auto... lanes) {
        V elements[kElements];
        if (Fetches) read.prefetch(at);
        read(elements, at, lanes...);
        accumulate(elements, into);
      };
      if (dim_ < kLongDim) return sum_short<Read>(rows, shift, sums, step);
      for (int row = 0; row < kLanes; ++row) {
        V own[Sums];
        LF_UNROLL
        for (int k = 0; k < Sums; ++k) own[k] = 0;
        if ((rows >> row & 1U) != 0) sum_long<Read, !InBasis>(row, shift, own, step, accumulate);
        LF_UNROLL
        for (int k = 0; k < Sums; ++k) sums[k][row] = own[k];
      }
    });
    for (int k = 0; k < Sums; ++k) dots[k] = sum_each(sums[k]);
  }

  // Several rows share one loop.
  template <class Read, int Sums, class Step>
  void sum_short(unsigned rows, const V* shift, V (&sums)[Sums][kLanes], const Step& step) const {
    constexpr int kFitting = kVectorRegisters / (Sums + kElements + 1);
    constexpr int kGroup = kFitting >= 4 && kLanes >= 4 ? 4 : kFitting >= 3 ? 2 : 1;
    const int64_t dim = dim_;
    for (int top = 0; top < kLanes; top += kGroup) {
      Read reads[kGroup];
      V own[kGroup][Sums];
      LF_UNROLL
      for (int at = 0; at < kGroup * Sums; ++at) own[at / Sums][at % Sums] = 0;
      if ((rows >> top & ((1U << kGroup) - 1)) != 0) {
        LF_UNROLL
        for (int row = 0; row < kGroup; ++row) reads[row].start(*this, top + row, shift);
        for_each_vector<V>(dim, [&](int64_t at, auto... lanes) {
          LF_UNROLL
          for (int row = 0; row < kGroup; ++row) step(reads[row], own[row], at, lanes...);
        });
      }
      LF_UNROLL
      for (int at = 0; at < kGroup * Sums; ++at)
        sums[at % Sums][top + at / Sums] = own[at / Sums][at % Sums];
    }
  }

  // Two sets of sums hide the FMA's latency and halve the rounding chain. Aligning the loads only
  // rotates the sums' lanes, so a row's dots do not depend on where it lies.
  template <class Read, bool Aligns, int Sums, class Step, class F>
  void sum_long(int row, const V* shift, V (&even)[Sums], const Step& step,
                const F& accumulate) const {
    const int64_t dim = dim_;
    Read read;
    read.start(*this, row, shift);
    V odd[Sums];
    LF_UNROLL
    for (int k = 0; k < Sums; ++k) odd[k] = 0;
    const int head = Aligns ? to_boundary<V>(read.from[kRows - 1]) : 0;
    if (head > 0) {
      V elements[kElements];
      read(elements, 0, head);
      LF_UNROLL
      for (int k = 0; k < kElements; ++k) elements[k] = rotated(elements[k], head);
      accumulate(elements, odd);
    }
    int64_t at = head;
    for (; at + 2 * kLanes <= dim; at += 2 * kLanes) {
      step(read, even, at);
      step(read, odd, at + kLanes);
    }
    if (at + kLanes <= dim) {
      step(read, even, at);
      if (at + kLanes < dim) step(read, odd, at + kLanes, static_cast<int>(dim - at - kLanes));
    } else if (at < dim) {
      step(read, even, at, static_cast<int>(dim - at));
    }
    LF_UNROLL
    for (int k = 0; k < Sums; ++k) even[k] = even[k] + odd[k];
  }

  int64_t dim_;
  int count_;
  Format format_;
  const void* data_[kElements];
  int64_t offsets_[kElements][kLanes];
  int64_t aheads_[kElements];
  int64_t block_strides_[kElements];
  bool from_memory_;
  std::unique_ptr<T[]> copies_;
  int copied_rows_ = 0;
};

}  // namespace lf::inline LF_TARGET
