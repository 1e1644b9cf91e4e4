// One pair's term of the sigmoid loss: softplus(s·(distance/τ − bias)), where s is 1 at a match and
// otherwise −1.
#pragma once

#include "kernels/math/scalar/number.h"

namespace lf::inline LF_TARGET {

template <class N>
struct SigmoidTerm {
  N loss;
  N slope;  // ∂loss/∂(distance/τ − bias)

  template <class Flag>
  LF_FN SigmoidTerm(const N& past_bias, const Flag& match) {
    const N z = where(match, past_bias, -past_bias);
    const N small = exp(-abs(z));
    const N sigmoid = where(z > N(0), N(1), small) / (1 + small);
    loss = where(z > N(0), z, N(0)) + log1p(small);
    slope = where(match, sigmoid, -sigmoid);
  }
};

}  // namespace lf::inline LF_TARGET
