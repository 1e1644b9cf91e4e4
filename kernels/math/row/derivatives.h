// The derivatives of any row op, from running its formula on dual numbers.
#pragma once

#include "kernels/math/row/passes.h"
#include "kernels/math/scalar/dual.h"

namespace lf::inline LF_TARGET {

// The gradients of one row's inputs, as weights on the basis and on grad_output.
template <class Op, class N>
struct Adjoint {
  static constexpr int kRows = Op::kRows;
  static constexpr int kResults = Op::kResults;
  static constexpr int kGram = GramBasis<N, kRows>::kGram;

  // The variables: the Gram matrix, log curvature, the parameter, then the ambient rows' times.
  static constexpr int kCurv = kGram;
  static constexpr int kParam = kCurv + 1;
  static LF_FN constexpr int time_variable(int row) {
    int index = kParam + Op::kHasParam;
    for (int k = 0; k < row; ++k) index += Op::input(k) == Kind::kAmbient;
    return index;
  }
  static constexpr int kVariables = time_variable(kRows);

  N partial[kVariables];  // of grad_output · result
  N weight[kRows][kRows + kResults];
  N time[kRows];
  N result[kResults][kRows];  // the forward weights

  // Writes the partials of variables first .. first + Count − 1 to `out`. `grad_output` has the
  // scalar or time entry of each incoming gradient, `grad_dots` their products with the basis.
  template <int Count>
  LF_FN void differentiate(const GramBasis<N, kRows>& basis, const N* grad_output,
                           const N* grad_dots, int first, N* out) {
    using D = Dual<N, Count>;
    const auto variable = [first](const N& value, int index) {
      // A thread that takes only some of the partials learns which at run time.
      const unsigned live = Count == kVariables ? 1U << index : ~0U;
      return D::make(
          value, [&](int k) { return N(first + k == index ? 1 : 0); }, live);
    };
    GramBasis<D, kRows> dual;
    LF_UNROLL
    for (int k = 0; k < kGram; ++k) dual.gram[k] = variable(basis.gram[k], k);
    // By log κ, since in a nearly flat space a derivative by κ can overflow on the way.
    dual.curv = variable(basis.curv, kCurv).through(basis.curv, basis.curv);
    if constexpr (Op::kHasParam) dual.param = variable(basis.param, kParam);
    LF_UNROLL
    for (int k = 0; k < kRows; ++k) {
      dual.shift[k] = D::constant_of(basis.shift[k]);
      if (Op::input(k) == Kind::kAmbient) dual.time[k] = variable(basis.time[k], time_variable(k));
    }

    const auto take = [&](const auto& value, int which) {
      LF_UNROLL
      for (int v = 0; v < Count; ++v) {
        if constexpr (Op::kOutput == Kind::kScalar) {
          out[v] = grad_output[0] * value.partial[v];
        } else {
          const N through_time = grad_output[which] * value.time.partial[v];
          out[v] = which == 0 ? through_time : out[v] + through_time;
          LF_UNROLL
          for (int k = 0; k < kRows; ++k) {
            out[v] = out[v] + grad_dots[which * kRows + k] * value.space.weight[k].partial[v];
            result[which][k] = value.space.weight[k].value;
          }
        }
      }
    };
    for_each_result<Op>(dual, take);
  }

  LF_FN N grad_curv(const GramBasis<N, kRows>& basis) const { return partial[kCurv] / basis.curv; }

  // Fills `weight` and `time` from `partial` and `result`.
  LF_FN void collect(const GramBasis<N, kRows>& basis) {
    LF_UNROLL
    for (int k = 0; k < kRows; ++k) {
      LF_UNROLL
      for (int l = 0; l < kRows; ++l) weight[k][l] = N(k == l ? 2 : 1) * partial[gram_index(k, l)];
      LF_UNROLL
      for (int r = 0; r < kResults; ++r)
        weight[k][kRows + r] = Op::kOutput == Kind::kScalar ? N(0) : result[r][k];
      time[k] = Op::input(k) == Kind::kAmbient ? partial[time_variable(k)] : N(0);
    }
    // Moving x with the other rows held moves each p by −shift.
    LF_UNROLL
    for (int k = 1; k < kRows; ++k) {
      LF_UNROLL
      for (int l = 0; l < kRows + kResults; ++l)
        weight[0][l] = weight[0][l] - basis.shift[k] * weight[k][l];
    }
  }
};

// The formula's inputs with their tangents. `tangent_dots` has each input tangent's products with
// the basis, and time_tangent(k) is that of an ambient row's time.
template <class Op, class N, int Rows, class F>
LF_FN GramBasis<Dual<N, 1>, Rows> with_tangents(const GramBasis<N, Rows>& basis,
                                                const N* tangent_dots, const N& curv_tangent,
                                                const N& param_tangent, const F& time_tangent) {
  // (the tangent of basis vector k) · (basis vector l)
  const auto moved = [&](int k, int l) {
    return k == 0 ? tangent_dots[l] : tangent_dots[k * Rows + l] - basis.shift[k] * tangent_dots[l];
  };
  GramBasis<Dual<N, 1>, Rows> dual;
  dual.curv = with_tangent(basis.curv, curv_tangent);
  dual.param = with_tangent(basis.param, param_tangent);
  LF_UNROLL
  for (int l = 0; l < Rows; ++l) {
    dual.time[l] =
        with_tangent(basis.time[l], Op::input(l) == Kind::kAmbient ? time_tangent(l) : N(0));
    dual.shift[l] = Dual<N, 1>::constant_of(basis.shift[l]);
    LF_UNROLL
    for (int k = 0; k <= l; ++k) {
      const int at = gram_index(k, l);
      dual.gram[at] = with_tangent(basis.gram[at], moved(k, l) + moved(l, k));
    }
  }
  return dual;
}

// The tangent of a row-valued result, as weights on the basis and then on the inputs' tangents.
template <class N, int Rows>
LF_FN void tangent_weights(const GramBasis<N, Rows>& basis, const Vector<Dual<N, 1>, Rows>& result,
                           N* weights) {
  LF_UNROLL
  for (int k = 0; k < Rows; ++k) {
    weights[k] = result.weight[k].partial[0];
    weights[Rows + k] = result.weight[k].value;
    if (k > 0) weights[Rows] = weights[Rows] - basis.shift[k] * result.weight[k].value;
  }
}

}  // namespace lf::inline LF_TARGET
