// Maps of one row: onto the manifold, and between it, the origin's tangent space and the ball.
#pragma once

#include "kernels/math/row/gram_basis.h"
#include "kernels/math/scalar/special.h"

namespace lf::inline LF_TARGET {

struct Project : RowOp<Kind::kPoint, Kind::kPoint> {
  static constexpr const char* kName = "project";
  static constexpr const char* kArguments[] = {"x"};

  template <class N>
  static LF_FN Row<N, 1> apply(const GramBasis<N, 1>& b) {
    return b.point(b.row(0));
  }
};

struct Lift : RowOp<Kind::kPoint, Kind::kSpace> {
  static constexpr const char* kName = "lift";
  static constexpr const char* kArguments[] = {"space"};

  template <class N>
  static LF_FN Row<N, 1> apply(const GramBasis<N, 1>& b) {
    return Project::apply(b);
  }
};

struct Expmap0 : RowOp<Kind::kPoint, Kind::kSpace> {
  static constexpr const char* kName = "expmap0";
  static constexpr const char* kArguments[] = {"u"};

  template <class N>
  static LF_FN Row<N, 1> apply(const GramBasis<N, 1>& b) {
    const N n2 = b.curv * b.xx();
    return {{sinhc(n2)}, cosh_of_root(n2) / sqrt(b.curv)};
  }
};

// expmap0(scale·u)
struct ScaledExpmap0 : Expmap0 {
  static constexpr const char* kName = "scaled_expmap0";
  static constexpr const char* kArguments[] = {"u", "scale"};
  static constexpr bool kHasParam = true;

  template <class N>
  static LF_FN Row<N, 1> apply(const GramBasis<N, 1>& b) {
    GramBasis<N, 1> scaled = b;
    scaled.gram[0] = b.param * b.param * b.xx();
    const Row<N, 1> point = Expmap0::apply(scaled);
    return {b.param * point.space, point.time};
  }
};

// expmap0 that stops at a given radius √κ·d.
struct ClampedExpmap0 : Expmap0 {
  static constexpr const char* kName = "clamped_expmap0";
  static constexpr const char* kArguments[] = {"x", "max_radius"};
  static constexpr bool kHasParam = true;

  template <class N>
  static LF_FN Row<N, 1> apply(const GramBasis<N, 1>& b) {
    const ClampedLength<N> length(b.curv * b.xx(), b.param);
    return b.point({length.shrink * sinhc(length.squared)});
  }
};

struct Logmap0 : RowOp<Kind::kSpace, Kind::kPoint> {
  static constexpr const char* kName = "logmap0";
  static constexpr const char* kArguments[] = {"x"};

  template <class N>
  static LF_FN Row<N, 1> apply(const GramBasis<N, 1>& b) {
    return {{asinhc(b.curv * b.xx())}, N(0)};
  }
};

// The same vector, with its time of 0.
struct Logmap0WithTime : Logmap0 {
  static constexpr const char* kName = "logmap0_with_time";
  static constexpr Kind kOutput = Kind::kTangent;
};

struct ToPoincare : RowOp<Kind::kSpace, Kind::kPoint> {
  static constexpr const char* kName = "to_poincare";
  static constexpr const char* kArguments[] = {"x"};

  template <class N>
  static LF_FN Row<N, 1> apply(const GramBasis<N, 1>& b) {
    return {{N(1) / (1 + sqrt(b.cosh2()))}, N(0)};
  }
};

struct FromPoincare : RowOp<Kind::kPoint, Kind::kSpace> {
  static constexpr const char* kName = "from_poincare";
  static constexpr const char* kArguments[] = {"p"};

  template <class N>
  static LF_FN Row<N, 1> apply(const GramBasis<N, 1>& b) {
    const N room = 1 - b.curv * b.xx();
    return b.point({N(2) / where(room > N(0), room, N(NAN))});
  }
};

}  // namespace lf::inline LF_TARGET
