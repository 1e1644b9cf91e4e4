// The centres and keys of math/pair/polar.h on the CPU.
#pragma once

#include "kernels/cpu/parallel.h"
#include "kernels/drivers/pair/side.h"

namespace lf::inline LF_TARGET {

// The terms of row·other, in double. Four sums hide the FMA's latency.
template <class T, class U>
[[gnu::always_inline]] inline Vec<double> dot_f64(const T* row, const U* other, int64_t dim) {
  using F64 = Vec<double>;
  F64 sums[4] = {};
  int64_t first = 0;
  for (; first + 4 * F64::kLanes <= dim; first += 4 * F64::kLanes) {
    LF_UNROLL
    for (int k = 0; k < 4; ++k) {
      const int64_t at = first + k * F64::kLanes;
      sums[k] = fma(F64::load(row + at), F64::load(other + at), sums[k]);
    }
  }
  for_each_vector<F64>(dim - first, [&](int64_t at, auto... lanes) {
    sums[0] = fma(F64::load(row + first + at, lanes...), F64::load(other + first + at, lanes...),
                  sums[0]);
  });
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Beside a shorter side, centring the long one costs about as much as the product.
inline constexpr int64_t kAlwaysCentred = 256;

template <class T>
class Centres {
  using F64 = Vec<double>;

 public:
  Centres(Context& context, const PairProblem<T>& problem) : dim_(problem.dim) {
    if (!worth_centring(problem)) return;
    data_ = allocate<double>(context, problem.batch * dim_);
    run_ranges(context, problem.batch, 1, 2 * kCentreSample * dim_, [&](Range range) {
      for (int64_t batch = range.begin; batch < range.end; ++batch) find(problem, batch);
    });
    used_ = min(problem.n, problem.m) >= kAlwaysCentred;
    for (int64_t batch = 0; !used_ && batch < problem.batch; ++batch)
      used_ = sum_lanes(dot_f64(at(batch), at(batch), dim_)) > kBunched;
    if (!used_) return;
    key_weights_ = allocate<double>(context, dim_);
    for (int64_t k = 0; k < dim_; ++k) key_weights_[k] = key_weight(k);
  }

  // Rows that are not centred have no keys either.
  bool used() const { return used_; }
  const double* at(int64_t batch) const { return data_ + batch * dim_; }

  F64 key_terms(const T* row) const { return dot_f64(row, key_weights_, dim_); }

  // Writes z, and returns the terms of its squared norm.
  F64 subtract(const T* row, double norm, int64_t batch, T* z) const {
    const double* centre = at(batch);
    F64 squares[2] = {};
    Vec<T>(0).store(z + (dim_ - 1) / Vec<T>::kLanes * Vec<T>::kLanes);
    for_each_vector<F64>(dim_, [&](int64_t at, auto... lanes) {
      const F64 element =
          fma(F64::load(centre + at, lanes...), -norm, F64::load(row + at, lanes...));
      squares[0] = fma(element, element, std::exchange(squares[1], squares[0]));
      element.store(z + at);
    });
    return squares[0] + squares[1];
  }

 private:
  // A centre's squared norm is the mean cosine between two rows.
  static constexpr double kBunched = 0.4;

  void find(const PairProblem<T>& problem, int64_t batch) const {
    double* centre = data_ + batch * dim_;
    std::memset(centre, 0, dim_ * sizeof(double));
    const int64_t sample = min(kCentreSample, problem.m);
    double used = 0;
    for (int64_t k = 0; k < sample; ++k) {
      const T* row = row_at(problem.y, batch, k * problem.m / sample);
      const double squared_norm = sum_lanes(dot_f64(row, row, dim_));
      if (!usable_row<T>(squared_norm) || squared_norm == 0) continue;
      const double inverse = 1 / sqrt(squared_norm);
      for_each_vector<F64>(dim_, [&](int64_t at, auto... lanes) {
        fma(F64::load(row + at, lanes...), inverse, F64::load(centre + at, lanes...))
            .store(centre + at, lanes...);
      });
      ++used;
    }
    for (int64_t k = 0; used > 0 && k < dim_; ++k) centre[k] /= used;
  }

  int64_t dim_;
  bool used_ = false;
  double* data_ = nullptr;
  double* key_weights_ = nullptr;
};

}  // namespace lf::inline LF_TARGET
