// Every row op of kernels/math/row/ops.h as an Operator.
#include "csrc/composite/composites.h"
#include "csrc/runtime/launch.h"
#include "kernels/math/row/ops.h"
#include "kernels/math/row/passes.h"

namespace lf {
namespace {

// The rows, then `curv`, then the op's parameter if it has one.
template <class Op>
Declaration declare() {
  static_assert(std::size(Op::kArguments) == Op::kRows + Op::kHasParam,
                "kArguments names each row, and then the parameter if kHasParam");
  Declaration out{.name = Op::kName,
                  .inputs = {},
                  .options = {{"bool", "space_only", "False"}},
                  .has_jvp = true,
                  .writes_halves = true};
  for (int k = 0; k < Op::kRows; ++k)
    out.inputs.push_back({.name = Op::kArguments[k], .core_dims = 1});
  out.inputs.push_back({"curv", Role::kPositive});
  if constexpr (Op::kHasParam) {
    out.inputs.push_back({.name = Op::kArguments[Op::kRows],
                          .role = Op::kParamPerRow ? Role::kPerRow : Role::kNonNegative,
                          .core_dims = Op::kParamPerRow});
  }
  if (Op::kResults == 2) out.results.push_back("second_output");
  return out;
}

// Allocates the gradient of an input that is broadcast so widely that a sum for each thread takes
// less room than its terms.
Summed summed_grad(Launch& launch, Tensors& grads, int input, const Grid& grid) {
  const at::Tensor& rows = launch.arguments.tensor(input);
  if (!launch.needs_grad(input) || !launch.backend.sums_broadcasts) return {};
  const int64_t copies = grid.outer() * grid.inner() * rows.size(-1) / rows.numel();
  if (copies < 4 * int64_t{launch.threads()}) return {};
  at::Tensor grad = launch.empty(rows.sizes(), launch.arguments.compute_type);
  const auto strides = grid.strides(grad, 1);
  if (!strides) return {};
  grads[input] = std::move(grad);
  return {rows.numel(), rows.size(-1), strides->first, strides->second};
}

// Allocates a gradient with a row for each place on the grid.
Destination full_grad(Launch& launch, Tensors& grads, int input, const Grid& grid) {
  if (!launch.needs_grad(input)) return {};
  const at::Tensor& rows = launch.arguments.tensor(input);
  const at::DimVector sizes = with_trailing(grid.shape, rows.size(-1));
  // What was broadcast is summed before it is rounded.
  const bool whole = rows.numel() == c10::multiply_integers(sizes);
  grads[input] = launch.empty(
      sizes, whole ? launch.stored_as(rows.scalar_type()) : launch.arguments.compute_type);
  return destination(grads[input]);
}

RowResults destinations(const Tensors& results) {
  RowResults out;
  std::ranges::transform(results, out.out, destination);
  return out;
}

class RowOperator final : public Operator {
 public:
  template <class Op>
  explicit RowOperator(Op /*op*/)
      : Operator(declare<Op>()),
        index_(RowOps::index_of<Op>()),
        rows_(Op::kRows),
        output_(Op::kOutput),
        is_loss_(Op::kIsLoss),
        input_(Op::input) {}

  Outputs describe(const Arguments& arguments) const override {
    Output out{{}, is_loss_ ? arguments.compute_type : arguments.result_type};
    const bool space_only = arguments.flag("space_only");
    c10::SymInt dim;
    for (int k = 0; k < rows_; ++k) {
      LF_REQUIRE(ValueError, arguments, input_(k) != Kind::kAmbient || !space_only,
                 arguments.name(k), " needs its time column");
      dim = arguments.space_dim(k, time_columns(input_(k), space_only));
      arguments.broadcast(out.sizes, k, 1);
    }
    if (has_param() && inputs[param()].role == Role::kPerRow && arguments.has(param()))
      arguments.broadcast(out.sizes, param(), 1);
    if (output_ != Kind::kScalar) out.sizes.push_back(dim + time_columns(output_, space_only));
    return Outputs(results.size(), out);
  }

  void forward(Launch& launch, Tensors& outputs) const override {
    if (outputs[0].numel() == 0) return;
    const Grid grid = grid_for(launch.arguments, outputs[0]);
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      kernels.rows(launch, problem<T>(launch, grid), destinations(outputs));
    });
  }

  void backward(Launch& launch, Tensors& grads) const override {
    const at::TensorList grad_outputs = launch.arguments.call.grad_outputs();
    const Grid grid = grid_for(launch.arguments, grad_outputs[0]);
    const at::DimVector per_row = with_trailing(grid.shape, 1);
    const at::ScalarType stored = stored_type(launch, grad_outputs);
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      const RowProblem<T> rows = problem<T>(launch, grid);
      RowGradients<T> to;
      for (std::size_t k = 0; k < grad_outputs.size(); ++k) {
        to.grad_output[k] =
            launch.source(grad_outputs[k], grid, stored, time_columns(output_, rows.space_only),
                          output_ != Kind::kScalar);
      }
      for (int k = 0; k < rows_; ++k) {
        to.summed[k] = summed_grad(launch, grads, k, grid);
        to.rows[k] =
            to.summed[k].size > 0 ? destination(grads[k]) : full_grad(launch, grads, k, grid);
      }
      to.curv = launch.grad<T>(grads, curv(), per_row);
      if (has_param()) to.param = launch.grad<T>(grads, param(), per_row);
      kernels.rows_backward(launch, rows, to);
    });
  }

  void jvp(Launch& launch, Tensors& tangents) const override {
    if (tangents[0].numel() == 0) return;
    const Arguments& arguments = launch.arguments;
    const Tensors& given = arguments.call.directions;
    const Grid grid = grid_for(arguments, tangents[0]);
    const at::Tensor zeros =
        launch.empty({arguments.tensor(0).size(-1)}, arguments.compute_type).zero_();
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      const RowProblem<T> rows = problem<T>(launch, grid);
      RowTangents<T> from{.results = destinations(tangents)};
      for (int k = 0; k < rows_; ++k) {
        from.rows[k] =
            launch.source(given[k].defined() ? given[k] : zeros, grid, arguments.compute_type,
                          time_columns(input_(k), rows.space_only));
      }
      if (given[curv()].defined()) from.curv = launch.scalar<T>(given[curv()]);
      if (has_param() && given[param()].defined())
        from.param = launch.scalar<T>(given[param()], grid);
      kernels.rows_jvp(launch, rows, from);
    });
  }

  Tensors composite(const Arguments& arguments) const override {
    return composite::row_op(
        index_, arguments.call.inputs().slice(0, rows_), arguments.scalar_f64(curv()),
        has_param() ? arguments.scalar_f64(param()) : at::Tensor(), arguments.flag("space_only"));
  }

 private:
  std::size_t curv() const { return rows_; }
  std::size_t param() const { return rows_ + 1; }
  bool has_param() const { return scalar_count > 1; }

  // The first split of the result's leading dimensions that needs no copy, if there is one.
  Grid grid_for(const Arguments& arguments, const at::Tensor& result) const {
    Grid grid{result.sizes().slice(0, result.dim() - (output_ != Kind::kScalar))};
    if (grid.shape.size() < 2) return grid;
    const auto fits = [&](const at::Tensor& input) {
      return !input.defined() || grid.strides(input, 1);
    };
    for (; grid.split < grid.shape.size(); ++grid.split) {
      if (std::ranges::all_of(arguments.call.inputs(), fits)) return grid;
    }
    return {grid.shape};
  }

  // The type in which the kernel reads `own`, which is an input or the grad_outputs.
  at::ScalarType stored_type(const Launch& launch, at::TensorList own) const {
    const Call& call = launch.arguments.call;
    if (call.pass == Pass::kJvp) return launch.arguments.compute_type;
    if (launch.backend.mixes_formats) return launch.stored_together(own);
    Tensors all(call.variables.begin(), call.variables.begin() + rows_);
    if (call.pass == Pass::kBackward && output_ != Kind::kScalar)
      all.append(call.grad_outputs().begin(), call.grad_outputs().end());
    all.append(own.begin(), own.end());
    return launch.stored_together(all);
  }

  template <class T>
  RowProblem<T> problem(Launch& launch, const Grid& grid) const {
    const Arguments& arguments = launch.arguments;
    const bool space_only = arguments.flag("space_only");
    RowProblem<T> out{.op = index_,
                      .outer = grid.outer(),
                      .inner = grid.inner(),
                      .dim = arguments.tensor(0).size(-1) - time_columns(input_(0), space_only),
                      .space_only = space_only,
                      .curv = launch.scalar<T>(curv())};
    for (int k = 0; k < rows_; ++k) {
      const at::Tensor& rows = arguments.tensor(k);
      out.rows[k] =
          launch.source(rows, grid, stored_type(launch, rows), time_columns(input_(k), space_only));
    }
    if (has_param()) out.param = launch.scalar<T>(param(), grid);
    return out;
  }

  int index_;
  int rows_;
  Kind output_;
  bool is_loss_;
  Kind (*input_)(int);
};

}  // namespace

void add_row_operators(Operators& operators) {
  for (int index = 0; index < RowOps::kCount; ++index)
    RowOps::visit(index, [&](auto op) { operators.push_back(std::make_unique<RowOperator>(op)); });
}

}  // namespace lf
