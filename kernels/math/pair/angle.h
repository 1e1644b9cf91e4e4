// The exterior angle of a pair, from the terms of polar.h, and its gradient.
#pragma once

#include "kernels/math/pair/distance.h"

namespace lf::inline LF_TARGET {

// An exterior angle needs both ρ_x·ρ_y ∓ x·y, so it is recomputed when either cancels. A tile holds
// the first, which is the angular term; or, for a recomputed entry that `flips`, the second.
struct Angles {
  static constexpr bool kFlips = true;

  template <class N>
  static LF_FN N value(const Polar<N>& /*x*/, const Polar<N>& /*y*/, const N& angular) {
    return angular;
  }
  template <class N>
  static LF_FN auto cancelled(const Polar<N>& x, const Polar<N>& y, const N& apart,
                              const N& threshold) {
    const N scale = PairTerms<N>(x, y).scale;
    const N norms = x[kNorm] * y[kNorm];
    return (apart < threshold * scale) | (2 * norms - apart < threshold * (scale + norms));
  }
  template <class N>
  static LF_FN auto flips(const Polar<N>& x, const Polar<N>& y, const N& apart) {
    return x[kNorm] * y[kNorm] < apart;
  }
};

template <class N>
struct AngleTerms {
  N norms;
  N apart;
  N together;

  template <class Flag>
  LF_FN AngleTerms(const Polar<N>& x, const Polar<N>& y, const N& value, const Flag& flipped)
      : norms(x[kNorm] * y[kNorm]),
        apart(where(flipped, 2 * norms - value, value)),
        together(where(flipped, value, 2 * norms - value)) {}

  // ρ_x·ρ_y·sin θ, for the angle θ at the origin. A chord no longer than the rounding of its ratio
  // counts as none.
  LF_FN N sideways() const {
    const N length = safe_sqrt(apart) * safe_sqrt(together);
    return where(length <= N(kSingle<N> ? 0x1p-46 : 0x1p-49) * norms, N(0), length);
  }

  // At x, towards y; as ExteriorAngle in math/row/cones.h, with both lengths times ρ_x.
  LF_FN N angle(const Polar<N>& x, const Polar<N>& y) const {
    const N outward = -(x[kNorm] * PairTerms<N>(x, y).slope + x.cosh_radius() * apart);
    const N across = sideways();
    return atan2(across, where(across + abs(outward) <= N(0), N(1), outward));
  }
};

// With θ the angle at the origin and β the triangle's angle at y, the exterior angle φ has
//
//   ∂φ/∂θ = sinh r_y·cos β/sinh δ,   ∂φ/∂r_x = sin φ·coth δ,   ∂φ/∂r_y = −sin β/sinh δ.
//
// Where `flipped`, the angular term is ρ_x·ρ_y + x·y. A collinear pair gives zeros.
template <class T, class N, class Flag>
LF_FN EntryGrad<N> angle_grad(const Curvature<T>& curv, const Polar<N>& x, const Polar<N>& y,
                              const AngleTerms<N>& angle, const Flag& flipped, const N& weight) {
  const PairTerms<N> terms(x, y);
  const N gap = terms.radial + angle.apart;
  const N sideways = angle.sideways();
  const auto idle = (weight == N(0)) | ((sideways == N(0)) & (N(0) <= gap));

  const N inverse = N(1) / curv.sinh_length(gap);
  const N cosh_x = x.cosh_radius();
  const N cosh_y = y.cosh_radius();
  const N by_theta =
      (cosh_y * (angle.apart * inverse) - y[kNorm] * (terms.slope * inverse)) * inverse;
  const N grad = where(flipped, -weight, weight) * by_theta / sideways;
  // Holding the angular term while a norm grows turns θ back.
  const N turned = grad * where(flipped, angle.together, angle.apart);
  const N lean = weight * (sideways * inverse);
  const N radial_x = (lean * ((1 + curv.value * gap) * inverse) - cosh_x * turned) / x[kNorm];
  const N radial_y = -(lean * inverse + cosh_y * turned) / y[kNorm];
  const N grad_curv = (T(0.5) * curv.value) * weight * by_theta * (sideways / (cosh_x * cosh_y));
  return {where(idle, N(0), grad), where(idle, N(0), radial_x), where(idle, N(0), radial_y),
          where(idle, N(0), grad_curv)};
}

}  // namespace lf::inline LF_TARGET
