// The two 16-bit formats, by CUDA's own host conversions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

namespace simulator {

enum class HalfFormat { kFloat16, kBfloat16 };

inline float from_half(HalfFormat format, std::uint16_t bits) {
  return format == HalfFormat::kFloat16 ? __half2float(__half_raw{bits})
                                        : __bfloat162float(__nv_bfloat16_raw{bits});
}

inline std::uint16_t to_half(HalfFormat format, float value) {
  return format == HalfFormat::kFloat16 ? __half_raw(__float2half_rn(value)).x
                                        : __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
}

}  // namespace simulator
