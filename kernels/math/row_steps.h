// The steps of a row op that do not depend on the device. An engine supplies only the loops:
//
//   pass 1   x·row for every row                      -> shifts
//   pass 2   the basis' dot products (and upstream's) -> the op's formula -> weights
//   pass 3   a weighted sum of the basis (and upstream) for each output
#pragma once

#include "kernels/math/dual.h"
#include "kernels/math/frame.h"

namespace lf::inline LF_TARGET {

LF_FN constexpr int time_columns(Kind kind, bool space_only) {
  return kind == Kind::kAmbient ||
         (!space_only && (kind == Kind::kPoint || kind == Kind::kTangent));
}

// Starts a frame, whose curvature is set, from the sums of pass 1.
template <class Op, class N>
LF_FN void set_shifts(Frame<N, Op::kRows>& frame, const N* anchor_dots) {
  const N& xx = anchor_dots[0];
  // An overflowed norm becomes NaN, so that nothing plausible is computed from it.
  frame.gram[0] = xx + detach(xx - xx);  // NOLINT(misc-redundant-expression)
  frame.shift[0] = N(0);
  LF_UNROLL
  for (int k = 1; k < Op::kRows; ++k) {
    if constexpr (Op::kSplit == Split::kHyperbolic) {
      const N lead(Op::input(k) == Kind::kPoint ? 1 : 0);
      frame.shift[k] = detach(fma(frame.curv, anchor_dots[k], lead) / fma(frame.curv, xx, N(1)));
    } else if constexpr (Op::kSplit == Split::kEuclidean) {
      frame.shift[k] = detach(choose(xx < N(kTinySquare), N(0), anchor_dots[k] / xx));
    } else {
      frame.shift[k] = N(0);
    }
  }
}

// Turns elements of the rows into elements of the basis.
template <int Rows, class N>
LF_FN void to_basis(N* elements, const N* shift) {
  LF_UNROLL
  for (int k = 1; k < Rows; ++k) elements[k] = fma(-shift[k], elements[0], elements[k]);
}

// The shape of pass 2: every entry of the Gram matrix but the first, then, in the backward pass of
// a row-valued op, each upstream row's products with the basis. Those rows follow the inputs.
template <int Rows, int Upstreams>
struct PassShape {
  static constexpr int kRows = Rows;
  static constexpr int kUpstreams = Upstreams;
  static constexpr int kElements = kRows + kUpstreams;
  static constexpr int kGramSums = kRows * (kRows + 1) / 2 - 1;
  static constexpr int kSums = kGramSums + kUpstreams * kRows;

  // Where the product of input k with element l >= k lies, counting x·x.
  static LF_FN constexpr int dot_index(int k, int l) {
    return l < kRows ? gram_index(k, l) : kGramSums + 1 + (l - kRows) * kRows + k;
  }

  template <class N>
  static LF_FN void accumulate(const N* basis, N* sums) {
    LF_UNROLL
    for (int l = 1; l < kElements; ++l) {
      LF_UNROLL
      for (int k = 0; k < kRows; ++k) {
        if (k > l) continue;
        const int at = dot_index(k, l) - 1;
        sums[at] = fma(basis[k], basis[l], sums[at]);
      }
    }
  }

  template <class N>
  static LF_FN void set_gram(Frame<N, kRows>& frame, const N* sums) {
    LF_UNROLL
    for (int k = 1; k <= kGramSums; ++k) frame.gram[k] = sums[k - 1];
  }
};

template <class Op, bool Backward>
using SecondPass =
    PassShape<Op::kRows, Backward && Op::kOutput != Kind::kScalar ? Op::kResults : 0>;

template <int Terms, class N>
LF_FN N weighted_sum(const N* weights, const N* elements) {
  N sum = weights[0] * elements[0];
  LF_UNROLL
  for (int k = 1; k < Terms; ++k) sum = fma(weights[k], elements[k], sum);
  return sum;
}

// The gradients of one row's inputs, as weights on the basis and on upstream.
template <class Op, class N>
struct Adjoint {
  static constexpr int kRows = Op::kRows;
  static constexpr int kResults = Op::kResults;
  static constexpr int kGram = Frame<N, kRows>::kGram;

  // The variables: the Gram matrix, log curvature, the parameter, then the ambient rows' times.
  static constexpr int kCurv = kGram;
  static constexpr int kParam = kCurv + 1;
  static LF_FN constexpr int time_variable(int row) {
    int index = kParam + Op::kHasParam;
    for (int k = 0; k < row; ++k) index += Op::input(k) == Kind::kAmbient;
    return index;
  }
  static constexpr int kVariables = time_variable(kRows);

  N partial[kVariables];  // of upstream · result
  N weight[kRows][kRows + kResults];
  N time[kRows];
  N result[kResults][kRows];  // the forward weights

  // Writes the partials of variables first .. first + Count − 1 to `out`. `upstream` has the scalar
  // or time entry of each incoming gradient, `upstream_dots` their products with the basis.
  template <int Count>
  LF_FN void differentiate(const Frame<N, kRows>& frame, const N* upstream, const N* upstream_dots,
                           int first, N* out) {
    using D = Dual<N, Count>;
    const auto variable = [first](const N& value, int index) {
      // A thread that takes only some of the partials learns which at run time.
      const unsigned live = Count == kVariables ? 1U << index : ~0U;
      return D::make(
          value, [&](int k) { return N(first + k == index ? 1 : 0); }, live);
    };
    Frame<D, kRows> dual;
    LF_UNROLL
    for (int k = 0; k < kGram; ++k) dual.gram[k] = variable(frame.gram[k], k);
    // By log κ, since in a nearly flat space a derivative by κ can overflow on the way.
    dual.curv = variable(frame.curv, kCurv).through(frame.curv, frame.curv);
    if constexpr (Op::kHasParam) dual.param = variable(frame.param, kParam);
    LF_UNROLL
    for (int k = 0; k < kRows; ++k) {
      dual.shift[k] = D::constant_of(frame.shift[k]);
      if (Op::input(k) == Kind::kAmbient) dual.time[k] = variable(frame.time[k], time_variable(k));
    }

    const auto take = [&](const auto& value, int which) {
      LF_UNROLL
      for (int v = 0; v < Count; ++v) {
        if constexpr (Op::kOutput == Kind::kScalar) {
          out[v] = upstream[0] * value.partial[v];
        } else {
          const N of_time = upstream[which] * value.time.partial[v];
          out[v] = which == 0 ? of_time : out[v] + of_time;
          LF_UNROLL
          for (int k = 0; k < kRows; ++k) {
            out[v] = out[v] + upstream_dots[which * kRows + k] * value.space.weight[k].partial[v];
            result[which][k] = value.space.weight[k].value;
          }
        }
      }
    };
    take(Op::apply(dual), 0);
    if constexpr (kResults == 2) take(Op::apply_second(dual), 1);
  }

  LF_FN N of_curv(const Frame<N, kRows>& frame) const { return partial[kCurv] / frame.curv; }

  // Fills `weight` and `time` from `partial` and `result`.
  LF_FN void collect(const Frame<N, kRows>& frame) {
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
        weight[0][l] = weight[0][l] - frame.shift[k] * weight[k][l];
    }
  }
};

}  // namespace lf::inline LF_TARGET
