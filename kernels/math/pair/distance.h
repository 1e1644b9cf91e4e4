// Distances and inner products as functions of a pair's gap (polar.h), and their gradients.
#pragma once

#include "kernels/math/pair/polar.h"

namespace lf::inline LF_TARGET {

// What a tile holds for each pair, here its gap, and when that must be recomputed. See also Angles.
struct Gaps {
  static constexpr bool kFlips = false;

  template <class N>
  static LF_FN N value(const Polar<N>& x, const Polar<N>& y, const N& angular) {
    return PairTerms<N>(x, y).radial + angular;
  }
  template <class N>
  static LF_FN auto cancelled(const Polar<N>& x, const Polar<N>& y, const N& gap,
                              const N& threshold) {
    return gap < threshold * PairTerms<N>(x, y).scale;
  }
};

// (tanh(δ/2) − δ/2)/δ³, in powers of δ².
struct GradCurvCoefficients {
  static LF_FN constexpr double at(int k) {
    const double tanh_series[] = {-1. / 3,    2. / 15,         -17. / 315,
                                  62. / 2835, -1382. / 155925, 21844. / 6081075};
    return tanh_series[k] / (8 << 2 * k);
  }
};

template <class T>
struct Curvature {
  T value;
  T root;
  T inverse_root;

  LF_FN explicit Curvature(T curv) : value(curv), root(sqrt(curv)), inverse_root(1 / root) {}

  // sinh(δ)/√κ, which is 1/(∂distance/∂gap).
  template <class N>
  LF_FN N sinh_length(const N& gap) const {
    // Where the product overflows, sinh and cosh are equal.
    return minimum(sqrt(gap * (value * gap + 2)), root * gap + inverse_root);
  }
  // e^δ − 1
  template <class N>
  LF_FN N expm1_dist(const N& gap, const N& sinh_length) const {
    return fma(N(value), gap, root * sinh_length);
  }
  template <class N>
  LF_FN N expm1_dist(const N& gap) const {
    return expm1_dist(gap, sinh_length(gap));
  }
  template <class N>
  LF_FN N distance(const N& gap, const N& sinh_length) const {
    return inverse_root * log1p(expm1_dist(gap, sinh_length));
  }
  template <class N>
  LF_FN N distance(const N& gap) const {
    return distance(gap, sinh_length(gap));
  }
  template <class N>
  LF_FN N inner(const N& gap) const {
    return -(gap + 1 / value);
  }

  // κ·∂distance/∂κ at a fixed gap: (tanh(δ/2) − δ/2)/√κ, by its series where that cancels.
  template <class N>
  LF_FN N grad_curv(const N& gap, const N& inverse_sinh_length, const N& distance) const {
    const N z = value * distance * distance;
    return where(z < N(kSingle<T> ? 0.75 : 0.02),
                 distance * z * series<GradCurvCoefficients, 6, 6>(z),
                 gap * inverse_sinh_length - T(0.5) * distance);
  }
};

// κ·∂gap/∂κ with the rows held. Only the radial term depends on κ.
template <class N>
LF_FN N gap_grad_curv(const N& radial, const Polar<N>& x, const Polar<N>& y) {
  return N(-0.5) * radial * (x[kDrop] + (1 - x[kDrop]) * y[kDrop] + x[kTanh] * y[kTanh]);
}

// For a distance or else a gap, whose gradient is `weight`. Entries with no weight, or at
// distance 0, give zeros even beside a NaN.
template <bool IsDistance, class T, class N>
LF_FN EntryGrad<N> distance_grad(const Curvature<T>& curv, const Polar<N>& x, const Polar<N>& y,
                                 const N& gap, const N& sinh_length, const N& distance,
                                 const N& weight) {
  const PairTerms<N> terms(x, y);
  auto idle = weight == N(0);
  N grad = weight;
  N grad_curv(0);
  if constexpr (IsDistance) {
    const N inverse = N(1) / sinh_length;
    idle = idle | (sinh_length == N(0));
    grad = weight * inverse;
    grad_curv = weight * curv.grad_curv(gap, inverse, distance);
  }
  const N radial = where(idle, N(0), grad * terms.slope);
  return {where(idle, N(0), grad), radial, -radial,
          where(idle, N(0), grad_curv + grad * gap_grad_curv(terms.radial, x, y))};
}

}  // namespace lf::inline LF_TARGET
