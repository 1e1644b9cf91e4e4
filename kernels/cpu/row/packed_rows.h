// A vector's worth of rows so close together that they fill a few vectors. Picking from those beats
// a transpose.
#pragma once

#include "kernels/cpu/row/row_block.h"

namespace lf::inline LF_TARGET {

// The greatest distance between such rows.
template <class V>
inline constexpr int kMaxPacked = V::kLanes >= 8 ? 6 : 0;

// Calls body(value) with `value`, which is from 1 to Most, as a constant.
template <int Max, class F>
[[gnu::always_inline]] inline void with_constant(int value, const F& body) {
  if constexpr (Max > 0) {
    if (value == Max) return body(std::integral_constant<int, Max>{});
    with_constant<Max - 1>(value, body);
  }
}

// Calls put(index, column) for the first `dim` columns.
template <class V, class U, class Put>
[[gnu::always_inline]] inline void unpack_columns(const U* first, int stride, int dim,
                                                  const Put& put) {
  with_constant<kMaxPacked<V>>(stride, [&](auto constant) {
    constexpr int kStride = decltype(constant)::value;
    V packed[kStride];
    LF_UNROLL
    for (int k = 0; k < kStride; ++k) {
      const U* from = first + k * V::kLanes;
      prefetch_ahead(from);
      packed[k] =
          k + 1 < kStride ? load_stored<V>(from) : load_stored<V>(from, V::kLanes - kStride + dim);
    }
    LF_UNROLL
    for (int at = 0; at < kStride; ++at) {
      if (at < dim)
        put(at, pick<kStride>(packed, lane_indices<typename V::Precision>() * kStride + at));
    }
  });
}

// Writes the rows whose columns are given.
template <class T, class U>
[[gnu::always_inline]] inline void pack_columns(const Vec<T>* columns, int width, U* out) {
  constexpr int kLanes = Vec<T>::kLanes;
  with_constant<kMaxPacked<Vec<T>>>(width, [&](auto constant) {
    constexpr int kWidth = decltype(constant)::value;
    LF_UNROLL
    for (int at = 0; at < kWidth * kLanes; at += kLanes) {
      const auto cell = lane_indices<T>() + at;
      prefetch_ahead<1>(out + at);
      store_rounded(pick<kWidth>(columns, cell % kWidth * kLanes + cell / kWidth), out + at);
    }
  });
}

}  // namespace lf::inline LF_TARGET
