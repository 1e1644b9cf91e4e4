// exp, log1p and atan2 on SIMD vectors, to a few units in the last place.
#pragma once

#include <numbers>

#include "kernels/cpu/simd/vec.h"

namespace lf::inline LF_TARGET {

template <class T>
struct FloatBits {
  using Bits = typename Mask<T>::Raw;
  static constexpr int kFraction = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  // Adding this leaves a small number's nearest integer in the low bits.
  static constexpr T kRounder = T(1.5) * T(int64_t{1} << kFraction);

  static Bits of(Vec<T> x) { return Bits(x.raw); }
  static Vec<T> from(Bits bits) { return typename Vec<T>::Raw(bits); }
};

// 1/(2k + 1)
struct InverseOdds {
  static constexpr double at(int k) { return 1.0 / (2 * k + 1); }
};

// Results below the normal range are 0.
template <class T>
[[gnu::always_inline]] inline Vec<T> exp(Vec<T> x) {
  using B = FloatBits<T>;
  constexpr T kLimit = T(B::kBias) * std::numbers::ln2_v<T>;
  constexpr double kLn2High = 0.693359375;  // so short that n times it is exact
  constexpr double kLn2Low = -2.1219444005469058277e-4;

  const Vec<T> rounded = x * std::numbers::log2e + B::kRounder;
  const Vec<T> n = rounded - B::kRounder;
  const Vec<T> rest = x - n * kLn2High - n * kLn2Low;
  const Vec<T> fraction = series<InverseFactorials<1, 0>, 8, 14>(rest);
  const Vec<T> power = B::from((B::of(rounded) + B::kBias) << B::kFraction);
  return where(x < 1 - kLimit, Vec<T>(0), where(x > kLimit, Vec<T>(INFINITY), fraction * power));
}

// For x >= 0. Infinity gives NaN.
template <class T>
[[gnu::always_inline]] inline Vec<T> log1p(Vec<T> x) {
  using B = FloatBits<T>;
  const Vec<T> whole = x + 1;
  // whole = 2^exponent · m, with m between √½ and √2.
  const auto exponent = (B::of(whole) - B::of(std::numbers::sqrt2 / 2)) >> B::kFraction;
  const Vec<T> scale = B::from((B::kBias - exponent) << B::kFraction);
  const Vec<T> excess = x * scale + (scale - 1);  // m − 1, without rounding 1 + x
  const Vec<T> z = excess / (excess + 2);
  const Vec<T> n = B::from(B::of(B::kRounder) + exponent) - B::kRounder;
  return fma(n, std::numbers::ln2, (z + z) * series<InverseOdds, 5, 11>(z * z));
}

// For y >= 0.
template <class T>
Vec<T> atan2(Vec<T> y, Vec<T> x) {
  const Vec<T> across = abs(x);
  const auto steep = y > across;
  const Vec<T> low = where(steep, across, y);
  const Vec<T> high = where(steep, y, across);
  // Past π/8 the angle is taken from π/4, which leaves |t| < 0.42.
  const auto past = low > (std::numbers::sqrt2 - 1) * high;
  const Vec<T> t = where(past, low - high, low) / where(past, low + high, high);
  Vec<T> angle =
      where(past, Vec<T>(std::numbers::pi / 4), Vec<T>(0)) + t * series<InverseOdds, 9, 20>(-t * t);
  angle = where(steep, std::numbers::pi / 2 - angle, angle);
  return where(x < 0, std::numbers::pi - angle, angle);
}

}  // namespace lf::inline LF_TARGET
