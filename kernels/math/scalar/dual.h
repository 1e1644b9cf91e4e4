// Dual numbers: running a formula on them yields its derivatives, so none is written by hand.
#pragma once

#include "kernels/math/scalar/number.h"

namespace lf::inline LF_TARGET {

template <class N, int Partials>
struct Dual {
  using Precision = typename PrecisionOf<N>::type;

  N value;
  N partial[Partials];
  // The partials that may not be 0. Once a formula is inlined this is a constant, and the compiler
  // drops the others' arithmetic, which IEEE rules would not let it do for a mere 0.
  unsigned live;

  Dual() = default;
  LF_FN explicit Dual(double constant) : Dual(constant_of(N(constant))) {}

  template <class F>
  static LF_FN Dual make(const N& value, const F& partial_at, unsigned live = ~0U) {
    Dual out;
    out.value = value;
    out.live = live;
    LF_UNROLL
    for (int k = 0; k < Partials; ++k) out.partial[k] = out.has(k) ? partial_at(k) : N(0);
    return out;
  }
  static LF_FN Dual constant_of(const N& value) {
    return make(
        value, [](int) { return N(0); }, 0);
  }
  LF_FN bool has(int k) const { return (live >> k & 1U) != 0; }

  // The chain rule, for a function with this value and slope.
  LF_FN Dual through(const N& result, const N& slope) const {
    return make(
        result, [&](int k) { return slope * partial[k]; }, live);
  }
  // The same for a function of two.
  static LF_FN Dual through(const N& result, const Dual& a, const N& a_slope, const Dual& b,
                            const N& b_slope) {
    const auto partial_at = [&](int k) {
      if (!b.has(k)) return a_slope * a.partial[k];
      if (!a.has(k)) return b_slope * b.partial[k];
      return a_slope * a.partial[k] + b_slope * b.partial[k];
    };
    return make(result, partial_at, a.live | b.live);
  }

  friend LF_FN Dual operator+(const Dual& a, const Dual& b) {
    return through(a.value + b.value, a, N(1), b, N(1));
  }
  friend LF_FN Dual operator-(const Dual& a, const Dual& b) {
    return through(a.value - b.value, a, N(1), b, N(-1));
  }
  friend LF_FN Dual operator-(const Dual& a) { return a.through(-a.value, N(-1)); }
  friend LF_FN Dual operator*(const Dual& a, const Dual& b) {
    return through(a.value * b.value, a, b.value, b, a.value);
  }
  friend LF_FN Dual operator/(const Dual& a, const Dual& b) {
    const N inverse = N(1) / b.value;
    const N ratio = a.value * inverse;
    // In two steps, since ratio · inverse can leave the range of float.
    return through(ratio, a, N(1), b, -ratio).through(ratio, inverse);
  }

  friend LF_FN Dual operator+(const Dual& a, Precision b) { return a.through(a.value + b, N(1)); }
  friend LF_FN Dual operator+(Precision a, const Dual& b) { return b + a; }
  friend LF_FN Dual operator-(const Dual& a, Precision b) { return a + -b; }
  friend LF_FN Dual operator-(Precision a, const Dual& b) { return -b + a; }
  friend LF_FN Dual operator*(Precision a, const Dual& b) { return b.through(a * b.value, N(a)); }

  friend LF_FN auto operator<(const Dual& a, const Dual& b) { return a.value < b.value; }
  friend LF_FN auto operator<=(const Dual& a, const Dual& b) { return a.value <= b.value; }
  friend LF_FN auto operator>(const Dual& a, const Dual& b) { return a.value > b.value; }
};

template <class N>
LF_FN Dual<N, 1> with_tangent(const N& value, const N& tangent) {
  return Dual<N, 1>::make(value, [&](int) { return tangent; });
}

template <class Mask, class N, int P>
LF_FN Dual<N, P> where(const Mask& condition, const Dual<N, P>& yes, const Dual<N, P>& no) {
  return Dual<N, P>::make(
      where(condition, yes.value, no.value),
      [&](int k) { return where(condition, yes.partial[k], no.partial[k]); }, yes.live | no.live);
}

template <class N, int P>
LF_FN Dual<N, P> detach(const Dual<N, P>& x) {
  return Dual<N, P>::constant_of(x.value);
}

template <class N, int P>
LF_FN Dual<N, P> sqrt(const Dual<N, P>& x) {
  const N result = sqrt(x.value);
  return x.through(result, N(0.5) / result);
}

template <class N, int P>
LF_FN Dual<N, P> exp(const Dual<N, P>& x) {
  const N result = exp(x.value);
  return x.through(result, result);
}

template <class N, int P>
LF_FN Dual<N, P> log1p(const Dual<N, P>& x) {
  return x.through(log1p(x.value), N(1) / (1 + x.value));
}

template <class N, int P>
LF_FN Dual<N, P> atan2(const Dual<N, P>& y, const Dual<N, P>& x) {
  // Scaled, since x² + y² can leave the range of float.
  const N scale = N(1) / (abs(x.value) + abs(y.value));
  const N u = x.value * scale;
  const N v = y.value * scale;
  const N weight = scale / (u * u + v * v);
  const N angle = atan2(y.value, x.value);
  return Dual<N, P>::through(angle, y, u, x, -v).through(angle, weight);
}

// f(x). On a dual number, f carries one partial through its steps in place of all of them.
template <class N, class F>
LF_FN N apply_unary(const N& x, const F& f) {
  return f(x);
}
template <class N, int P, class F>
LF_FN Dual<N, P> apply_unary(const Dual<N, P>& x, const F& f) {
  const Dual<N, 1> result = f(with_tangent(x.value, N(1)));
  return x.through(result.value, result.partial[0]);
}

}  // namespace lf::inline LF_TARGET
