// The list of row ops. Every engine and the torch registration are generated from it.
#pragma once

#include "kernels/math/row/cones.h"
#include "kernels/math/row/geodesics.h"
#include "kernels/math/row/metric.h"
#include "kernels/math/row/origin.h"

namespace lf::inline LF_TARGET {

template <class... Ops>
struct OpList {
  static constexpr int kCount = sizeof...(Ops);

  template <class Op>
  static constexpr int index_of() {
    int index = 0;
    (void)((std::is_same_v<Op, Ops> || (++index, false)) || ...);
    return index;
  }

  // Calls f(Op{}) for the op at `index`.
  template <class F>
  static void visit(int index, const F& f) {
    int position = 0;
    ((position++ == index ? f(Ops{}) : void()), ...);
  }
};

using RowOps = OpList<Inner, TangentInner, SquaredDistance, Distance, LorentzianSquaredDistance,
                      OriginDistance, Project, Lift, Expmap0, ScaledExpmap0, ClampedExpmap0,
                      Logmap0, Logmap0WithTime, ToPoincare, FromPoincare, Expmap, ClampedExpmap,
                      Logmap, ProjectTangent, KeepTangent, ExpmapKept, EulerStep, Geodesic,
                      GeodesicWithVelocity, Transport, HalfAperture, ExteriorAngle, EntailmentLoss>;

}  // namespace lf::inline LF_TARGET
