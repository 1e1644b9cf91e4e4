// Cross-entropy over the logits −distance/τ, as a mergeable running state.
//
// The state leaves the target out. A small loss is then log1p of a small sum, where
// logsumexp − logit would be rounding noise. Entries arrive as expm1_dist = e^δ − 1, and only their
// ratios go through the logarithm: far out, a low temperature would magnify the rounding of δ
// itself.
#pragma once

#include "kernels/math/scalar/number.h"

namespace lf::inline LF_TARGET {

// The expm1_dist given to entries that a state must skip.
inline constexpr double kSkipped = INFINITY;

// δ − δ_nearest, which is not negative.
template <class N>
LF_FN N excess_over(const N& nearest, const N& expm1_dist) {
  return log1p((expm1_dist - nearest) * (1 / (1 + nearest)));
}

// All zeros is the empty state. `sharpness` is 1/(τ·√κ).
template <class N>
struct Softmin {
  N nearest;  // an expm1_dist
  N sum;      // of e = exp(−sharpness·excess)
  N spread;   // of e·excess
  N total;    // of δ; only label smoothing reads it

  // Makes `nearest` at most `expm1_dist`, as `add` needs.
  LF_FN void lower(const N& expm1_dist, const N& sharpness) {
    const auto empty = sum == N(0);
    const N before = nearest;
    nearest = where(empty, expm1_dist, minimum(before, expm1_dist));
    const N shift = where(empty, N(0), excess_over(nearest, before));
    const N factor = exp(shift * -sharpness);
    spread = factor * (spread + sum * shift);
    sum = factor * sum;
  }

  // `excess` is that of `expm1_dist`, and `base` is log1p(nearest).
  LF_FN void add(const N& expm1_dist, const N& excess, const N& base, const N& sharpness) {
    const auto skipped = expm1_dist == N(kSkipped);
    const N weight = exp(excess * -sharpness);
    sum = where(skipped, sum, sum + weight);
    spread = where(skipped, spread, spread + weight * excess);
    total = where(skipped, total, total + (base + excess));
  }

  // Adds expm1_dist(0) .. expm1_dist(count − 1). A GPU unrolls the loops this far.
  template <int Unroll = 1, class F>
  LF_FN void add_all(int count, const N& sharpness, const F& expm1_dist) {
    N lowest(kSkipped);
    LF_UNROLL_BY(Unroll)
    for (int k = 0; k < count; ++k) lowest = minimum(lowest, expm1_dist(k));
    lower(lowest, sharpness);
    const Softmin before = *this;
    const N base = log1p(nearest);
    // From zero, so that no long chain of small terms meets the running sums.
    sum = spread = total = N(0);
    LF_UNROLL_BY(Unroll)
    for (int k = 0; k < count; ++k)
      add(expm1_dist(k), excess_over(nearest, expm1_dist(k)), base, sharpness);
    add_sums(before);
  }

  LF_FN void merge(Softmin other, const N& sharpness) {
    lower(where(other.sum == N(0), N(kSkipped), other.nearest), sharpness);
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
template <class N>
struct SoftmaxSummary {
  N nearest;            // the target's expm1_dist counts
  N inverse_partition;  // probability = this · exp(−sharpness·excess)
  N miss;               // 1 − the target's probability
  N temperature_slope;  // ∂loss/∂τ
};

// Returns the loss of a row of `count` entries, given the target's expm1_dist.
template <class N, class T>
LF_FN N finalize_softmax(Softmin<N> others, const N& target, T count, T temperature, T sharpness,
                         T smoothing, SoftmaxSummary<N>& summary) {
  others.lower(target, N(sharpness));
  const N excess = excess_over(others.nearest, target);
  const N hit = exp(excess * -sharpness);
  const N partition = others.sum + hit;
  N smoothed(0);
  if (smoothing > 0) {
    const N length = log1p(others.nearest) + excess;
    smoothed = smoothing * ((others.total + length) / count - length);
  }
  const N above_mean = (excess * others.sum - others.spread) / partition;
  summary = {others.nearest, 1 / partition, others.sum / partition,
             -(above_mean + smoothed) * sharpness / temperature};
  return (excess + smoothed) * sharpness + log1p(others.sum + (hit - 1));
}

// One softmax's share of ∂loss/∂distance.
template <class N>
struct SoftmaxSlope {
  N nearest;
  N soft;
  N flat;
  N at_target;

  LF_FN N elsewhere(const N& expm1_dist, const N& sharpness) const {
    // The clamp drops a NaN, so a row with no weight stays at 0 whatever its distances are.
    return flat - soft * exp(minimum(N(0), excess_over(nearest, expm1_dist) * -sharpness));
  }
};

// `weight` is ∂loss/∂(this row's loss), over τ.
template <class N, class T>
LF_FN SoftmaxSlope<N> softmax_slope(const SoftmaxSummary<N>& summary, const N& weight, T count,
                                    T smoothing) {
  const auto idle = weight == N(0);
  const N flat = weight * (smoothing / count);
  return {where(idle, N(0), summary.nearest), where(idle, N(0), weight * summary.inverse_partition),
          flat, where(idle, N(0), weight * (summary.miss - smoothing) + flat)};
}

}  // namespace lf::inline LF_TARGET
