// StepUpdate of kernels/drivers/rollout.h, for every row at once.
#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "csrc/composite/composites.h"
#include "kernels/api/rollout.h"

namespace lf::composite {

Tensors rollout_update(at::Tensor state, at::Tensor distances, at::TensorList last,
                       const at::Tensor& radius, at::ScalarType compute_type) {
  const auto ranked = [](const at::Tensor& values) {
    return at::where(values.isnan(), INFINITY, values.detach());
  };
  const at::Tensor arrived = (ranked(distances).amin(-1, true) <= radius).squeeze(-1);
  at::Tensor accepted = state.select(-1, 0).to(compute_type).square().isfinite();
  at::Tensor diverged = ~accepted;
  at::Tensor steps = at::zeros_like(accepted, at::kLong);
  at::Tensor scores = std::move(distances);
  if (!last.empty()) {
    const at::Tensor& status = last[2];
    const at::Tensor was_live = status[kLive] != 0;
    accepted = accepted & was_live;
    diverged = at::where(was_live, diverged, status[kDiverged] != 0);
    steps = status[kSteps] + accepted;
    state = at::where(accepted.unsqueeze(-1), state, last[0]);
    scores = last[1] + at::where(accepted.unsqueeze(-1), scores, 0.0);
  }
  const auto [best, index] = ranked(scores).min(-1);
  const at::Tensor prediction = at::where(best.isfinite(), index, -1);
  return {state, scores, at::stack({steps, prediction, accepted & ~arrived, diverged})};
}

}  // namespace lf::composite
