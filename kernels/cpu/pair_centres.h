// The centres and keys of math/polar.h on the CPU.
#pragma once

#include "kernels/cpu/parallel.h"
#include "kernels/pair/side.h"

namespace lf::inline LF_TARGET {

// The terms of row·other, in double. Four sums hide the FMA's latency.
template <class T, class U>
[[gnu::always_inline]] inline Vec<double> wide_product(const T* row, const U* other, int64_t dim) {
  using Wide = Vec<double>;
  Wide sums[4] = {};
  int64_t first = 0;
  for (; first + 4 * Wide::kLanes <= dim; first += 4 * Wide::kLanes) {
    LF_UNROLL
    for (int k = 0; k < 4; ++k) {
      const int64_t at = first + k * Wide::kLanes;
      sums[k] = fma(Wide::load(row + at), Wide::load(other + at), sums[k]);
    }
  }
  for_each_vector<Wide>(dim - first, [&](int64_t at, auto... lanes) {
    sums[0] = fma(Wide::load(row + first + at, lanes...), Wide::load(other + first + at, lanes...),
                  sums[0]);
  });
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Beside a shorter side, centring the long one costs about as much as the product.
inline constexpr int64_t kAlwaysCentred = 256;

template <class T>
class Centres {
  using Wide = Vec<double>;

 public:
  Centres(Context& context, const PairProblem<T>& problem, bool wanted = true) : dim_(problem.dim) {
    if (!wanted || !worth_centring(problem)) return;
    data_ = allocate<double>(context, problem.batch * dim_);
    run_ranges(context, problem.batch, 1, 2 * kCentreSample * dim_, [&](Range range) {
      for (int64_t batch = range.begin; batch < range.end; ++batch) find(problem, batch);
    });
    used_ = least(problem.n, problem.m) >= kAlwaysCentred;
    for (int64_t batch = 0; !used_ && batch < problem.batch; ++batch)
      used_ = sum_lanes(wide_product(at(batch), at(batch), dim_)) > kBunched;
    if (!used_) return;
    key_weights_ = allocate<double>(context, dim_);
    for (int64_t k = 0; k < dim_; ++k) key_weights_[k] = key_weight(k);
  }

  // Rows that are not centred have no keys either.
  bool used() const { return used_; }
  const double* at(int64_t batch) const { return data_ + batch * dim_; }

  Wide key_terms(const T* row) const { return wide_product(row, key_weights_, dim_); }

  // Writes z, and returns the terms of its squared norm.
  Wide subtract(const T* row, double norm, int64_t batch, T* z) const {
    const double* centre = at(batch);
    Wide squares[2] = {};
    Vec<T>(0).store(z + (dim_ - 1) / Vec<T>::kLanes * Vec<T>::kLanes);
    for_each_vector<Wide>(dim_, [&](int64_t at, auto... lanes) {
      const Wide element =
          fma(Wide::load(centre + at, lanes...), -norm, Wide::load(row + at, lanes...));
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
    const int64_t sample = least(kCentreSample, problem.m);
    double used = 0;
    for (int64_t k = 0; k < sample; ++k) {
      const T* row = row_at(problem.y, batch, k * problem.m / sample);
      const double squared_norm = sum_lanes(wide_product(row, row, dim_));
      if (!usable_row<T>(squared_norm) || squared_norm == 0) continue;
      const double inverse = 1 / sqrt(squared_norm);
      for_each_vector<Wide>(dim_, [&](int64_t at, auto... lanes) {
        fma(Wide::load(row + at, lanes...), inverse, Wide::load(centre + at, lanes...))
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
