// Elements in any Format.
#pragma once

#include "kernels/api/indexing.h"
#include "kernels/cuda/common/platform.cuh"

namespace lf::inline LF_TARGET {

__device__ inline float widened(Float16 value) {
  return __half2float(__ushort_as_half(static_cast<std::uint16_t>(value)));
}
__device__ inline float widened(Bfloat16 value) {
  return __uint_as_float(static_cast<unsigned>(value) << 16);
}

// A position in a Source. Fetching only loads, so that a thread can issue many before it waits.
template <class T, bool Halves>
class Cells {
 public:
  Cells() = default;
  __device__ Cells(const Source& source, int64_t offset) : format_(source.format) {
    with_format<T, Halves>(source.data, format_, [&](const auto* data) { data_ = data + offset; });
  }

  // Calls body(fetch), where fetch(at) loads an element's bits.
  template <class F>
  __device__ __forceinline__ void with_fetch(const F& body) const {
    if constexpr (Halves) {
      if (format_ != Format::kNative) {
        const auto* halves = static_cast<const std::uint16_t*>(data_);
        return body([halves](auto at) { return __uint_as_float(halves[at]); });
      }
    }
    body([&](auto at) { return static_cast<const T*>(data_)[at]; });
  }
  // Calls body(widen) if what was fetched still has to be converted.
  template <class F>
  __device__ __forceinline__ void with_widen(const F& body) const {
    if constexpr (Halves) {
      const auto bits = [](T fetched) {
        return static_cast<std::uint16_t>(__float_as_uint(fetched));
      };
      if (format_ == Format::kBfloat16) body([=](T x) { return widened(Bfloat16{bits(x)}); });
      if (format_ == Format::kFloat16) body([=](T x) { return widened(Float16{bits(x)}); });
    }
  }
  __device__ T operator[](int64_t at) const {
    T value;
    with_fetch([&](const auto& fetch) { value = fetch(at); });
    with_widen([&](const auto& widen) { value = widen(value); });
    return value;
  }

 private:
  const void* data_ = nullptr;
  Format format_ = Format::kNative;
};

template <class T>
__device__ void store_rounded(T value, T* to) {
  *to = value;
}
__device__ inline void store_rounded(float value, Float16* to) {
  *to = Float16{__half_as_ushort(__float2half_rn(value))};
}
__device__ inline void store_rounded(float value, Bfloat16* to) {
  *to = Bfloat16{__bfloat16_as_ushort(__float2bfloat16_rn(value))};
}

}  // namespace lf::inline LF_TARGET
