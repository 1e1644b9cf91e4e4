// Cross-entropy over the logits −distance/τ, as a mergeable running state.
//
// The state keeps a row's matches apart from its other entries. A small loss is then log1p of a
// small sum, where logsumexp − logit would be rounding noise. Entries arrive as expm1_dist =
// e^δ − 1, and only their ratios go through the logarithm: far out, a low temperature would magnify
// the rounding of δ itself.
#pragma once

#include "kernels/math/scalar/number.h"

namespace lf::inline LF_TARGET {

// The value of an entry that is not there.
inline constexpr double kSkipped = INFINITY;

// Turns a value that has overflowed into NaN, so that it is not taken for kSkipped.
template <class N>
LF_FN N nan_if_infinite(const N& value) {
  return fma(value, N(0), value);
}

// Gives δ − δ_nearest for an entry, which is not negative.
template <class N>
struct ExcessOver {
  N nearest;  // an expm1_dist
  N inverse;

  static LF_FN ExcessOver of(const N& nearest) { return {nearest, 1 / (1 + nearest)}; }
  LF_FN N operator()(const N& expm1_dist) const { return log1p((expm1_dist - nearest) * inverse); }
};

// An entry's weight. A number type may have a faster way.
template <class N>
LF_FN N decayed(const N& excess, const N& sharpness) {
  return exp(excess * -sharpness);
}

// All zeros is the empty state. `sharpness` is 1/(τ·√κ).
template <class N>
struct Softmin {
  N nearest;  // an expm1_dist
  N count;
  N total;   // of the excesses, for label smoothing
  N spread;  // of weight·excess
  N other_weights;
  N match_weights;
  N match_count;
  N match_total;

  LF_FN N nearest_with(const N& expm1_dist) const {
    return where(count == N(0), expm1_dist, minimum(nearest, expm1_dist));
  }

  // Measures the excesses from a nearer entry.
  LF_FN void rebase(const N& nearer, const N& sharpness) {
    const N shift = where(count == N(0), N(0), ExcessOver<N>::of(nearer)(nearest));
    const N factor = decayed(shift, sharpness);
    nearest = nearer;
    total = total + count * shift;
    match_total = match_total + match_count * shift;
    spread = factor * (spread + (other_weights + match_weights) * shift);
    other_weights = factor * other_weights;
    match_weights = factor * match_weights;
  }

  // For an entry that is no match. The caller counts it.
  LF_FN void add_other(const N& excess, const N& sharpness) {
    const N weight = decayed(excess, sharpness);
    total = total + excess;
    spread = spread + weight * excess;
    other_weights = other_weights + weight;
  }

  template <class Flag>
  LF_FN void add(const N& any_excess, const N& sharpness, const Flag& skipped, const Flag& match) {
    const N excess = where(skipped, N(0), any_excess);
    const N weight = where(skipped, N(0), decayed(excess, sharpness));
    const N one = where(skipped, N(0), N(1));
    count = count + one;
    total = total + excess;
    spread = spread + weight * excess;
    other_weights = where(match, other_weights, other_weights + weight);
    match_weights = where(match, match_weights + weight, match_weights);
    match_count = where(match, match_count + one, match_count);
    match_total = where(match, match_total + excess, match_total);
  }

  // Adds sum(each sum of `other`), a state with the same `nearest`.
  template <class F>
  LF_FN void add_others(const Softmin& other, const F& sum) {
    total = total + sum(other.total);
    spread = spread + sum(other.spread);
    other_weights = other_weights + sum(other.other_weights);
  }
  template <class F>
  LF_FN void add_all(const Softmin& other, const F& sum) {
    add_others(other, sum);
    count = count + sum(other.count);
    match_weights = match_weights + sum(other.match_weights);
    match_count = match_count + sum(other.match_count);
    match_total = match_total + sum(other.match_total);
  }
};

// What one softmax leaves for the backward pass.
template <class N>
struct SoftmaxSummary {
  N matches;  // 0 if it is ignored
  N count;
  N nearest;
  N inverse_partition;  // probability = this · weight
  N miss;               // the probability of the entries that are no match
  N temperature_slope;  // ∂loss/∂τ
};

// Returns the loss, against a target that is uniform over the matches. With none that is NaN.
template <class N, class T>
LF_FN N finalize_softmax(const Softmin<N>& state, T temperature, T sharpness, T smoothing,
                         SoftmaxSummary<N>& summary) {
  const N partition = state.other_weights + state.match_weights;
  N target_excess = state.match_total / state.match_count;
  if (smoothing > 0)
    target_excess = target_excess + smoothing * (state.total / state.count - target_excess);
  summary = {state.match_count,
             state.count,
             state.nearest,
             1 / partition,
             state.other_weights / partition,
             (state.spread / partition - target_excess) * sharpness / temperature};
  return target_excess * sharpness + log1p(state.other_weights + (state.match_weights - 1));
}

// One softmax's share of ∂loss/∂distance: flat + soft·weight, with other factors at a match.
template <class N>
struct SoftmaxSlope {
  N nearest;  // as in ExcessOver
  N inverse;
  N flat;
  N soft;
  N match_flat;
  N match_soft;

  LF_FN N excess(const N& expm1_dist) const { return ExcessOver<N>{nearest, inverse}(expm1_dist); }
  template <class Flag>
  LF_FN N at(const N& excess, const N& sharpness, const Flag& match) const {
    // The clamp drops a NaN, so a row with no weight stays at 0 whatever its distances are.
    const N weight = minimum(N(1), decayed(excess, sharpness));
    return where(match, fma(match_soft, weight, match_flat), fma(soft, weight, flat));
  }
};

// `grad` is ∂loss/∂(this row's loss), over τ.
template <class N, class T>
LF_FN SoftmaxSlope<N> softmax_slope(const SoftmaxSummary<N>& summary, const N& grad, T smoothing) {
  const auto unless_idle = [&](const N& value) { return where(grad == N(0), N(0), value); };
  const N flat = grad * (smoothing / summary.count);
  const N soft = -grad * summary.inverse_partition;
  // For a single match, 1 − its probability is known without cancellation.
  const auto single = summary.matches == N(1);
  const N lacking = where(single, summary.miss - smoothing, (1 - smoothing) / summary.matches);
  const auto excess = ExcessOver<N>::of(unless_idle(summary.nearest));
  return {excess.nearest,
          excess.inverse,
          unless_idle(flat),
          unless_idle(soft),
          unless_idle(grad * lacking + flat),
          unless_idle(where(single, N(0), soft))};
}

}  // namespace lf::inline LF_TARGET
