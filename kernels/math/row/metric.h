// Inner products and distances.
#pragma once

#include "kernels/math/row/gram_basis.h"
#include "kernels/math/scalar/special.h"

namespace lf::inline LF_TARGET {

struct Inner : RowOp<Kind::kScalar, Kind::kAmbient, Kind::kAmbient> {
  static constexpr const char* kName = "inner";
  static constexpr const char* kArguments[] = {"u", "v"};
  static constexpr Split kSplit = Split::kNone;

  template <class N>
  static LF_FN N apply(const GramBasis<N, 2>& b) {
    return b.gram[gram_index(0, 1)] - b.time[0] * b.time[1];
  }
};

struct TangentInner : RowOp<Kind::kScalar, Kind::kPoint, Kind::kTangent, Kind::kTangent> {
  static constexpr const char* kName = "tangent_inner";
  static constexpr const char* kArguments[] = {"x", "u", "v"};

  template <class N>
  static LF_FN N apply(const GramBasis<N, 3>& b) {
    return b.metric(b.row(1), b.row(2));
  }
};

struct SquaredDistance : RowOp<Kind::kScalar, Kind::kPoint, Kind::kPoint> {
  static constexpr const char* kName = "sqdist";
  static constexpr const char* kArguments[] = {"x", "y"};

  template <class N>
  static LF_FN N apply(const GramBasis<N, 2>& b) {
    return squared_distance_of_gap(b.gap(), b.curv);
  }
};

struct Distance : SquaredDistance {
  static constexpr const char* kName = "dist";

  template <class N>
  static LF_FN N apply(const GramBasis<N, 2>& b) {
    return safe_sqrt(SquaredDistance::apply(b));
  }
};

// −2/κ − 2⟨x, y⟩
struct LorentzianSquaredDistance : SquaredDistance {
  static constexpr const char* kName = "lorentzian_sqdist";

  template <class N>
  static LF_FN N apply(const GramBasis<N, 2>& b) {
    return 2 * b.gap();
  }
};

struct OriginDistance : RowOp<Kind::kScalar, Kind::kPoint> {
  static constexpr const char* kName = "dist0";
  static constexpr const char* kArguments[] = {"x"};

  template <class N>
  static LF_FN N apply(const GramBasis<N, 1>& b) {
    return safe_sqrt(b.xx()) * asinhc(b.curv * b.xx());
  }
};

}  // namespace lf::inline LF_TARGET
