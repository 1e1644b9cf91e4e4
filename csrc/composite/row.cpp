// The three passes of kernels/math/row/passes.h, with each sum an ATen op.
#include <ATen/ops/cat.h>

#include "csrc/composite/composites.h"
#include "csrc/composite/tensor_number.h"
#include "kernels/math/row/ops.h"
#include "kernels/math/row/passes.h"

namespace lf::composite {
namespace {

template <class Op>
Tensors apply(at::TensorList rows, const at::Tensor& curv, const at::Tensor& param,
              bool space_only) {
  using N = TensorNumber;
  using Sums = SecondPass<Op, RowMode::kForward>;
  const auto summed = [](const N& terms) { return N(terms.tensor().sum(-1, true)); };
  GramBasis<N, Op::kRows> basis;
  basis.curv = N(curv);
  basis.param = N(param);

  N parts[Op::kRows];
  N dots[Op::kRows];
  for (int k = 0; k < Op::kRows; ++k) {
    parts[k] = N(space_f64(rows[k], time_columns(Op::input(k), space_only)));
    dots[k] = summed(parts[0] * parts[k]);
    if (Op::input(k) == Kind::kAmbient) basis.time[k] = N(rows[k].slice(-1, 0, 1).to(at::kDouble));
  }
  set_shifts<Op>(basis, dots);
  to_basis<Op::kRows>(parts, basis.shift);
  N sums[Sums::kSums + 1];
  Sums::accumulate(parts, sums);
  for (int k = 0; k < Sums::kSums; ++k) sums[k] = summed(sums[k]);
  Sums::set_gram(basis, sums);

  Tensors results;
  for_each_result<Op>(basis, [&](const auto& result, int /*index*/) {
    if constexpr (Op::kOutput == Kind::kScalar) {
      results.push_back(result.tensor().squeeze(-1));
    } else {
      const at::Tensor space = weighted_sum<Op::kRows>(result.space.weight, parts).tensor();
      const bool has_time = time_columns(Op::kOutput, space_only) > 0;
      results.push_back(
          has_time ? at::cat({result.time.tensor(space.device()).expand_as(space.narrow(-1, 0, 1)),
                              space},
                             -1)
                   : space);
    }
  });
  return results;
}

}  // namespace

Tensors row_op(int index, at::TensorList rows, const at::Tensor& curv, const at::Tensor& param,
               bool space_only) {
  Tensors results;
  RowOps::visit(index, [&]<class Op>(Op) { results = apply<Op>(rows, curv, param, space_only); });
  return results;
}

}  // namespace lf::composite
