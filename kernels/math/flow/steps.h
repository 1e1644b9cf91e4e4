// Guidance, and the geometry of one step of a path.
#pragma once

#include "kernels/math/scalar/number.h"

namespace lf::inline LF_TARGET {

// v_u + w·(v_c − v_u), arranged to be exactly v_c at w = 1.
template <class N>
LF_FN N guided(const N& cond, const N& uncond, const N& guidance) {
  return cond + (guidance - N(1)) * (cond - uncond);
}

// What multiplies the guided velocity in an Euler step. A spread is a sum of squared deviations
// from the mean; a guided velocity with none is left as it is.
template <class N>
LF_FN N step_factor(const N& dt, const N& rescale, const N& cond_spread, const N& guided_spread) {
  const auto flat = guided_spread <= N(0);
  const N ratio = where(flat, N(1), safe_sqrt(cond_spread / where(flat, N(1), guided_spread)));
  // A device cannot raise, so a rescale outside [0, 1] gives NaN.
  return where(abs(rescale - N(0.5)) <= N(0.5), dt * (N(1) + rescale * (ratio - N(1))), N(NAN));
}

// The angle from a displacement a to the next one b, given b·b, d·d and b·d for d = b − a. It is
// 0 if either is 0. Small turns live in d, where a·b would have rounded them away.
template <class N>
LF_FN N turn_angle(const N& bb, const N& dd, const N& bd) {
  const N along = bd / where(bb <= N(0), N(1), bb);
  const N y = safe_sqrt(bb * (dd - along * bd));
  const N x = bb - bd;
  return atan2(y, where(y + abs(x) <= N(0), N(1), x));
}

}  // namespace lf::inline LF_TARGET
