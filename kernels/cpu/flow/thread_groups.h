// The thread groups of drivers/flow/thread_group.h on the CPU: the lanes of a register.
#pragma once

#include "kernels/cpu/simd/lanes.h"
#include "kernels/cpu/simd/vec_math.h"
#include "kernels/drivers/flow/clip_sums.h"

namespace lf::inline LF_TARGET {

// The sum of body(index) over `count` indices, `step` apart. A lone sum would wait for each add.
template <int Count, class F>
Terms<Vec<double>, Count> add_up(int64_t index, int64_t count, int64_t step, const F& body) {
  auto sums = Terms<Vec<double>, Count>::zeros();
  for (; Count == 1 && count >= 2; count -= 2, index += 2 * step) {
    sums = sums + (body(index) + body(index + step));
  }
  for (; count > 0; --count, index += step) sums = sums + body(index);
  return sums;
}

// The lanes hold whole triples. What a spare lane stores is replaced by the next accessor.
template <class P, bool Full>
struct TripleLanes : Lanes<P, Full> {
  using V = Vec<P>;
  static constexpr int kUsed = V::kLanes / 3 * 3;

  static V by_axis(P x, P y, P z) {
    const V axis = V::from_lanes([](int lane) { return lane < kUsed ? lane % 3 : 3; });
    return where(axis == 0, V(x), where(axis == 2, V(z), where(axis == 1, V(y), V(0))));
  }
  static constexpr int partner_lane(int lane) {
    return lane < kUsed ? lane + 2 - 2 * (lane % 3) : lane;
  }
  template <class F>
  V partner(const F& read) const {
    const V value = read(*this);
    return shuffle<partner_lane>(value, value);
  }
};

struct LaneGroup {
  template <class P>
  using Number = Vec<P>;
  using F64 = Vec<double>;

  static bool leads() { return true; }

  template <class P, class F>
  static void each(int64_t count, const F& body) {
    for_each_lanes<P>(count, body);
  }

  template <class T>
  static double first(const T* row) {
    return Lanes<double, false>{0, 1}.load(row)[0];
  }

  template <int Count, class F>
  static Terms<F64, Count> sum_by_lane(ClipRange span, const F& body) {
    const auto rest = static_cast<int>(span.count % F64::kLanes);
    Terms<F64, Count> sums =
        add_up<Count>(span.first, span.count / F64::kLanes, F64::kLanes,
                      [&](int64_t index) { return body(Lanes<double, true>{index}); });
    if (rest == 0) return sums;
    const Lanes<double, false> at{span.first + span.count - rest, rest};
    const Terms<F64, Count> terms = body(at);
    LF_UNROLL
    for (int k = 0; k < Count; ++k) sums.term[k] = sums[k] + at.masked(terms[k], 0);
    return sums;
  }

  template <int Count, class F>
  static Terms<double, Count> sum(int64_t count, const F& body) {
    const Terms<F64, Count> sums = sum_by_lane<Count>({0, count}, body);
    Terms<double, Count> totals{};
    LF_UNROLL
    for (int k = 0; k < Count; ++k) totals.term[k] = sum_lanes(sums[k]);
    return totals;
  }

  template <class F>
  static void in_order(int64_t count, const F& body) {
    each<double>(count, body);
  }

  template <int Shift = 1>
  static F64 scan(F64 value, F64& carry) {
    if constexpr (Shift < F64::kLanes) {
      const F64 earlier = shuffle<[](int i) { return F64::kLanes + i - Shift; }>(F64(0), value);
      return scan<2 * Shift>(value + earlier, carry);
    } else {
      value = value + carry;
      carry = value[F64::kLanes - 1];
      return value;
    }
  }
};

struct FrameGroup : LaneGroup {
  // Two lanes of double cannot hold a triple.
  template <class P>
  using Number = std::conditional_t<(Vec<P>::kLanes < 3), P, Vec<P>>;

  template <class P, class F>
  static void each(int64_t count, const F& body) {
    if constexpr (Real<Number<P>>) {
      for (int index = 0; index < count; ++index) body(Component<P>(index));
    } else {
      LaneGroup::each<P>(count, body);
    }
  }

  template <class P, class F>
  static void triples(int64_t count, const F& body) {
    if constexpr (Real<Number<P>>) {
      each<P>(count, body);
    } else {
      int64_t index = 0;
      for (; index + Vec<P>::kLanes <= count; index += TripleLanes<P, true>::kUsed) {
        body(TripleLanes<P, true>{{index}});
      }
      if (index < count) body(TripleLanes<P, false>{{index, static_cast<int>(count - index)}});
    }
  }

  static double total(double value) { return value; }
  template <class P>
  static P total(Vec<P> value) {
    return sum_lanes(value);
  }
};

}  // namespace lf::inline LF_TARGET
