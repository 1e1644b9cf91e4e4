// Tangent vectors and motion along geodesics.
#pragma once

#include "kernels/math/frame.h"
#include "kernels/math/special.h"

namespace lf::inline LF_TARGET {

// exp_x(v) = cosh(n)·x + sinh(n)/n·v, with n = √κ·‖v‖.
template <class N>
LF_FN Row<N, 2> follow(const Frame<N, 2>& f, const Vector<N, 2>& v) {
  const N n2 = f.template squared_norm<true>(v);
  return f.point((sinhc(n2) * v).plus_anchor(cosh_of_root(n2)));
}

// κ·⟨x, f⟩ for the ambient vector in row 1: adding this multiple of x makes it tangent.
template <class N>
LF_FN N normal_part(const Frame<N, 2>& f) {
  return f.curv * f.anchor_dot(1) - sqrt(f.curv * f.cosh2()) * f.time[1];
}

struct Expmap : RowOp<Kind::kPoint, Kind::kPoint, Kind::kTangent> {
  static constexpr const char* kName = "expmap";
  static constexpr const char* kArguments[] = {"x", "v"};

  template <class N>
  static LF_FN Row<N, 2> apply(const Frame<N, 2>& f) {
    return follow(f, f.row(1));
  }
};

struct Logmap : RowOp<Kind::kTangent, Kind::kPoint, Kind::kPoint> {
  static constexpr const char* kName = "logmap";
  static constexpr const char* kArguments[] = {"x", "y"};

  template <class N>
  static LF_FN Row<N, 2> apply(const Frame<N, 2>& f) {
    const N cosh_m1 = f.cosh_m1();
    return f.tangent(log_factor(cosh_m1) * f.towards(cosh_m1));
  }
};

struct ProjectTangent : RowOp<Kind::kTangent, Kind::kPoint, Kind::kAmbient> {
  static constexpr const char* kName = "project_tangent";
  static constexpr const char* kArguments[] = {"x", "f"};

  template <class N>
  static LF_FN Row<N, 2> apply(const Frame<N, 2>& f) {
    return f.tangent(f.row(1).plus_anchor(normal_part(f)));
  }
};

// project_tangent that leaves a vector alone when it is tangent to within its own rounding. Far
// out, that rounding reads as a large normal part, and removing it would wreck the vector.
struct KeepTangent : ProjectTangent {
  static constexpr const char* kName = "keep_tangent";
  static constexpr const char* kArguments[] = {"x", "u", "tolerance"};
  static constexpr bool kHasParam = true;

  template <class N>
  static LF_FN Vector<N, 2> kept(const Frame<N, 2>& f) {
    const N normal = normal_part(f);
    const N noise = f.param * sqrt(f.curv * f.cosh2()) * root(f.dot(f.row(1), f.row(1)));
    const N ignored = choose(magnitude(normal) < noise, normal, N(0));
    return f.row(1).plus_anchor(normal - detach(ignored));
  }
  template <class N>
  static LF_FN Row<N, 2> apply(const Frame<N, 2>& f) {
    return f.tangent(kept(f));
  }
};

// expmap(x, keep_tangent(x, u))
struct ExpmapKept : KeepTangent {
  static constexpr const char* kName = "expmap_kept";
  static constexpr Kind kOutput = Kind::kPoint;

  template <class N>
  static LF_FN Row<N, 2> apply(const Frame<N, 2>& f) {
    return follow(f, kept(f));
  }
};

struct EulerStep : RowOp<Kind::kPoint, Kind::kPoint, Kind::kAmbient> {
  static constexpr const char* kName = "euler_step";
  static constexpr const char* kArguments[] = {"x", "f", "step"};
  static constexpr bool kHasParam = true;
  static constexpr bool kParamPerRow = true;

  template <class N>
  static LF_FN Row<N, 2> apply(const Frame<N, 2>& f) {
    return follow(f, f.param * f.row(1).plus_anchor(normal_part(f)));
  }
};

// (sinh((1 − t)δ)·x + sinh(tδ)·y) / sinh δ
struct Geodesic : RowOp<Kind::kPoint, Kind::kPoint, Kind::kPoint> {
  static constexpr const char* kName = "geodesic";
  static constexpr const char* kArguments[] = {"x", "y", "t"};
  static constexpr bool kHasParam = true;
  static constexpr bool kParamPerRow = true;

  template <class N>
  static LF_FN Row<N, 2> apply(const Frame<N, 2>& f) {
    const N cosh_m1 = f.cosh_m1();
    const N delta2 = squared_distance_of_gap(cosh_m1, N(1));
    const N whole = sinhc(delta2);
    const auto share = [&](const N& t) { return t * sinhc(t * t * delta2) / whole; };
    // At t from one end of a long geodesic, that end's share is nearly 1 for any δ, and the
    // derivatives of its two sinh would cancel. It is also cosh(tδ) − cosh δ·(the other's share).
    const auto steady = [&](const N& own, const N& t, const N& other) {
      const auto near = (t * t * delta2 < N(1.0 / 16)) & (delta2 > N(1));
      const N cosh = series<InverseFactorials<2, 0>, 4, 7>(choose(near, t * t * delta2, N(0)));
      return choose(near, cosh - (1 + cosh_m1) * other, own);
    };
    const N of_x = share(1 - f.param);
    const N of_y = share(f.param);
    return f.point(
        (steady(of_y, 1 - f.param, of_x) * f.row(1)).plus_anchor(steady(of_x, f.param, of_y)));
  }
};

// d/dt of the geodesic: δ·(cosh(tδ)·y − cosh((1 − t)δ)·x) / sinh δ. The two cosh terms cancel for
// close points, so their difference is taken as a product of sinh.
struct GeodesicVelocity : RowOp<Kind::kTangent, Kind::kPoint, Kind::kPoint> {
  static constexpr const char* kName = "geodesic_velocity";
  static constexpr const char* kArguments[] = {"x", "y", "t"};
  static constexpr bool kHasParam = true;
  static constexpr bool kParamPerRow = true;

  template <class N>
  static LF_FN Row<N, 2> apply(const Frame<N, 2>& f) {
    const N delta2 = squared_distance_of_gap(f.cosh_m1(), N(1));
    const N whole = sinhc(delta2);
    const N& t = f.param;
    const N offset = t - 0.5F;
    const N of_y = cosh_of_root(t * t * delta2) / whole;
    const N of_x = cosh_of_root((1 - t) * (1 - t) * delta2) / whole;
    const N difference =
        offset * delta2 * sinhc(offset * offset * delta2) * (sinhc(0.25F * delta2) / whole);
    const N along =
        choose(delta2 < N(1), difference + of_y * (f.shift[1] - 1), of_y * f.shift[1] - of_x);
    const Vector<N, 2> velocity{{along, of_y}};
    const Row<N, 2> at = Geodesic::apply(f);
    return {velocity, f.dot(at.space, velocity) / at.time};
  }
};

struct GeodesicWithVelocity : Stacked<Geodesic, GeodesicVelocity> {
  static constexpr const char* kName = "geodesic_with_velocity";
};

// v + κ·⟨y, v⟩/(1 + cosh δ)·(x + y)
struct Transport : RowOp<Kind::kTangent, Kind::kPoint, Kind::kPoint, Kind::kTangent> {
  static constexpr const char* kName = "transport";
  static constexpr const char* kArguments[] = {"x", "y", "v"};

  template <class N>
  static LF_FN Row<N, 3> apply(const Frame<N, 3>& f) {
    const N cosh_m1 = f.cosh_m1();
    const N turn = f.template metric<true>(f.towards(cosh_m1), f.row(2)) / (2 + cosh_m1);
    const Vector<N, 3> moved = f.row(2) + turn * f.row(1).plus_anchor(N(1));
    return {moved, f.dot(f.row(1), moved) / f.point(f.row(1)).time};
  }
};

}  // namespace lf::inline LF_TARGET
