// Tangent vectors and motion along geodesics.
#pragma once

#include "kernels/math/row/gram_basis.h"
#include "kernels/math/scalar/special.h"

namespace lf::inline LF_TARGET {

// exp_x(v) = cosh(n)·x + sinh(n)/n·v, with n = √κ·‖v‖.
template <class N>
LF_FN Row<N, 2> follow(const GramBasis<N, 2>& b, const Vector<N, 2>& v) {
  const N n2 = b.template squared_norm<true>(v);
  return b.point((sinhc(n2) * v).plus_anchor(cosh_of_root(n2)));
}

// κ·⟨x, f⟩ for the ambient vector in row 1: adding this multiple of x makes it tangent.
template <class N>
LF_FN N normal_part(const GramBasis<N, 2>& b) {
  return b.curv * b.anchor_dot(1) - sqrt(b.curv * b.cosh2()) * b.time[1];
}

struct Expmap : RowOp<Kind::kPoint, Kind::kPoint, Kind::kTangent> {
  static constexpr const char* kName = "expmap";
  static constexpr const char* kArguments[] = {"x", "v"};

  template <class N>
  static LF_FN Row<N, 2> apply(const GramBasis<N, 2>& b) {
    return follow(b, b.row(1));
  }
};

// expmap that goes no further than a given √κ·‖v‖.
struct ClampedExpmap : Expmap {
  static constexpr const char* kName = "clamped_expmap";
  static constexpr const char* kArguments[] = {"x", "v", "max_length"};
  static constexpr bool kHasParam = true;

  template <class N>
  static LF_FN Row<N, 2> apply(const GramBasis<N, 2>& b) {
    const ClampedLength<N> length(b.template squared_norm<true>(b.row(1)), b.param);
    const Vector<N, 2> along = length.shrink * sinhc(length.squared) * b.row(1);
    return b.point(along.plus_anchor(cosh_of_root(length.squared)));
  }
};

struct Logmap : RowOp<Kind::kTangent, Kind::kPoint, Kind::kPoint> {
  static constexpr const char* kName = "logmap";
  static constexpr const char* kArguments[] = {"x", "y"};

  template <class N>
  static LF_FN Row<N, 2> apply(const GramBasis<N, 2>& b) {
    const N cosh_m1 = b.cosh_m1();
    return b.tangent(log_factor(cosh_m1) * b.towards(cosh_m1));
  }
};

struct ProjectTangent : RowOp<Kind::kTangent, Kind::kPoint, Kind::kAmbient> {
  static constexpr const char* kName = "project_tangent";
  static constexpr const char* kArguments[] = {"x", "f"};

  template <class N>
  static LF_FN Row<N, 2> apply(const GramBasis<N, 2>& b) {
    return b.tangent(b.row(1).plus_anchor(normal_part(b)));
  }
};

// project_tangent that leaves a vector alone when it is tangent to within its own rounding. Far
// out, that rounding reads as a large normal part, and removing it would wreck the vector.
struct KeepTangent : ProjectTangent {
  static constexpr const char* kName = "keep_tangent";
  static constexpr const char* kArguments[] = {"x", "u", "tolerance"};
  static constexpr bool kHasParam = true;

  template <class N>
  static LF_FN Vector<N, 2> kept(const GramBasis<N, 2>& b) {
    const N normal = normal_part(b);
    const N noise = b.param * sqrt(b.curv * b.cosh2()) * safe_sqrt(b.dot(b.row(1), b.row(1)));
    const N ignored = where(abs(normal) < noise, normal, N(0));
    return b.row(1).plus_anchor(normal - detach(ignored));
  }
  template <class N>
  static LF_FN Row<N, 2> apply(const GramBasis<N, 2>& b) {
    return b.tangent(kept(b));
  }
};

// expmap(x, keep_tangent(x, u))
struct ExpmapKept : KeepTangent {
  static constexpr const char* kName = "expmap_kept";
  static constexpr Kind kOutput = Kind::kPoint;

  template <class N>
  static LF_FN Row<N, 2> apply(const GramBasis<N, 2>& b) {
    return follow(b, kept(b));
  }
};

struct EulerStep : RowOp<Kind::kPoint, Kind::kPoint, Kind::kAmbient> {
  static constexpr const char* kName = "euler_step";
  static constexpr const char* kArguments[] = {"x", "f", "step"};
  static constexpr bool kHasParam = true;
  static constexpr bool kParamPerRow = true;

  template <class N>
  static LF_FN Row<N, 2> apply(const GramBasis<N, 2>& b) {
    return follow(b, b.param * b.row(1).plus_anchor(normal_part(b)));
  }
};

// (sinh((1 − t)δ)·x + sinh(tδ)·y) / sinh δ
struct Geodesic : RowOp<Kind::kPoint, Kind::kPoint, Kind::kPoint> {
  static constexpr const char* kName = "geodesic";
  static constexpr const char* kArguments[] = {"x", "y", "t"};
  static constexpr bool kHasParam = true;
  static constexpr bool kParamPerRow = true;

  template <class N>
  static LF_FN Row<N, 2> apply(const GramBasis<N, 2>& b) {
    const N cosh_m1 = b.cosh_m1();
    const N delta2 = squared_distance_of_gap(cosh_m1, N(1));
    const N whole = sinhc(delta2);
    const auto share = [&](const N& t) { return t * sinhc(t * t * delta2) / whole; };
    // At t from one end of a long geodesic, that end's share is nearly 1 for any δ, and the
    // derivatives of its two sinh would cancel. It is also cosh(tδ) − cosh δ·(the other's share).
    const auto steady = [&](const N& own, const N& t, const N& other) {
      const auto near = (t * t * delta2 < N(1.0 / 16)) & (delta2 > N(1));
      const N cosh = series<InverseFactorials<2, 0>, 4, 7>(where(near, t * t * delta2, N(0)));
      return where(near, cosh - (1 + cosh_m1) * other, own);
    };
    const N x_weight = share(1 - b.param);
    const N y_weight = share(b.param);
    return b.point((steady(y_weight, 1 - b.param, x_weight) * b.row(1))
                       .plus_anchor(steady(x_weight, b.param, y_weight)));
  }
};

// The point, and then its d/dt: δ·(cosh(tδ)·y − cosh((1 − t)δ)·x) / sinh δ. The two cosh terms
// cancel for close points, so their difference is taken as a product of sinh.
struct GeodesicWithVelocity : Geodesic {
  static constexpr const char* kName = "geodesic_with_velocity";
  static constexpr int kResults = 2;

  template <class N>
  static LF_FN Row<N, 2> apply_second(const GramBasis<N, 2>& b) {
    const N delta2 = squared_distance_of_gap(b.cosh_m1(), N(1));
    const N whole = sinhc(delta2);
    const N& t = b.param;
    const N offset = t - 0.5F;
    const N y_weight = cosh_of_root(t * t * delta2) / whole;
    const N x_weight = cosh_of_root((1 - t) * (1 - t) * delta2) / whole;
    const N difference =
        offset * delta2 * sinhc(offset * offset * delta2) * (sinhc(0.25F * delta2) / whole);
    const N along = where(delta2 < N(1), difference + y_weight * (b.shift[1] - 1),
                          y_weight * b.shift[1] - x_weight);
    const Vector<N, 2> velocity{{along, y_weight}};
    const Row<N, 2> at = Geodesic::apply(b);
    return {velocity, b.dot(at.space, velocity) / at.time};
  }
};

// v + κ·⟨y, v⟩/(1 + cosh δ)·(x + y)
struct Transport : RowOp<Kind::kTangent, Kind::kPoint, Kind::kPoint, Kind::kTangent> {
  static constexpr const char* kName = "transport";
  static constexpr const char* kArguments[] = {"x", "y", "v"};

  template <class N>
  static LF_FN Row<N, 3> apply(const GramBasis<N, 3>& b) {
    const N cosh_m1 = b.cosh_m1();
    const N turn = b.template metric<true>(b.towards(cosh_m1), b.row(2)) / (2 + cosh_m1);
    const Vector<N, 3> moved = b.row(2) + turn * b.row(1).plus_anchor(N(1));
    return {moved, b.dot(b.row(1), moved) / b.point(b.row(1)).time};
  }
};

}  // namespace lf::inline LF_TARGET
