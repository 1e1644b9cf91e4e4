// The start of a rollout, and one step of it: (state, scores, status), with no host decision.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "csrc/launch.h"
#include "kernels/access.h"
#include "kernels/math/row_ops.h"

namespace lf {
namespace {

enum Input : std::size_t { kState, kPrototypes, kField, kScores, kStatus };
enum ScalarIndex : std::size_t { kCurv, kRadius, kStep };

class Rollout final : public Operator {
 public:
  explicit Rollout(bool moves) : Operator(make_signature(moves)), moves_(moves) {}

  Outputs describe(const Arguments& arguments) const override {
    const at::Tensor& state = arguments.tensor(kState);
    const at::Tensor& prototypes = arguments.tensor(kPrototypes);
    arguments.space_dim(kState, 1, 2);
    arguments.space_dim(kPrototypes, 1, 2);
    LF_REQUIRE(ValueError, arguments, prototypes.sym_size(-2) > 0,
               "prototypes needs at least one row, got shape ", prototypes.sym_sizes());
    const c10::SymIntArrayRef rows = state.sym_sizes().slice(0, state.dim() - 1);
    LF_REQUIRE(ValueError, arguments,
               at::is_expandable_to(prototypes.sym_sizes().slice(0, prototypes.dim() - 2),
                                    rows.slice(0, rows.size() - !per_row(arguments))),
               "prototypes has shape ", prototypes.sym_sizes(),
               ", whose leading dimensions do not broadcast to those of x0, shape ",
               state.sym_sizes());
    for (std::size_t k = kRadius; k < signature.scalars.size(); ++k) {
      const at::Tensor* given = arguments.scalar_tensor(k);
      LF_REQUIRE(ValueError, arguments,
                 !given || at::is_expandable_to(given->sym_sizes(), state.sym_sizes()),
                 signature.scalars[k].name, " has shape ", given->sym_sizes(),
                 ", which is not one value per row of x0, shape ", state.sym_sizes());
    }

    Outputs out{{c10::SymDimVector(state.sym_sizes()), arguments.compute_type},
                {c10::SymDimVector(rows), arguments.compute_type},
                {{int64_t{kRolloutPlanes}}, at::kLong}};
    out[1].sizes.push_back(prototypes.sym_size(-2));
    out[2].sizes.append(rows.begin(), rows.end());
    for (std::size_t k = 0; moves_ && k < out.size(); ++k) {
      const at::Tensor& given = arguments.tensor(kField + k);
      LF_REQUIRE(ValueError, arguments, given.sym_sizes() == c10::SymIntArrayRef(out[k].sizes),
                 arguments.name(kField + k), " must have shape ", c10::SymIntArrayRef(out[k].sizes),
                 ", got shape ", given.sym_sizes());
    }
    return out;
  }

  void forward(Launch& launch, Tensors& outputs) const override {
    if (outputs[0].numel() == 0) return;
    const Arguments& arguments = launch.arguments;
    const at::Tensor& last = arguments.tensor(kState);
    const Grid grid{last.sizes().slice(0, last.dim() - 1)};
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      RolloutStep<T> step;
      step.state = outputs[0].mutable_data_ptr<T>();
      step.scores = outputs[1].mutable_data_ptr<T>();
      step.status = outputs[2].mutable_data_ptr<int64_t>();
      step.pairs = pairs(launch, grid, step.state);
      step.radius = launch.scalar<T>(kRadius, grid);
      step.move = {RowOps::index_of<Project>(),
                   1,
                   grid.inner(),
                   step.pairs.dim,
                   false,
                   {launch.source(last, grid, 1)},
                   step.pairs.curv,
                   {}};
      if (moves_) {
        step.move.op = RowOps::index_of<EulerStep>();
        step.move.rows[0] = as_source(launch.strided<T>(last, grid, 1));
        // The GPU's fused step reads only the type that it computes in.
        const at::Tensor& field = arguments.tensor(kField);
        step.move.rows[1] = launch.backend.host_memory
                                ? launch.source(field, grid, 1)
                                : as_source(launch.strided<T>(field, grid, 1));
        step.move.param = launch.scalar<T>(kStep, grid);
        step.last_state = launch.contiguous<T>(last);
        step.last_scores = launch.contiguous<T>(arguments.tensor(kScores));
        step.last_status = launch.contiguous<int64_t>(arguments.tensor(kStatus));
      }
      kernels.rollout_step(launch, step);
    });
  }

  void backward(Launch& launch, const at::Tensor& /*upstream*/, at::TensorList /*saved*/,
                Tensors& /*gradients*/) const override {
    LF_REQUIRE(NotImplementedError, launch.arguments, false, "no gradient; train with euler_step");
  }

  Tensors composite(const Arguments& arguments) const override {
    auto [state, scores] = propose(arguments);
    const auto ranked = [](const at::Tensor& values) {
      return at::where(values.isnan(), INFINITY, values.detach());
    };
    const at::Tensor arrived =
        (ranked(scores).amin(-1, true) <= arguments.wide_scalar(kRadius)).squeeze(-1);
    at::Tensor accepted = state.select(-1, 0).to(arguments.compute_type).square().isfinite();
    at::Tensor diverged = ~accepted;
    at::Tensor steps = at::zeros_like(accepted, at::kLong);
    if (moves_) {
      const at::Tensor& status = arguments.tensor(kStatus);
      const at::Tensor was_live = status[kLive] != 0;
      accepted = accepted & was_live;
      diverged = at::where(was_live, diverged, status[kDiverged] != 0);
      steps = status[kSteps] + accepted;
      state = at::where(accepted.unsqueeze(-1), state, arguments.tensor(kState));
      scores = arguments.tensor(kScores) + at::where(accepted.unsqueeze(-1), scores, 0.0);
    }
    const auto [best, index] = ranked(scores).min(-1);
    const at::Tensor prediction = at::where(best.isfinite(), index, -1);
    return {state, scores, at::stack({steps, prediction, accepted & ~arrived, diverged})};
  }

 private:
  static Signature make_signature(bool moves) {
    Signature out{moves ? "rollout step" : "rollout",
                  {{"x0", Role::kValues}, {"prototypes", Role::kValues}},
                  {{"curv", Role::kPositive}, {"radius", Role::kPerRow}, {"step", Role::kPerRow}}};
    if (!moves) return out;
    out.tensors.insert(out.tensors.end(), {{"the result of field", Role::kValues},
                                           {"scores", Role::kValues},
                                           {"status", Role::kIntegers}});

    return out;
  }

  static bool per_row(const Arguments& arguments) {
    return arguments.tensor(kPrototypes).dim() > arguments.tensor(kState).dim();
  }

  // Rows that share their prototypes form one batch entry.
  template <class T>
  static PairProblem<T> pairs(Launch& launch, const Grid& rows, const T* state) {
    const at::Tensor& prototypes = launch.arguments.tensor(kPrototypes);
    const int64_t classes = prototypes.size(-2);
    const int64_t width = prototypes.size(-1);
    const bool shared = prototypes.numel() == classes * width;
    const Grid split{rows.shape, shared ? 0 : rows.shape.size() - !per_row(launch.arguments)};
    const at::DimVector ones(prototypes.dim() - 2, 1);
    const at::DimVector columns =
        with_trailing(shared ? at::IntArrayRef(ones) : rows.shape.slice(0, split.split), classes);
    return {split.outer(),
            split.inner(),
            classes,
            width - 1,
            {state + 1, split.inner() * width, width},
            launch.strided<T>(prototypes, {columns, columns.size() - 1}, 1),
            launch.scalar<T>(kCurv)};
  }

  // Every row's next state, and its distances to the prototypes, in float64.
  std::pair<at::Tensor, at::Tensor> propose(const Arguments& arguments) const {
    const at::Tensor last = arguments.tensor(kState).to(at::kDouble);
    const at::Tensor& prototypes = arguments.tensor(kPrototypes);
    const at::Tensor state =
        moves_ ? nested_composite("euler_step", arguments, {last, arguments.tensor(kField)},
                                  {kCurv, kStep}, {0})
               : nested_composite("project", arguments, {last}, {kCurv}, {0});
    return {
        state,
        per_row(arguments)
            ? nested_composite("dist", arguments, {state.unsqueeze(-2), prototypes}, {kCurv}, {0})
            : nested_composite("pairwise_dist", arguments, {state, prototypes}, {kCurv}, {0})};
  }

  bool moves_;
};

}  // namespace

void add_rollout_operators(Operators& operators) {
  operators.push_back(std::make_unique<Rollout>(false));
  operators.push_back(std::make_unique<Rollout>(true));
}

}  // namespace lf
