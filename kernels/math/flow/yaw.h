// Headings and vectors in the ground plane of a motion.
#pragma once

#include "kernels/math/scalar/number.h"

namespace lf::inline LF_TARGET {

template <class N>
struct Planar {
  N x;
  N z;
};

template <class N>
struct Heading {
  N cos;
  N sin;

  LF_FN Heading inverse() const { return {cos, -sin}; }
  // One component of a turned vector, given the other: `side` is −1 for x and 1 for z.
  LF_FN N turn(const N& own, const N& other, const N& side) const {
    return own * cos + other * (side * sin);
  }
  LF_FN Planar<N> turn(const Planar<N>& v) const {
    return {turn(v.x, v.z, N(-1)), turn(v.z, v.x, N(1))};
  }
};

// The heading of twice the angle `half`, in double. It repeats every π of `half`, so the series
// see at most π/2.
template <class N>
LF_FN Heading<N> heading_of_half(const N& half) {
  constexpr double kPi = 3.141592653589793238;
  constexpr double kRounder = 0x1.8p52;  // adding it rounds to an integer
  const N rest = half - ((half * (1 / kPi) + kRounder) - kRounder) * kPi;
  const N sine = rest * series<InverseFactorials<2, 1>, 11, 11>(-(rest * rest));
  const N cosine = series<InverseFactorials<2, 0>, 11, 11>(-(rest * rest));
  return {1 - 2 * (sine * sine), 2 * (sine * cosine)};
}

}  // namespace lf::inline LF_TARGET
