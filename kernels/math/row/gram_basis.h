// What a row op sees of its inputs: their dot products, in a basis that does not cancel.
//
// The first row x is the anchor. Every other row is split as shift·x + p, with one FMA per element
// and a shift that leaves p almost orthogonal to x. The split is exact for any shift, so the shift
// is a constant under differentiation. Results and gradients are combinations of x and the p's.
#pragma once

#include "kernels/math/scalar/number.h"

namespace lf::inline LF_TARGET {

// How an op reads a row, or what it returns.
enum class Kind {
  kScalar,
  kSpace,    // no time column
  kPoint,    // the time column is recomputed on output and ignored on input
  kTangent,  // likewise
  kAmbient,  // the time column is read
};

enum class Split {
  kNone,
  // Orthogonal once points gain the coordinate 1/√κ and tangents 0. Bounded at the origin.
  kHyperbolic,
  // Orthogonal in space, for angles about the origin.
  kEuclidean,
};

// Below this squared norm a row has no direction to speak of.
inline constexpr double kTinySquare = 1e-30;

// The space components weight[0]·x + weight[1]·p₁ + ...
template <class N, int Rows>
struct Vector {
  N weight[Rows];

  friend LF_FN Vector operator+(Vector a, const Vector& b) {
    LF_UNROLL
    for (int k = 0; k < Rows; ++k) a.weight[k] = a.weight[k] + b.weight[k];
    return a;
  }
  friend LF_FN Vector operator*(const N& scale, Vector a) {
    LF_UNROLL
    for (int k = 0; k < Rows; ++k) a.weight[k] = scale * a.weight[k];
    return a;
  }
  // This plus scale·x.
  LF_FN Vector plus_anchor(const N& scale) const {
    Vector sum = *this;
    sum.weight[0] = weight[0] + scale;
    return sum;
  }
};

// A row-valued result.
template <class N, int Rows>
struct Row {
  Vector<N, Rows> space;
  N time;
};

// Where the dot product of basis vectors k <= l is kept.
LF_FN constexpr int gram_index(int k, int l) {
  return k <= l ? l * (l + 1) / 2 + k : k * (k + 1) / 2 + l;
}

template <class N, int Rows>
struct GramBasis {
  using Number = N;
  using Vec = Vector<N, Rows>;
  static constexpr int kGram = Rows * (Rows + 1) / 2;

  N gram[kGram];
  N shift[Rows];  // shift[0] is unused
  N time[Rows];   // of ambient rows
  N curv;
  N param;

  LF_FN Vec row(int index) const {
    Vec out;
    LF_UNROLL
    for (int k = 0; k < Rows; ++k) out.weight[k] = N(k == index ? 1 : 0);
    if (index > 0) out.weight[0] = shift[index];
    return out;
  }

  LF_FN const N& xx() const { return gram[0]; }
  // cosh² of the anchor's radius: κ·x₀².
  LF_FN N cosh2() const { return 1 + curv * xx(); }
  // x₀²
  LF_FN N time2() const { return N(1) / curv + xx(); }
  // x · (row `index`)
  LF_FN N anchor_dot(int index) const { return shift[index] * xx() + gram[gram_index(0, index)]; }

  // The Euclidean product of the space components.
  LF_FN N dot(const Vec& u, const Vec& v) const { return shared(u, v) + across(u, v); }

  // The metric at x, u·v − (x·u)(x·v)/x₀², with the terms that cancel removed.
  //
  // `Curved` gives κ times it, here and below. Along a ray far out that product hardly depends on
  // κ, and the derivatives of its two factors would cancel.
  template <bool Curved = false>
  LF_FN N metric(const Vec& u, const Vec& v) const {
    const N radial = shared(u, v) - curv * leak(u) * leak(v);
    return Curved ? curv * across(u, v) + radial / time2() : across(u, v) + radial / cosh2();
  }

  // Past radius 21 in float, rounding can swamp a radial vector: that gives NaN, not a guess.
  template <bool Curved = false>
  LF_FN N squared_norm(const Vec& u) const {
    constexpr double kLimit = 1500 / (kRoundoff<N> * kRoundoff<N>);
    const N value = metric<Curved>(u, u);
    const N noise = N(1e4 * kRoundoff<N>) * (Curved ? curv * across(u, u) : across(u, u));
    return where((cosh2() > N(kLimit)) & (value < noise), N(NAN), where(value < N(0), N(0), value));
  }

  // (cosh δ − 1)/κ between the anchor and the point in row 1.
  //
  // With X = (1/√κ, x) and Y likewise, it is ‖X‖‖Y‖ − X·Y. For Y = along·X + Y⊥, ‖Y⊥‖² is the
  // metric of y − x, and the difference has a form without cancellation on each side of along = 0.
  template <Split kSplit = Split::kHyperbolic, bool Curved = false>
  LF_FN N gap() const {
    const N normal = squared_norm<Curved>(row(1).plus_anchor(N(-1)));
    const N along = kSplit == Split::kHyperbolic
                        ? shift[1] + (1 - shift[1] + curv * gram[1]) / cosh2()
                        : (1 + curv * anchor_dot(1)) / cosh2();
    const N sum = sqrt(along * along + (Curved ? normal : curv * normal) / cosh2()) + abs(along);
    return where(along < N(0), (Curved ? cosh2() : time2()) * sum, normal / sum);
  }
  template <Split kSplit = Split::kHyperbolic>
  LF_FN N cosh_m1() const {
    return gap<kSplit, true>();
  }

  // y − cosh(δ)·x, the tangent at x towards row 1, of length sinh(δ)/√κ.
  LF_FN Vec towards(const N& cosh_m1) const {
    return row(1).plus_anchor(N(-1)).plus_anchor(-cosh_m1);
  }

  LF_FN Row<N, Rows> point(const Vec& space) const {
    return {space, sqrt(N(1) / curv + dot(space, space))};
  }
  LF_FN Row<N, Rows> tangent(const Vec& space) const {
    return {space, (space.weight[0] * xx() + leak(space)) / sqrt(time2())};
  }

 private:
  // x · (the part of u in the p's), which is small.
  LF_FN N leak(const Vec& u) const {
    if constexpr (Rows == 1) return N(0);
    N sum = u.weight[Rows - 1] * gram[gram_index(0, Rows - 1)];
    LF_UNROLL
    for (int k = 1; k < Rows - 1; ++k) sum = sum + u.weight[k] * gram[gram_index(0, k)];
    return sum;
  }
  // The terms of u·v that involve x.
  LF_FN N shared(const Vec& u, const Vec& v) const {
    return u.weight[0] * (v.weight[0] * xx() + leak(v)) + v.weight[0] * leak(u);
  }
  // The terms that do not.
  LF_FN N across(const Vec& u, const Vec& v) const {
    N sum(0);
    LF_UNROLL
    for (int k = 1; k < Rows; ++k) {
      LF_UNROLL
      for (int l = 1; l < Rows; ++l) sum = sum + u.weight[k] * gram[gram_index(k, l)] * v.weight[l];
    }
    return sum;
  }
};

// The base of every row op: its result, then its input rows. An op adds kName, kArguments (the
// rows' names, then the parameter's if it has one) and `apply`, from a GramBasis to a number or a
// Row.
template <Kind Output, Kind... Inputs>
struct RowOp {
  static constexpr int kRows = sizeof...(Inputs);
  static constexpr Kind kOutput = Output;
  static constexpr int kResults = 1;
  static constexpr Split kSplit = Split::kHyperbolic;
  static constexpr bool kIsLoss = false;  // its result is then at least float32
  static constexpr bool kHasParam = false;
  static constexpr bool kParamPerRow = false;  // or else one non-negative value

  static LF_FN constexpr Kind input(int index) {
    const Kind kinds[] = {Inputs...};
    return kinds[index];
  }
};

// Calls body(result, index). An op with two results also has `apply_second`.
template <class Op, class N, class F>
LF_FN void for_each_result(const GramBasis<N, Op::kRows>& basis, const F& body) {
  body(Op::apply(basis), 0);
  if constexpr (Op::kResults == 2) body(Op::apply_second(basis), 1);
}

}  // namespace lf::inline LF_TARGET
