// Floating-point arithmetic: exact, contracted and approximate.
#include <cmath>

#include "tests/simulator/decoder.h"

namespace simulator {
namespace {

// .ftz
template <class T>
T flushed(T value, bool flushes) {
  return flushes && std::abs(value) < std::numeric_limits<T>::min() ? std::copysign(T(0), value)
                                                                    : value;
}

template <class T, class... Same, class F>
Action map_flushed(Decoder& d, F f) {
  if (!d.take("ftz")) return d.map<T, Same...>(f);
  return d.map<T, Same...>([f](auto... a) { return flushed(f(flushed(a, true)...), true); });
}

// The float furthest from `exact` within `error`, on a side that depends only on the argument.
float erring(double exact, double error, float argument) {
  if (!std::isnormal(float(exact)) || !std::isfinite(argument) || argument == 0) return exact;
  const bool above = (std::bit_cast<uint32_t>(argument) * 0x9E3779B1U >> 31) != 0;
  const float furthest = above ? exact + error : exact - error;
  return std::abs(furthest - exact) <= error
             ? furthest
             : std::nextafter(furthest, above ? -INFINITY : INFINITY);
}

double ulp_of(double value) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(value) & 0x7FF0'0000'0000'0000) * 0x1p-23;
}

// The errors are the largest that the PTX manual allows.
Action approximate_single(Decoder& d) {
  const auto within = [&](auto function, auto error) {
    return map_flushed<float>(d, [=](float a) {
      const double exact = function(double{a});
      return erring(exact, error(exact), a);
    });
  };
  const auto ulps = [](int count) { return [=](double exact) { return count * ulp_of(exact); }; };
  const auto share = [](double part) { return [=](double exact) { return part * exact; }; };
  if (d.is("rcp")) return within([](double a) { return 1 / a; }, ulps(1));
  if (d.is("ex2")) return within([](double a) { return std::exp2(a); }, ulps(2));
  if (d.is("sqrt")) return within([](double a) { return std::sqrt(a); }, share(0x1p-23));
  if (d.is("rsqrt")) {
    return within([](double a) { return 1 / std::sqrt(a); }, share(std::exp2(-22.9)));
  }
  if (d.is("lg2")) {
    return within([](double a) { return std::log2(a); },
                  [](double exact) { return 0x1p-22 * std::max(1.0, std::abs(exact)); });
  }
  if (!d.is("div")) return {};
  return map_flushed<float, float>(d, [](float a, float b) {
    const double exact = std::abs(b) > 0x1p126F ? a * 0.0 : double{a} / b;
    return erring(exact, 2 * ulp_of(exact), b);
  });
}

// These read and write only the high word, as a seed for Newton's method.
Action approximate_double(Decoder& d) {
  const auto high_word = [](double a) {
    return std::bit_cast<double>(std::bit_cast<uint64_t>(flushed(a, true)) >> 32 << 32);
  };
  if (!d.take("ftz") || !(d.is("rcp") || d.is("rsqrt"))) return {};
  return d.map<double>([=, root = d.is("rsqrt")](double a) {
    return std::isnan(a) ? a : high_word(1 / (root ? std::sqrt(high_word(a)) : high_word(a)));
  });
}

// ptxas may fuse a mul with an add or a sub when neither names its rounding. The mul then keeps its
// factors, since their registers may change before the sum is taken.
template <class T>
Action contracted(Decoder& d) {
  const auto name = [&](int operand) { return d.operands().at(operand)[0].name; };
  if (d.is("mul") && d.may_contract(name(0))) {
    const Decoder::Product product = d.products[name(0)] = {d.temporary(), d.temporary()};
    return [product, to = d.slot(0), a = d.slot(1), b = d.slot(2)](Warp& warp, Mask mask) {
      Lanes<T> left = warp.read<T>(a);
      const Lanes<T> right = warp.read<T>(b);
      warp.write(product.left, mask, left);
      warp.write(product.right, mask, right);
      for (int lane = 0; lane < kLanes; ++lane) left[lane] *= right[lane];
      warp.write(to, mask, left);
    };
  }
  if (d.is("neg") && d.products.contains(name(1)) && d.may_contract(name(0))) {
    Decoder::Product& product = d.products[name(0)] = d.products[name(1)];
    product.negated = !product.negated;
  }
  for (int k = 1; k <= 2 && (d.is("add") || d.is("sub")) && name(1) != name(2); ++k) {
    if (!d.products.contains(name(k))) continue;
    const Decoder::Product product = d.products[name(k)];
    const T sign = product.negated != (d.is("sub") && k == 2) ? -1 : 1;
    const T other_sign = d.is("sub") && k == 1 ? -1 : 1;
    return Decoder::map_slots<T, T, T>(
        [=](T a, T b, T c) { return std::fma(sign * a, b, other_sign * c); }, d.slot(0),
        product.left, product.right, d.slot(3 - k));
  }
  return {};
}

template <class T>
Action exact(Decoder& d) {
  if (d.is("add")) return map_flushed<T, T>(d, std::plus());
  if (d.is("sub")) return map_flushed<T, T>(d, std::minus());
  if (d.is("mul")) return map_flushed<T, T>(d, std::multiplies());
  if (d.is("div")) return map_flushed<T, T>(d, std::divides());
  if (d.is("neg")) return map_flushed<T>(d, std::negate());
  if (d.is("fma")) return map_flushed<T, T, T>(d, [](T a, T b, T c) { return std::fma(a, b, c); });
  if (d.is("rcp")) return map_flushed<T>(d, [](T a) { return 1 / a; });
  if (d.is("sqrt")) return map_flushed<T>(d, [](T a) { return std::sqrt(a); });
  if (d.is("abs")) return map_flushed<T>(d, [](T a) { return std::abs(a); });
  if (d.is("copysign")) return d.map<T, T>([](T sign, T a) { return std::copysign(a, sign); });
  if (d.is("min"))
    return map_flushed<T, T>(d, [](T a, T b) { return b < a || std::isnan(a) ? b : a; });
  if (d.is("max"))
    return map_flushed<T, T>(d, [](T a, T b) { return b > a || std::isnan(a) ? b : a; });
  return {};
}

}  // namespace

Action decode_float(Decoder& d) {
  return with_float(d.take_type(), [&]<class T>(T) {
    if (d.take("approx")) return sizeof(T) == 4 ? approximate_single(d) : approximate_double(d);
    const std::string_view rounding = d.take_any({"rn", "rz", "rm", "rp"});
    Action fused = rounding.empty() ? contracted<T>(d) : Action();
    return fused ? fused : with_rounding(rounding, exact<T>(d));
  });
}

}  // namespace simulator
