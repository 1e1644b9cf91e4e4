// Cross-entropy over the logits −distance/τ, as a mergeable running state.
//
// The state leaves the target out. A small loss is then log1p of a small sum, where
// logsumexp − logit would be rounding noise. Entries arrive as growths, e^δ − 1, and only their
// ratios go through the logarithm: far out, a low temperature would magnify the rounding of δ
// itself.
#pragma once

#include "kernels/math/number.h"

namespace lf::inline LF_TARGET {

// The growth given to entries that a state must skip.
inline constexpr double kSkipped = INFINITY;

// δ − δ_nearest, which is not negative.
template <class N>
LF_FN N excess_over(const N& nearest, const N& growth) {
  return log1p((growth - nearest) * (1 / (1 + nearest)));
}

// All zeros is the empty state. `sharpness` is 1/(τ·√κ).
template <class N>
struct Softmin {
  N nearest;  // a growth
  N sum;      // of e = exp(−sharpness·excess)
  N spread;   // of e·excess
  N total;    // of δ; only label smoothing reads it

  // Makes `nearest` at most `growth`, as `add` needs.
  LF_FN void lower(const N& growth, const N& sharpness) {
    const auto empty = sum == N(0);
    const N before = nearest;
    nearest = choose(empty, growth, smaller(before, growth));
    const N shift = choose(empty, N(0), excess_over(nearest, before));
    const N factor = exp(shift * -sharpness);
    spread = factor * (spread + sum * shift);
    sum = factor * sum;
  }

  // `excess` is that of `growth`, and `base` is log1p(nearest).
  LF_FN void add(const N& growth, const N& excess, const N& base, const N& sharpness) {
    const auto skipped = growth == N(kSkipped);
    const N weight = exp(excess * -sharpness);
    sum = choose(skipped, sum, sum + weight);
    spread = choose(skipped, spread, spread + weight * excess);
    total = choose(skipped, total, total + (base + excess));
  }

  // Adds growth(0) .. growth(count − 1).
  template <class F>
  LF_FN void add_all(int count, const N& sharpness, const F& growth) {
    N least(kSkipped);
    for (int k = 0; k < count; ++k) least = smaller(least, growth(k));
    lower(least, sharpness);
    const Softmin before = *this;
    const N base = log1p(nearest);
    // From zero, so that no long chain of small terms meets the running sums.
    sum = spread = total = N(0);
    for (int k = 0; k < count; ++k)
      add(growth(k), excess_over(nearest, growth(k)), base, sharpness);
    add_sums(before);
  }

  LF_FN void merge(Softmin other, const N& sharpness) {
    lower(choose(other.sum == N(0), N(kSkipped), other.nearest), sharpness);
    other.lower(nearest, sharpness);
    add_sums(other);
  }

  // For a state with the same `nearest`.
  LF_FN void add_sums(const Softmin& other) {
    sum = sum + other.sum;
    spread = spread + other.spread;
    total = total + other.total;
  }
};

// What one softmax leaves for the backward pass.
template <class T>
struct SoftmaxSummary {
  T nearest;            // the target's growth counts
  T inverse_partition;  // probability = this · exp(−sharpness·excess)
  T miss;               // 1 − the target's probability
  T temperature_slope;  // ∂loss/∂τ
};

// Returns the loss of a line of `count` entries, given the target's growth.
template <class T>
LF_FN double close_softmax(Softmin<T> others, T target, double count, double temperature,
                           double root_curv, double smoothing, SoftmaxSummary<T>& summary) {
  const double sharpness = 1 / (temperature * root_curv);
  others.lower(target, T(sharpness));
  const double base = smoothing > 0 ? log1p(double(others.nearest)) : 0;
  const double excess = excess_over<double>(others.nearest, target);
  const double hit = exp(-excess * sharpness);
  const double partition = others.sum + hit;
  const double smoothed = smoothing * ((others.total + base + excess) / count - (base + excess));
  const double above_mean = (excess * others.sum - others.spread) / partition;
  summary = {others.nearest, T(1 / partition), T(others.sum / partition),
             T(-(above_mean + smoothed) * sharpness / temperature)};
  return (excess + smoothed) * sharpness + log1p(others.sum + (hit - 1));
}

// One softmax's share of ∂loss/∂distance.
template <class N>
struct SoftmaxSlope {
  N nearest;
  N soft;
  N flat;
  N at_target;

  LF_FN N elsewhere(const N& growth, const N& sharpness) const {
    // The clamp drops a NaN, so a line with no weight stays at 0 whatever its distances are.
    return flat - soft * exp(smaller(N(0), excess_over(nearest, growth) * -sharpness));
  }
};

// `weight` is ∂loss/∂(this line's loss), over τ.
template <class T>
LF_FN SoftmaxSlope<T> softmax_slope(const SoftmaxSummary<T>& summary, T weight, T count,
                                    T smoothing) {
  if (weight == 0) return {};
  const T flat = weight * smoothing / count;
  return {summary.nearest, weight * summary.inverse_partition, flat,
          weight * (summary.miss - smoothing) + flat};
}

}  // namespace lf::inline LF_TARGET
