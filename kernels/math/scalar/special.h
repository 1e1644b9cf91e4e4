// Hyperbolic functions of a squared argument. They are smooth at 0, where a square root is not, so
// every derivative is right at x = y, at v = 0 and at the origin.
//
// The side of a `where` that is not taken gets a harmless argument: reverse mode would multiply
// its infinities by 0.
#pragma once

#include "kernels/math/scalar/dual.h"
#include "kernels/math/scalar/number.h"

namespace lf::inline LF_TARGET {

// sinh(n)/n, given n².
template <class N>
LF_FN N sinhc(const N& squared) {
  return apply_unary(squared, []<class M>(const M& z) {
    const auto small = z < M(1);
    const M n = sqrt(where(small, M(1), z));
    const M grown = exp(n);
    return where(small, series<InverseFactorials<2, 1>, 6, 10>(minimum(z, M(1))),
                 (grown - M(1) / grown) / (2 * n));
  });
}

// cosh(n), given n².
template <class N>
LF_FN N cosh_of_root(const N& squared) {
  return apply_unary(squared, []<class M>(const M& z) {
    const auto small = z < M(1);
    const M grown = exp(sqrt(where(small, M(1), z)));
    return where(small, series<InverseFactorials<2, 0>, 6, 10>(minimum(z, M(1))),
                 0.5F * (grown + M(1) / grown));
  });
}

// A length, given by its square, cut to `limit`.
template <class N>
struct ClampedLength {
  N squared;
  N shrink;  // the new length over the old

  LF_FN ClampedLength(const N& unclamped, const N& limit) {
    const auto beyond = unclamped > limit * limit;
    squared = where(beyond, limit * limit, unclamped);
    shrink = where(beyond, limit / sqrt(where(beyond, unclamped, N(1))), N(1));
  }
};

struct AsinhcCoefficients {
  static LF_FN constexpr double at(int k) {
    double value = 1;
    for (int i = 1; i <= k; ++i) value *= (1.0 - 2 * i) / (2 * i);
    return value / (2 * k + 1);
  }
};

// asinh(s)/s, given s².
template <class N>
LF_FN N asinhc(const N& squared) {
  return apply_unary(squared, []<class M>(const M& z) {
    const M limit(1.0 / 32);
    const auto small = z < limit;
    const M large = where(small, M(1), z);
    const M s = sqrt(large);
    return where(small, series<AsinhcCoefficients, 5, 11>(minimum(z, limit)),
                 log1p(s + large / (1 + sqrt(1 + large))) / s);
  });
}

// Two points at distance d have the gap (cosh(√κ·d) − 1)/κ, which tends to d²/2.
template <class N>
LF_FN N squared_distance_of_gap(const N& gap, const N& curv) {
  const N ratio = asinhc(0.5F * (curv * gap));
  return 2 * (gap * ratio * ratio);
}

// Its inverse.
template <class N>
LF_FN N gap_of_squared_distance(const N& squared, const N& curv) {
  const N ratio = sinhc(0.25F * (curv * squared));
  return 0.5F * (squared * ratio * ratio);
}

// δ/sinh(δ), given cosh δ − 1; through the half angle, whose squares stay in range.
template <class N>
LF_FN N log_factor(const N& cosh_m1) {
  return apply_unary(0.5F * cosh_m1, [](const auto& z) { return asinhc(z) / sqrt(1 + z); });
}

}  // namespace lf::inline LF_TARGET
