// An accessor loads and stores the elements that one thread has in hand: an Element on the GPU, and
// on the CPU the Lanes of a register (cpu/simd/lanes.h). Code written over one serves both.
#pragma once

#include "kernels/api/indexing.h"
#include "kernels/math/scalar/number.h"

#ifdef __CUDACC__
#define LF_DEVICE_FN __device__ __forceinline__
#else
#define LF_DEVICE_FN inline
#endif

namespace lf::inline LF_TARGET {

template <class N, int Count>
struct Terms {
  N term[Count];

  // The compiler would clear a large `{}` in memory, and not in registers.
  static LF_FN Terms zeros() {
    Terms out;
    LF_UNROLL
    for (int k = 0; k < Count; ++k) out.term[k] = N(0);
    return out;
  }
  LF_FN const N& operator[](int k) const { return term[k]; }
  friend LF_FN Terms operator+(Terms a, const Terms& b) {
    LF_UNROLL
    for (int k = 0; k < Count; ++k) a.term[k] = a.term[k] + b.term[k];
    return a;
  }
};

// An accessor on one element. Outside the row it loads 0 and stores nothing.
template <class P>
struct Element {
  static constexpr bool kHalves = true;
  int64_t index;
  bool inside = true;

  template <class T>
  LF_DEVICE_FN P load(const T* row, int64_t stride = 1) const {
    if constexpr (Real<T>) {
      return inside ? static_cast<P>(row[index * stride]) : P(0);
    } else {
      return inside ? widened(row[index * stride]) : 0;
    }
  }
  template <class T>
  LF_DEVICE_FN void store(P value, T* row, int64_t stride = 1) const {
    if constexpr (Real<T>) {
      if (inside) row[index * stride] = static_cast<T>(value);
    } else {
      if (inside) store_rounded(static_cast<float>(value), row + index * stride);
    }
  }
  template <class F>
  LF_DEVICE_FN P map_index(const F& value) const {
    return static_cast<P>(value(index));
  }

  // For comparison with others. With no `row`, an element's id is its index.
  LF_FN int64_t id(const int64_t* row) const { return row ? row[index] : index; }

  LF_FN Element part(int k) const { return {3 * index + k, inside}; }
  static LF_FN P join(const Terms<P, 3>& parts) { return parts[0] + parts[1] + parts[2]; }
  static LF_FN Terms<P, 3> spread(P value) { return {{value, value, value}}; }

  // A GPU hides latency with other warps.
  template <class T>
  LF_FN void prefetch(const T* /*row*/, int64_t /*ahead*/ = 0) const {}
};

}  // namespace lf::inline LF_TARGET
