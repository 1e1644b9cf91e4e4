// Elements in any Format.
#pragma once

#include "kernels/access.h"
#include "kernels/cuda/platform.cuh"

namespace lf::inline LF_TARGET {

__device__ inline float widened(Float16 value) {
  return __half2float(__ushort_as_half(static_cast<std::uint16_t>(value)));
}
__device__ inline float widened(Bfloat16 value) {
  return __uint_as_float(static_cast<unsigned>(value) << 16);
}

// A position in a Source. `fetch` only loads, so that a thread can issue many before it waits.
template <class T, bool Halves>
class Cells {
 public:
  Cells() = default;
  __device__ Cells(const Source& source, int64_t offset) : format_(source.format) {
    with_format<T, Halves>(source.data, format_, [&](const auto* data) { data_ = data + offset; });
  }

  template <class Index>
  __device__ T fetch(Index at) const {
    if constexpr (Halves) {
      if (format_ != Format::kNative)
        return __uint_as_float(static_cast<const std::uint16_t*>(data_)[at]);
    }
    return static_cast<const T*>(data_)[at];
  }
  __device__ T widen(T fetched) const {
    if constexpr (Halves) {
      const auto bits = static_cast<std::uint16_t>(__float_as_uint(fetched));
      if (format_ == Format::kBfloat16) return widened(Bfloat16{bits});
      if (format_ == Format::kFloat16) return widened(Float16{bits});
    }
    return fetched;
  }
  __device__ T operator[](int64_t at) const { return widen(fetch(at)); }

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
