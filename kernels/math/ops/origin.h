// Maps of one row: onto the manifold, and between it, the origin's tangent space and the ball.
#pragma once

#include "kernels/math/frame.h"
#include "kernels/math/special.h"

namespace lf::inline LF_TARGET {

struct Project : RowOp<Kind::kPoint, Kind::kPoint> {
  static constexpr const char* kName = "project";
  static constexpr const char* kArguments[] = {"x"};

  template <class N>
  static LF_FN Row<N, 1> apply(const Frame<N, 1>& f) {
    return f.point(f.row(0));
  }
};

struct Expmap0 : RowOp<Kind::kPoint, Kind::kSpace> {
  static constexpr const char* kName = "expmap0";
  static constexpr const char* kArguments[] = {"u"};

  template <class N>
  static LF_FN Row<N, 1> apply(const Frame<N, 1>& f) {
    const N n2 = f.curv * f.xx();
    return {{sinhc(n2)}, cosh_of_root(n2) / sqrt(f.curv)};
  }
};

// expmap0(scale·u)
struct ScaledExpmap0 : Expmap0 {
  static constexpr const char* kName = "scaled_expmap0";
  static constexpr const char* kArguments[] = {"u", "scale"};
  static constexpr bool kHasParam = true;
  static constexpr bool kParamPerRow = true;

  template <class N>
  static LF_FN Row<N, 1> apply(const Frame<N, 1>& f) {
    Frame<N, 1> scaled = f;
    scaled.gram[0] = f.param * f.param * f.xx();
    const Row<N, 1> point = Expmap0::apply(scaled);
    return {f.param * point.space, point.time};
  }
};

// expmap0 that stops at a given radius √κ·d.
struct ClampedExpmap0 : Expmap0 {
  static constexpr const char* kName = "clamped_expmap0";
  static constexpr const char* kArguments[] = {"x", "max_radius"};
  static constexpr bool kHasParam = true;

  template <class N>
  static LF_FN Row<N, 1> apply(const Frame<N, 1>& f) {
    const N n2 = f.curv * f.xx();
    const N limit = f.param * f.param;
    const auto beyond = n2 > limit;
    const N shrink = choose(beyond, f.param / sqrt(choose(beyond, n2, limit)), N(1));
    return f.point({shrink * sinhc(choose(beyond, limit, n2))});
  }
};

struct Logmap0 : RowOp<Kind::kSpace, Kind::kPoint> {
  static constexpr const char* kName = "logmap0";
  static constexpr const char* kArguments[] = {"x"};

  template <class N>
  static LF_FN Row<N, 1> apply(const Frame<N, 1>& f) {
    return {{asinhc(f.curv * f.xx())}, N(0)};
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
  static LF_FN Row<N, 1> apply(const Frame<N, 1>& f) {
    return {{N(1) / (1 + sqrt(f.cosh2()))}, N(0)};
  }
};

struct FromPoincare : RowOp<Kind::kPoint, Kind::kSpace> {
  static constexpr const char* kName = "from_poincare";
  static constexpr const char* kArguments[] = {"p"};

  template <class N>
  static LF_FN Row<N, 1> apply(const Frame<N, 1>& f) {
    const N room = 1 - f.curv * f.xx();
    return f.point({N(2) / choose(room > N(0), room, N(NAN))});
  }
};

}  // namespace lf::inline LF_TARGET
