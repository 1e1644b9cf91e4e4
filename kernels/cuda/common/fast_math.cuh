// A float whose division, sqrt, exp and log1p are the special function unit's, for the formulas of
// kernels/math. They take a fifth of the instructions, and err by 2e-7 at most; log1p by 8e-6.
#pragma once

#include "kernels/cuda/common/platform.cuh"
#include "kernels/math/scalar/number.h"

namespace lf::inline LF_TARGET {

struct FastFloat {
  using Precision = float;
  float value;

  FastFloat() = default;
  template <class U>
  requires std::is_arithmetic_v<U> __device__ FastFloat(U given)
      : value(static_cast<float>(given)) {}
  __device__ explicit operator float() const { return value; }

  using F = FastFloat;
  friend __device__ F operator+(F a, F b) { return a.value + b.value; }
  friend __device__ F operator-(F a, F b) { return a.value - b.value; }
  friend __device__ F operator*(F a, F b) { return a.value * b.value; }
  friend __device__ F operator-(F a) { return -a.value; }
  friend __device__ bool operator<(F a, F b) { return a.value < b.value; }
  friend __device__ bool operator>(F a, F b) { return a.value > b.value; }
  friend __device__ bool operator==(F a, F b) { return a.value == b.value; }
  friend __device__ F where(bool condition, F yes, F no) {
    return condition ? yes.value : no.value;
  }
  // Unlike the general one, this also drops a NaN in `a`.
  friend __device__ F minimum(F a, F b) { return fminf(a.value, b.value); }
  friend __device__ F abs(F a) { return fabsf(a.value); }
  friend __device__ F fma(F a, F b, F c) { return fmaf(a.value, b.value, c.value); }

  // Without .ftz, each of these would take three more instructions to scale a denormal.
  friend __device__ F operator/(F a, F b) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b.value));
    return a * b;
  }
  friend __device__ F sqrt(F a) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(a.value));
    return a;
  }
  friend __device__ F exp(F a) { return exp2(a * kLog2E); }
  friend __device__ F decayed(F excess, F sharpness) {
    return exp2(excess * (sharpness * -kLog2E));
  }
  // Near 1 the error of lg2 is absolute, so small arguments take a cubic, within 1e-6.
  friend __device__ F log1p(F a) {
    F large = 1 + a;
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(large.value));
    const F small = a * fma(a, fma(a, 0.3265F, -0.5F), 1);
    return where(a < 1.F / 32, small, large * 0.693147181F);
  }

 private:
  static constexpr float kLog2E = 1.44269504F;

  static __device__ F exp2(F a) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a.value));
    return a;
  }
};

// What a tile's entries are computed in.
template <class T>
using Fast = std::conditional_t<kSingle<T>, FastFloat, T>;

}  // namespace lf::inline LF_TARGET
