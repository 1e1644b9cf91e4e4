// The primitives that every formula is written in, for float and double.
//
// SIMD vectors, dual numbers and tensors supply the same set, found by argument-dependent lookup:
// + - * /, < <= > ==, where, sqrt, exp, log1p, atan2 and detach. Formulas never branch.
#pragma once

#include <cmath>
#include <type_traits>

#include "kernels/target.h"

namespace lf::inline LF_TARGET {

using std::atan2;
using std::exp;
using std::fma;
using std::log1p;
using std::sqrt;

template <class T>
concept Real = std::is_floating_point_v<T>;

template <Real T>
LF_FN T where(bool condition, T yes, T no) {
  return condition ? yes : no;
}

// The same value, with no derivative.
template <Real T>
LF_FN T detach(T x) {
  return x;
}

// The nearest T, still as a double.
template <Real T>
LF_FN double rounded_to(double x) {
  return T(x);
}

// The floating-point type that N computes in.
template <class N>
struct PrecisionOf {
  using type = typename N::Precision;
};
template <Real T>
struct PrecisionOf<T> {
  using type = T;
};

template <class N>
inline constexpr bool kSingle = std::is_same_v<typename PrecisionOf<N>::type, float>;

// The unit roundoff.
template <class N>
inline constexpr double kRoundoff = kSingle<N> ? 0x1p-24 : 0x1p-53;

template <class N>
LF_FN N abs(const N& x) {
  return where(x < N(0), -x, x);
}

// Keeps `a` when either is NaN.
template <class N>
LF_FN N minimum(const N& a, const N& b) {
  return where(b < a, b, a);
}

// A square root whose value and derivative are 0 at and below 0. NaN passes through.
template <class N>
LF_FN N safe_sqrt(const N& x) {
  const auto flat = x <= N(0);
  return where(flat, N(0), sqrt(where(flat, N(1), x)));
}

// Sum of Coefficients::at(k)·x^(k − First), over as many terms as N's precision needs.
template <class Coefficients, int SingleTerms, int DoubleTerms, int First = 0, class N>
LF_FN N series(const N& x) {
  constexpr auto kCoefficient = static_cast<typename PrecisionOf<N>::type>(Coefficients::at(First));
  // NOLINTNEXTLINE(bugprone-branch-clone): the two counts may be equal.
  if constexpr (First + 1 == (kSingle<N> ? SingleTerms : DoubleTerms)) {
    return N(kCoefficient);
  } else {
    return series<Coefficients, SingleTerms, DoubleTerms, First + 1>(x) * x + kCoefficient;
  }
}

// 1 / (Step·k + Offset)!
template <int Step, int Offset>
struct InverseFactorials {
  static LF_FN constexpr double at(int k) {
    double value = 1;
    for (int i = 2; i <= Step * k + Offset; ++i) value /= i;
    return value;
  }
};

}  // namespace lf::inline LF_TARGET
