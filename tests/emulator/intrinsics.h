// CUDA's device-side names, over the scheduler.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "tests/emulator/scheduler.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): these are CUDA's names.
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

inline void __syncthreads(int line = __builtin_LINE()) { emulator::barrier(line); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = emulator::kWarpSize,
              int line = __builtin_LINE()) {
  static_assert(sizeof(T) <= sizeof(std::uint64_t));
  if (width < 1 || width > emulator::kWarpSize || (width & (width - 1)) != 0) {
    emulator::fail("a shuffle's width must be a power of two up to 32");
  }
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const std::uint64_t* lanes = emulator::exchange(mask, bits, line);
  const int group = static_cast<int>(threadIdx.x) % emulator::kWarpSize & -width;
  std::memcpy(&value, lanes + group + (source & (width - 1)), sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x) ^ flip, emulator::kWarpSize, line);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  const std::uint64_t* lanes = emulator::exchange(mask, vote, line);
  unsigned bits = 0;
  for (int lane = 0; lane < emulator::kWarpSize; ++lane) bits |= lanes[lane] << lane;
  return bits;
}

inline void __syncwarp(unsigned mask = 0xFFFFFFFFU, int line = __builtin_LINE()) {
  emulator::exchange(mask, 0, line);
}

namespace emulator {

// A float rounded to `Digits` significant bits, with the exponent range of the given format.
template <int Digits, int MinExponent, int MaxExponent>
struct Narrow {
  float value;

  static Narrow nearest(float x) {
    if (!std::isfinite(x) || x == 0) return {x};
    const int last_place = std::max(std::ilogb(x), MinExponent) - (Digits - 1);
    const float rounded = std::ldexp(std::nearbyint(std::ldexp(x, -last_place)), last_place);
    return {rounded != 0 && std::ilogb(rounded) > MaxExponent ? x * INFINITY : rounded};
  }
};

}  // namespace emulator

using __half = emulator::Narrow<11, -14, 15>;
using __nv_bfloat16 = emulator::Narrow<8, -126, 127>;

inline __half __float2half_rn(float x) { return __half::nearest(x); }
inline float __half2float(__half x) { return x.value; }
inline __nv_bfloat16 __float2bfloat16_rn(float x) { return __nv_bfloat16::nearest(x); }
inline float __bfloat162float(__nv_bfloat16 x) { return x.value; }
inline unsigned short __bfloat16_as_ushort(__nv_bfloat16 x) {
  return std::isnan(x.value) ? 0x7FFF : std::bit_cast<std::uint32_t>(x.value) >> 16;
}
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }

inline __half __ushort_as_half(unsigned short bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction == 0 ? INFINITY : NAN)
                                    : std::ldexp(float(fraction + (exponent > 0 ? 1024 : 0)),
                                                 std::max(exponent, 1) - 25);
  return {bits >> 15 != 0 ? -size : size};
}
inline unsigned short __half_as_ushort(__half x) {
  if (std::isnan(x.value)) return 0x7FFF;
  const float size = std::abs(x.value);
  const int sign = std::signbit(x.value) ? 0x8000 : 0;
  if (std::isinf(size)) return sign | 0x7C00;
  const int exponent = std::max(std::ilogb(size), -14);
  return sign | (((exponent + 14) << 10) + static_cast<int>(std::ldexp(size, 10 - exponent)));
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
