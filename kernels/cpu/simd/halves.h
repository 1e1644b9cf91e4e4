// Conversions between float and the 16-bit formats.
#pragma once

#include "kernels/cpu/simd/vec.h"

namespace lf::inline LF_TARGET {

#if defined(__F16C__)
inline constexpr bool kConvertsHalves = true;
#else
inline constexpr bool kConvertsHalves = false;
#endif

template <class V, Real U>
[[gnu::always_inline]] inline V load_stored(const U* from, auto... lanes) {
  return V::load(from, lanes...);
}
template <class V, Real U>
[[gnu::always_inline]] inline void store_rounded(V value, U* to, auto... lanes) {
  value.store(to, lanes...);
}

#if defined(__F16C__)
using HalfBits = Register<std::uint16_t, Vec<float>::kLanes>::type;
using SingleBits = Register<std::uint32_t, Vec<float>::kLanes>::type;

inline HalfBits load_bits(const void* from, int count = Vec<float>::kLanes) {
#if defined(__AVX512F__)
  return HalfBits(_mm256_maskz_loadu_epi16((1U << count) - 1, from));
#else
  HalfBits bits{};
  std::memcpy(&bits, from, count * sizeof(std::uint16_t));
  return bits;
#endif
}

inline void store_bits(HalfBits bits, void* to, int count = Vec<float>::kLanes) {
#if defined(__AVX512F__)
  _mm256_mask_storeu_epi16(to, (1U << count) - 1, __m256i(bits));
#else
  std::memcpy(to, &bits, count * sizeof(std::uint16_t));
#endif
}

template <class V>
[[gnu::always_inline]] inline V load_stored(const Float16* from, auto... lanes) {
#if defined(__AVX512F__)
  return typename V::Raw(_mm512_maskz_cvtph_ps(0xFFFF, __m256i(load_bits(from, lanes...))));
#else
  return typename V::Raw(_mm256_cvtph_ps(__m128i(load_bits(from, lanes...))));
#endif
}

template <class V>
[[gnu::always_inline]] inline V load_stored(const Bfloat16* from, auto... lanes) {
#if defined(__AVX512F__)
  const __m512i widened = _mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(load_bits(from, lanes...)));
#else
  const __m256i widened = _mm256_cvtepu16_epi32(__m128i(load_bits(from, lanes...)));
#endif
  return typename V::Raw(SingleBits(widened) << 16);
}

[[gnu::always_inline]] inline void store_rounded(Vec<float> value, Float16* to, auto... lanes) {
#if defined(__AVX512F__)
  const auto bits = _mm512_maskz_cvtps_ph(0xFFFF, value.raw, _MM_FROUND_TO_NEAREST_INT);
#else
  const auto bits = _mm256_cvtps_ph(value.raw, _MM_FROUND_TO_NEAREST_INT);
#endif
  store_bits(HalfBits(bits), to, lanes...);
}

// To nearest, ties to even.
[[gnu::always_inline]] inline void store_rounded(Vec<float> value, Bfloat16* to, auto... lanes) {
  // The carry would turn some NaNs into numbers.
  const auto bits =
      SingleBits(where(value == value, value, NAN).raw);  // NOLINT(misc-redundant-expression)
  const SingleBits rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  store_bits(__builtin_convertvector(rounded, HalfBits), to, lanes...);
}
#endif

template <Real P, class U>
[[gnu::always_inline]] inline void store_one(P value, U* to) {
  if constexpr (Real<U>) {
    *to = static_cast<U>(value);
  } else {
    store_rounded(Vec<P>(value), to, 1);
  }
}

}  // namespace lf::inline LF_TARGET
