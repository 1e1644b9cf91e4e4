// Sums the gradients of a row op's broadcast inputs while they are in cache.
#pragma once

#include "kernels/api/row.h"
#include "kernels/cpu/parallel.h"

namespace lf::inline LF_TARGET {

// Each part of the rows has sums of its own, in double, which are added in a fixed order.
template <class T>
class BroadcastSums {
  using F64 = Vec<double>;

 public:
  BroadcastSums(Context& context, const RowProblem<T>& problem, const RowGradients<T>& grads,
                int64_t parts)
      : context_(context), grads_(grads), inner_(problem.inner), parts_(parts) {
    constexpr int64_t kChunkBytes = 131072;
    for (int k = 0; k < kMaxRows; ++k) {
      const Summed& summed = grads.summed[k];
      if (summed.size == 0) continue;
      chunk_ = round_up(ceil_div(kChunkBytes / int64_t{sizeof(T)}, problem.dim), Vec<T>::kLanes);
      chunk_ = min(chunk_, ceil_div(problem.outer * problem.inner, parts));
      terms_[k] = allocate<T>(context, parts * chunk_ * summed.width);
      sums_[k] = allocate<double>(context, parts * pitch(summed));
    }
  }

  // write(gradients, range) writes a range of rows. Those to be summed go to the start of `data`.
  template <class F>
  void add_part(int64_t part, Range rows, const F& write) const {
    if (chunk_ == 0) return write(grads_, rows);
    RowGradients<T> to = grads_;
    for_each_summed([&](int k, const Summed& summed) {
      to.rows[k].data = terms_[k] + part * chunk_ * summed.width;
      std::memset(sums_[k] + part * pitch(summed), 0, summed.size * sizeof(double));
    });
    for (int64_t first = rows.begin; first < rows.end; first += chunk_) {
      const Range chunk{first, min(first + chunk_, rows.end)};
      write(to, chunk);
      for_each_summed([&](int k, const Summed& summed) {
        add(summed, chunk, static_cast<const T*>(to.rows[k].data), sums_[k] + part * pitch(summed));
      });
    }
  }

  void finish() const {
    for_each_summed([&](int k, const Summed& summed) {
      run_ranges(context_, summed.size, F64::kLanes, parts_, [&](Range range) {
        T* const out = static_cast<T*>(grads_.rows[k].data) + range.begin;
        for_each_vector<F64>(range.end - range.begin, [&](int64_t at, auto... lanes) {
          column_sum(sums_[k] + range.begin + at, parts_, pitch(summed), lanes...)
              .store(out + at, lanes...);
        });
      });
    });
  }

 private:
  // No two parts share a cache line.
  static int64_t pitch(const Summed& summed) { return round_up(summed.size, 16); }

  template <class F>
  void for_each_summed(const F& body) const {
    for (int k = 0; k < kMaxRows; ++k) {
      if (grads_.summed[k].size > 0) body(k, grads_.summed[k]);
    }
  }

  template <class U>
  static F64 column_sum(const U* from, int64_t count, int64_t stride, auto... lanes) {
    F64 sums[2] = {0, 0};
    for (int64_t row = 0; row < count; ++row)
      sums[0] = F64::load(from + row * stride, lanes...) + std::exchange(sums[1], sums[0]);
    return sums[0] + sums[1];
  }

  // A run of rows along the inner dimension goes to one row of the sums, or else to adjacent ones.
  [[gnu::flatten]] void add(const Summed& summed, Range rows, const T* terms, double* sums) const {
    const int64_t width = summed.width;
    int64_t outer = rows.begin / inner_;
    int64_t inner = rows.begin % inner_;
    for (int64_t left = rows.end - rows.begin; left > 0; ++outer, inner = 0) {
      const int64_t count = min(left, inner_ - inner);
      double* const to = sums + outer * summed.outer_stride + inner * summed.inner_stride;
      const bool to_one = summed.inner_stride == 0;
      for_each_vector<F64>(to_one ? width : count * width, [=](int64_t at, auto... lanes) {
        const F64 sum = column_sum(terms + at, to_one ? count : 1, width, lanes...);
        (F64::load(to + at, lanes...) + sum).store(to + at, lanes...);
      });
      terms += count * width;
      left -= count;
    }
  }

  Context& context_;
  const RowGradients<T>& grads_;
  int64_t inner_;
  int64_t parts_;
  int64_t chunk_ = 0;  // rows that are written at a time; 0 if nothing is summed
  T* terms_[kMaxRows] = {};
  double* sums_[kMaxRows] = {};
};

}  // namespace lf::inline LF_TARGET
