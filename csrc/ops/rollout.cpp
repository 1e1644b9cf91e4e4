// The start of a rollout, and one step of it: (state, scores, status), with no host decision.
#include <ATen/ExpandUtils.h>

#include "csrc/composite/composites.h"
#include "csrc/runtime/launch.h"
#include "kernels/api/indexing.h"
#include "kernels/math/row/ops.h"

namespace lf {
namespace {

// The start has only the first two, and then the same scalars.
enum InputIndex : std::size_t { kState, kPrototypes, kField, kScores, kStatus };

class Rollout final : public Operator {
 public:
  explicit Rollout(bool moves) : Operator(declare(moves)), moves_(moves) {}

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
    for (std::size_t k : {radius(), step_size()}) {
      const at::Tensor& given = arguments.tensor(k);
      LF_REQUIRE(ValueError, arguments,
                 !given.defined() || at::is_expandable_to(given.sym_sizes(), state.sym_sizes()),
                 arguments.name(k), " has shape ", given.sym_sizes(),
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
      step.radius = launch.scalar<T>(radius(), grid);
      step.move = {.op = moves_ ? RowOps::index_of<EulerStep>() : RowOps::index_of<Project>(),
                   .outer = 1,
                   .inner = grid.inner(),
                   .dim = step.pairs.dim,
                   .rows = {as_source(launch.strided<T>(last, grid, 1))},
                   .curv = step.pairs.curv};
      if (moves_) {
        step.move.rows[1] = as_source(launch.strided<T>(arguments.tensor(kField), grid, 1));
        step.move.param = launch.scalar<T>(step_size(), grid);
        step.last_state = launch.contiguous<T>(last);
        step.last_scores = launch.contiguous<T>(arguments.tensor(kScores));
        step.last_status = launch.contiguous<int64_t>(arguments.tensor(kStatus));
      }
      kernels.rollout_step(launch, step);
    });
  }

  Tensors composite(const Arguments& arguments) const override {
    const at::Tensor kappa = arguments.scalar_f64(curv());
    const at::Tensor& last = arguments.tensor(kState);
    const at::Tensor& prototypes = arguments.tensor(kPrototypes);
    const at::Tensor state =
        moves_ ? composite::row_op(RowOps::index_of<EulerStep>(), {last, arguments.tensor(kField)},
                                   kappa, arguments.scalar_f64(step_size()))[0]
               : composite::row_op(RowOps::index_of<Project>(), last, kappa)[0];
    at::Tensor distances;
    if (per_row(arguments)) {
      distances = composite::row_op(RowOps::index_of<Distance>(), {state.unsqueeze(-2), prototypes},
                                    kappa)[0];
    } else {
      const composite::Pairs all(state, prototypes, kappa, false);
      distances = all.with_nans(all.distances());
    }
    const Tensors before =
        moves_ ? Tensors{last, arguments.tensor(kScores), arguments.tensor(kStatus)} : Tensors();
    return composite::rollout_update(state, distances, before, arguments.scalar_f64(radius()),
                                     arguments.compute_type);
  }

 private:
  static Declaration declare(bool moves) {
    Declaration out{.name = moves ? "rollout_step" : "rollout_start",
                    .inputs = {{.name = "state", .in_errors = "x0"}, {"prototypes"}},
                    .results = {"state", "scores", "status"},
                    .has_backward = false,
                    .in_errors = "rollout"};
    if (moves) {
      out.inputs.insert(out.inputs.end(), {{.name = "velocity", .in_errors = "the result of field"},
                                           {"scores"},
                                           {"status", Role::kIntegers}});
    }
    out.inputs.insert(
        out.inputs.end(),
        {{"curv", Role::kPositive}, {"radius", Role::kPerRow}, {"step", Role::kPerRow}});
    return out;
  }

  std::size_t curv() const { return inputs.size() - scalar_count; }
  std::size_t radius() const { return curv() + 1; }
  std::size_t step_size() const { return curv() + 2; }

  static bool per_row(const Arguments& arguments) {
    return arguments.tensor(kPrototypes).dim() > arguments.tensor(kState).dim();
  }

  // Rows that share their prototypes form one batch entry.
  template <class T>
  PairProblem<T> pairs(Launch& launch, const Grid& rows, const T* state) const {
    const at::Tensor& prototypes = launch.arguments.tensor(kPrototypes);
    const int64_t classes = prototypes.size(-2);
    const int64_t width = prototypes.size(-1);
    const bool shared = prototypes.numel() == classes * width;
    const Grid split{rows.shape, shared ? 0 : rows.shape.size() - !per_row(launch.arguments)};
    const at::DimVector ones(prototypes.dim() - 2, 1);
    const at::DimVector columns =
        with_trailing(shared ? at::IntArrayRef(ones) : rows.shape.slice(0, split.split), classes);
    return {.batch = split.outer(),
            .n = split.inner(),
            .m = classes,
            .dim = width - 1,
            .x = {state + 1, split.inner() * width, width},
            .y = launch.strided<T>(prototypes, {columns, columns.size() - 1}, 1),
            .curv = launch.scalar<T>(curv())};
  }

  bool moves_;
};

}  // namespace

void add_rollout_operators(Operators& operators) {
  operators.push_back(std::make_unique<Rollout>(false));
  operators.push_back(std::make_unique<Rollout>(true));
}

}  // namespace lf
