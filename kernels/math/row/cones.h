// Entailment cones. Angles come from atan2 of two lengths: an acos cannot resolve small ones.
#pragma once

#include "kernels/math/row/gram_basis.h"

namespace lf::inline LF_TARGET {

// asin(min(1, 2H/(√κ·‖x‖))), with H the basis's parameter.
template <class N, int Rows>
LF_FN N half_aperture(const GramBasis<N, Rows>& b) {
  const N opposite = 2 * b.param;
  return atan2(opposite, safe_sqrt(b.curv * b.xx() - opposite * opposite));
}

struct HalfAperture : RowOp<Kind::kScalar, Kind::kPoint> {
  static constexpr const char* kName = "half_aperture";
  static constexpr const char* kArguments[] = {"x", "min_radius"};
  static constexpr bool kHasParam = true;

  template <class N>
  static LF_FN N apply(const GramBasis<N, 1>& b) {
    return half_aperture(b);
  }
};

// At the parent, between the outward ray and the geodesic to the child. It is 0 where one of the
// two has no direction: for a parent at the origin, and for child = parent.
struct ExteriorAngle : RowOp<Kind::kScalar, Kind::kPoint, Kind::kPoint> {
  static constexpr const char* kName = "exterior_angle";
  static constexpr const char* kArguments[] = {"parent", "child"};
  static constexpr Split kSplit = Split::kEuclidean;

  template <class N>
  static LF_FN N apply(const GramBasis<N, 2>& b) {
    const auto at_origin = b.xx() < N(kTinySquare);
    const N norm = sqrt(where(at_origin, N(1), b.xx()));
    const N leak = b.gram[gram_index(0, 1)] / norm;
    const Vector<N, 2> towards = b.towards(b.template cosh_m1<kSplit>());
    const N outward = (towards.weight[0] * norm + leak) / sqrt(b.cosh2());
    // At collinear points the difference is rounding, which the root's slope would magnify.
    const N& whole = b.gram[gram_index(1, 1)];
    const N across = whole - leak * leak;
    const N sideways = safe_sqrt(where(across < N(64 * kRoundoff<N>) * whole, N(0), across));
    const auto undefined = at_origin | (sideways + abs(outward) <= N(0));
    // The product keeps a NaN child visible beside a parent at the origin.
    return atan2(where(undefined, N(0), N(1)) * sideways, where(undefined, N(1), outward));
  }
};

struct EntailmentLoss : ExteriorAngle {
  static constexpr const char* kName = "entailment_loss";
  static constexpr const char* kArguments[] = {"parent", "child", "min_radius"};
  static constexpr bool kIsLoss = true;
  static constexpr bool kHasParam = true;

  template <class N>
  static LF_FN N apply(const GramBasis<N, 2>& b) {
    const N excess = ExteriorAngle::apply(b) - half_aperture(b);
    return where(excess < N(0), N(0), excess);
  }
};

}  // namespace lf::inline LF_TARGET
