// The cursor of kernels/cursor.h on the CPU.
#pragma once

#include "kernels/cpu/halves.h"
#include "kernels/cursor.h"

namespace lf::inline LF_TARGET {

// 16-bit values reach double, and leave it, through the lower half of a register of floats.
#if defined(__AVX512F__)
inline Vec<double> widen_lower(Vec<float> value) {
  __m256 lower;
  std::memcpy(&lower, &value.raw, sizeof lower);
  return Vec<double>::Raw(_mm512_maskz_cvtps_pd(0xFF, lower));
}
inline Vec<float> narrow_to_lower(Vec<double> value) {
  return Vec<float>::Raw(
      _mm512_maskz_broadcast_f32x8(0xFF, _mm512_maskz_cvtpd_ps(0xFF, value.raw)));
}
#elif defined(__F16C__)
inline Vec<double> widen_lower(Vec<float> value) {
  return Vec<double>::Raw(_mm256_cvtps_pd(_mm256_castps256_ps128(value.raw)));
}
inline Vec<float> narrow_to_lower(Vec<double> value) {
  return Vec<float>::Raw(_mm256_zextps128_ps256(_mm256_cvtpd_ps(value.raw)));
}
#endif

// A cursor on the `count` elements from `index` on; on a whole register's worth if Full.
template <class P, bool Full>
struct Lanes {
  using V = Vec<P>;
  int64_t index;
  int count = V::kLanes;

  template <class T>
  V load(const T* row) const {
    if constexpr (Real<T> || kSingle<P>) {
      return Full ? load_stored<V>(row + index) : load_stored<V>(row + index, count);
    } else {
      return widen_lower(load_stored<Vec<float>>(row + index, Full ? V::kLanes : count));
    }
  }
  template <class T>
  void store(V value, T* row) const {
    if constexpr (Real<T> || kSingle<P>) {
      Full ? store_rounded(value, row + index) : store_rounded(value, row + index, count);
    } else {
      store_rounded(narrow_to_lower(value), row + index, Full ? V::kLanes : count);
    }
  }
  template <class F>
  V of_index(const F& value) const {
    return V::of_lanes([&](int lane) { return has(lane) ? value(index + lane) : 0; });
  }

  template <class T>
  V load(const T* row, int64_t stride) const {
    return V::of_lanes([&](int lane) { return has(lane) ? row[(index + lane) * stride] : T(0); });
  }
  template <class T>
  void store(V value, T* row, int64_t stride) const {
    LF_UNROLL
    for (int lane = 0; lane < V::kLanes; ++lane) {
      if (has(lane)) row[(index + lane) * stride] = static_cast<T>(value[lane]);
    }
  }

  // A loop with much arithmetic to each load gets too little from the hardware's prefetcher.
  template <class T>
  void prefetch(const T* row, int64_t ahead = 2048 / sizeof(T)) const {
    __builtin_prefetch(row + index + ahead);
  }

  // The points' components, in the order of memory.
  Lanes part(int k) const {
    const auto left = static_cast<int>(most(0, least(3 * count - k * V::kLanes, V::kLanes)));
    return {3 * index + least(k * V::kLanes, 3 * count), left};
  }
  static V join(const Terms<V, 3>& parts) {
    const auto first = 3 * lane_indices<P>();
    return pick<3>(parts.term, first) + pick<3>(parts.term, first + 1) +
           pick<3>(parts.term, first + 2);
  }
  static Terms<V, 3> spread(V value) {
    return {{shuffle<point_of<0>>(value, value), shuffle<point_of<1>>(value, value),
             shuffle<point_of<2>>(value, value)}};
  }
  template <int Part>
  static constexpr int point_of(int lane) {
    return (Part * V::kLanes + lane) / 3;
  }

  bool has(int lane) const { return Full || lane < count; }
  V zero_outside(V value) const { return Full ? value : choose(V::iota() < count, value, V(0)); }
};

}  // namespace lf::inline LF_TARGET
