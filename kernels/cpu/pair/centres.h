// The centres of drivers/pair/centres.h, and the rows' keys, on the CPU.
#pragma once

#include <algorithm>

#include "kernels/cpu/parallel.h"
#include "kernels/drivers/pair/centres.h"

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
  using F32 = Vec<float>;

 public:
  Centres(Context& context, const PairProblem<T>& problem) : dim_(problem.dim) {
    if (!worth_centring(problem)) return;
    table_ = {context, problem.batch, dim_};
    float* const signs = allocate<float>(context, dim_);
    for (int64_t k = 0; k < dim_; ++k) signs[k] = sketch_sign(k);
    run_ranges(context, problem.batch, 1, 3 * kCentreSample * dim_, [&](Range range) {
      for (int64_t batch = range.begin; batch < range.end; ++batch) find(problem, batch, signs);
    });
    bool used = min(problem.n, problem.m) >= kAlwaysCentred;
    for (int64_t batch = 0; batch < problem.batch; ++batch) {
      const double* mean = table_.at(batch, 0);
      used |= table_.count(batch) > 1 || sum_lanes(dot_f64(mean, mean, dim_)) > kBunched;
      most_ = max(most_, table_.count(batch));
    }
    if (!used) most_ = 0;
    for (int64_t k = 0; used && k < dim_; ++k) table_.key_weights[k] = key_weight(k);
  }

  // In any batch entry. Rows that are not centred have no keys either.
  int most() const { return most_; }
  int count(int64_t batch) const { return most_ > 0 ? table_.count(batch) : 0; }
  const double* at(int64_t batch, int centre) const { return table_.at(batch, centre); }

  F64 key_terms(const T* row) const { return dot_f64(row, table_.key_weights, dim_); }

  // Writes z, and returns the terms of its squared norm.
  F64 subtract(const T* row, double norm, const double* centre, T* z) const {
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

  // Gives a row its nearest centre, and returns that. `z` is overwritten.
  int assign(const T* row, double norm, int64_t batch, T* z, const Memberships<T>& memberships,
             int64_t row_id) const {
    double squares[kMaxCentres];
    for (int k = 0; k < count(batch); ++k)
      squares[k] = sum_lanes(subtract(row, norm, at(batch, k), z));
    const auto own = static_cast<int>(std::min_element(squares, squares + count(batch)) - squares);
    if (on_centre<T>(norm, squares[own])) squares[own] = 0;
    memberships.centre[row_id] = T(own);
    for (int k = 0; k < count(batch); ++k)
      memberships.half(row_id, k) =
          T(cross_half(norm, squares[k], table_.separation(batch, own, k)));
    return own;
  }

 private:
  // The first centre's squared norm is the mean cosine between two rows.
  static constexpr double kBunched = 0.4;

  struct Sample {
    const T* rows[kCentreSample];
    double inverse_norms[kCentreSample];
    SampleSet usable = 0;
  };

  void find(const PairProblem<T>& problem, int64_t batch, const float* signs) const {
    Sample sample;
    const int size = static_cast<int>(min(kCentreSample, problem.m));
    for (int k = 0; k < size; ++k) {
      const T* row = sample.rows[k] = row_at(problem.y, batch, sample_row(k, size, problem.m));
      const double norm = row_norm<T>(sum_lanes(dot_f64(row, row, dim_)));
      sample.inverse_norms[k] = 1 / norm;
      sample.usable |= SampleSet{norm > 0} << k;
    }
    write_mean(sample, sample.usable, table_.at(batch, 0));

    SampleSet neighbours[kCentreSample];
    int cluster_sizes[kCentreSample];
    find_neighbours(sample, table_.at(batch, 0), signs, neighbours);
    for (int k = 0; k < kCentreSample; ++k) cluster_sizes[k] = cluster_size(k, neighbours[k]);
    int count = 1;
    for (int k = 0; k < kCentreSample; ++k) {
      const int centre = centre_from(k, cluster_sizes);
      if (centre > 0) write_mean(sample, neighbours[k], table_.at(batch, centre));
      count += centre > 0;
    }
    table_.counts[batch] = count;

    for (int pair = 0; pair < count * count; ++pair) {
      F64 squares = 0;
      for_each_vector<F64>(dim_, [&](int64_t k, auto... lanes) {
        const F64 apart = F64::load(at(batch, pair / count) + k, lanes...) -
                          F64::load(at(batch, pair % count) + k, lanes...);
        squares = fma(apart, apart, squares);
      });
      table_.separation(batch, pair / count, pair % count) = sum_lanes(squares);
    }
  }

  void write_mean(const Sample& sample, SampleSet members, double* mean) const {
    std::memset(mean, 0, dim_ * sizeof(double));
    for (SampleSet left = members; left != 0; left &= left - 1) {
      const int k = std::countr_zero(left);
      const F64 weight = sample.inverse_norms[k] / std::popcount(members);
      for_each_vector<F64>(dim_, [&](int64_t at, auto... lanes) {
        fma(F64::load(sample.rows[k] + at, lanes...), weight, F64::load(mean + at, lanes...))
            .store(mean + at, lanes...);
      });
    }
  }

  void find_neighbours(const Sample& sample, const double* mean, const float* signs,
                       SampleSet* neighbours) const {
    float sketches[kSketchSize][kCentreSample] = {};
    float squares[kCentreSample] = {};
    for (SampleSet left = sample.usable; left != 0; left &= left - 1) {
      const int k = std::countr_zero(left);
      double sums[kSketchSize] = {};
      for_each_vector<F64>(dim_, [&](int64_t at, auto... lanes) {
        const F64 element = fma(F64::load(sample.rows[k] + at, lanes...), sample.inverse_norms[k],
                                -F64::load(mean + at, lanes...));
        double* const sum = sums + at % kSketchSize;
        fma(element, F64::load(signs + at, lanes...), F64::load(sum)).store(sum);
      });
      for (int at = 0; at < kSketchSize; ++at) {
        sketches[at][k] = static_cast<float>(sums[at]);
        squares[k] += sketches[at][k] * sketches[at][k];
      }
    }
    for (int k = 0; k < kCentreSample; ++k) {
      neighbours[k] = 0;
      for (int first = 0; first < kCentreSample; first += F32::kLanes) {
        F32 product = 0;
        for (const float* entries : sketches)
          product = fma(F32::load(entries + first), entries[k], product);
        const auto near = are_neighbours(product, F32::load(squares + first) + squares[k]);
        neighbours[k] |= SampleSet{lane_bits(near)} << first;
      }
    }
  }

  int64_t dim_;
  int most_ = 0;
  CentreTable table_;
};

}  // namespace lf::inline LF_TARGET
