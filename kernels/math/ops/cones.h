// Entailment cones. Angles come from atan2 of two lengths: an acos cannot resolve small ones.
#pragma once

#include "kernels/math/frame.h"

namespace lf::inline LF_TARGET {

// asin(min(1, 2H/(√κ·‖x‖))), with H the frame's parameter.
template <class N, int Rows>
LF_FN N half_aperture(const Frame<N, Rows>& f) {
  const N opposite = 2 * f.param;
  return atan2(opposite, root(f.curv * f.xx() - opposite * opposite));
}

struct HalfAperture : RowOp<Kind::kScalar, Kind::kPoint> {
  static constexpr const char* kName = "half_aperture";
  static constexpr const char* kArguments[] = {"x", "min_radius"};
  static constexpr bool kHasParam = true;

  template <class N>
  static LF_FN N apply(const Frame<N, 1>& f) {
    return half_aperture(f);
  }
};

// At the parent, between the outward ray and the geodesic to the child. It is 0 where one of the
// two has no direction: for a parent at the origin, and for child = parent.
struct ExteriorAngle : RowOp<Kind::kScalar, Kind::kPoint, Kind::kPoint> {
  static constexpr const char* kName = "exterior_angle";
  static constexpr const char* kArguments[] = {"parent", "child"};
  static constexpr Split kSplit = Split::kEuclidean;

  template <class N>
  static LF_FN N apply(const Frame<N, 2>& f) {
    const auto at_origin = f.xx() < N(kTinySquare);
    const N norm = sqrt(choose(at_origin, N(1), f.xx()));
    const N leak = f.gram[gram_index(0, 1)] / norm;
    const Vector<N, 2> towards = f.towards(f.template cosh_m1<kSplit>());
    const N outward = (towards.weight[0] * norm + leak) / sqrt(f.cosh2());
    // At collinear points the difference is rounding, which the root's slope would magnify.
    const N& whole = f.gram[gram_index(1, 1)];
    const N across = whole - leak * leak;
    const N sideways = root(choose(across < N(64 * kRoundoff<N>) * whole, N(0), across));
    const auto undefined = at_origin | (sideways + magnitude(outward) <= N(0));
    // The product keeps a NaN child visible beside a parent at the origin.
    return atan2(choose(undefined, N(0), N(1)) * sideways, choose(undefined, N(1), outward));
  }
};

struct EntailmentLoss : ExteriorAngle {
  static constexpr const char* kName = "entailment_loss";
  static constexpr const char* kArguments[] = {"parent", "child", "min_radius"};
  static constexpr bool kHasParam = true;

  template <class N>
  static LF_FN N apply(const Frame<N, 2>& f) {
    const N excess = ExteriorAngle::apply(f) - half_aperture(f);
    return choose(excess < N(0), N(0), excess);
  }
};

}  // namespace lf::inline LF_TARGET
