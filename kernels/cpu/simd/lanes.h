// The accessor of kernels/drivers/accessor.h on the CPU.
#pragma once

#include "kernels/cpu/simd/halves.h"
#include "kernels/drivers/accessor.h"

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

// A 64-bit id for each lane, in two halves.
template <class P>
struct LaneIds {
  using Whole = typename Register<int64_t, Vec<P>::kLanes>::type;
  using Half = typename Mask<P>::Raw;
  Half low;
  Half high;

  static LaneIds all(int64_t id) {
    using Integer = typename Mask<P>::Integer;
    return {static_cast<Integer>(id) + Half{}, static_cast<Integer>(id >> 32) + Half{}};
  }
  static LaneIds load(const int64_t* from, int count) {
    Whole ids{};
    std::memcpy(&ids, from, count * sizeof(int64_t));
    return {__builtin_convertvector(ids, Half), __builtin_convertvector(ids >> 32, Half)};
  }
  friend Mask<P> operator==(const LaneIds& a, const LaneIds& b) {
    return {((a.low ^ b.low) | (a.high ^ b.high)) == 0};
  }
};

// An accessor on one element, which it has in every lane.
template <class P>
struct Broadcast {
  int64_t index;

  Vec<P> load(const P* row) const { return row[index]; }
  void store(Vec<P> value, P* row) const { row[index] = value[0]; }
  template <class F>
  Vec<P> map_index(const F& value) const {
    return value(index);
  }
  LaneIds<P> id(const int64_t* row) const { return LaneIds<P>::all(row ? row[index] : index); }
};

// An accessor on the `count` elements from `index` on; on a whole register's worth if Full.
template <class P, bool Full>
struct Lanes {
  using V = Vec<P>;
  static constexpr bool kHalves = kConvertsHalves;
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
  V map_index(const F& value) const {
    return V::from_lanes([&](int lane) { return has(lane) ? value(index + lane) : 0; });
  }

  template <class T>
  V load(const T* row, int64_t stride) const {
    return V::from_lanes([&](int lane) { return has(lane) ? row[(index + lane) * stride] : T(0); });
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
    const auto left = static_cast<int>(max(0, min(3 * count - k * V::kLanes, V::kLanes)));
    return {3 * index + min(k * V::kLanes, 3 * count), left};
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
  // `index` is a multiple of the lanes here, so the low half does not carry.
  LaneIds<P> id(const int64_t* row) const {
    if (row) return LaneIds<P>::load(row + index, Full ? V::kLanes : count);
    const LaneIds<P> first = LaneIds<P>::all(index);
    return {first.low + lane_indices<P>(), first.high};
  }
  V masked(V value, V filler) const {
    return Full ? value : where(V::iota() < count, value, filler);
  }
};

// Calls body(accessor) on `count` elements from `first` on.
template <class P, class F>
[[gnu::always_inline]] inline void for_each_lanes(int64_t count, const F& body, int64_t first = 0) {
  for_each_vector<Vec<P>>(
      count, [&](int64_t index, auto... lanes) __attribute__((always_inline)) {
        body(Lanes<P, sizeof...(lanes) == 0>{first + index, lanes...});
      });
}

}  // namespace lf::inline LF_TARGET
