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

  // Adds growth(0) .. growth(count − 1). A GPU unrolls the loops this far.
  template <int Unroll = 1, class F>
  LF_FN void add_all(int count, const N& sharpness, const F& growth) {
    N least(kSkipped);
    LF_UNROLL_BY(Unroll)
    for (int k = 0; k < count; ++k) least = smaller(least, growth(k));
    lower(least, sharpness);
    const Softmin before = *this;
    const N base = log1p(nearest);
    // From zero, so that no long chain of small terms meets the running sums.
    sum = spread = total = N(0);
    LF_UNROLL_BY(Unroll)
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
template <class N>
struct SoftmaxSummary {
  N nearest;            // the target's growth counts
  N inverse_partition;  // probability = this · exp(−sharpness·excess)
  N miss;               // 1 − the target's probability
  N temperature_slope;  // ∂loss/∂τ
};

// Returns the loss of a line of `count` entries, given the target's growth.
template <class N, class T>
LF_FN N close_softmax(Softmin<N> others, const N& target, T count, T temperature, T sharpness,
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

  LF_FN N elsewhere(const N& growth, const N& sharpness) const {
    // The clamp drops a NaN, so a line with no weight stays at 0 whatever its distances are.
    return flat - soft * exp(smaller(N(0), excess_over(nearest, growth) * -sharpness));
  }
};

// `weight` is ∂loss/∂(this line's loss), over τ.
template <class N, class T>
LF_FN SoftmaxSlope<N> softmax_slope(const SoftmaxSummary<N>& summary, const N& weight, T count,
                                    T smoothing) {
  const auto idle = weight == N(0);
  const N flat = weight * (smoothing / count);
  return {choose(idle, N(0), summary.nearest),
          choose(idle, N(0), weight * summary.inverse_partition), flat,
          choose(idle, N(0), weight * (summary.miss - smoothing) + flat)};
}

}  // namespace lf::inline LF_TARGET
