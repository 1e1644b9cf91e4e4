// Every row op of kernels/math/row_ops.h as an Operator. Its one setting is `space_only`.
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "csrc/launch.h"
#include "csrc/wide.h"
#include "kernels/math/row_ops.h"
#include "kernels/math/row_steps.h"

namespace lf {
namespace {

constexpr std::size_t kCurv = 0;
constexpr std::size_t kParam = 1;

// The three passes of row_steps.h, each sum a PyTorch op.
template <class Op>
at::Tensor composite_of(const Arguments& arguments) {
  using Pass = SecondPass<Op, false>;
  const bool space_only = arguments.setting(0) != 0;
  const auto summed = [](const Wide& terms) { return Wide(terms.tensor().sum(-1, true)); };
  Frame<Wide, Op::kRows> frame;
  frame.curv = Wide(arguments.wide_scalar(kCurv));
  if (Op::kHasParam) frame.param = Wide(arguments.wide_scalar(kParam));

  Wide basis[Op::kRows];
  Wide dots[Op::kRows];
  for (int k = 0; k < Op::kRows; ++k) {
    const at::Tensor& rows = arguments.tensor(k);
    basis[k] = Wide(wide_space(rows, time_columns(Op::input(k), space_only)));
    dots[k] = summed(basis[0] * basis[k]);
    if (Op::input(k) == Kind::kAmbient) frame.time[k] = Wide(rows.slice(-1, 0, 1).to(at::kDouble));
  }
  set_shifts<Op>(frame, dots);
  to_basis<Op::kRows>(basis, frame.shift);
  Wide sums[Pass::kSums + 1];
  Pass::accumulate(basis, sums);
  for (int k = 0; k < Pass::kSums; ++k) sums[k] = summed(sums[k]);
  Pass::set_gram(frame, sums);

  const auto result = Op::apply(frame);
  if constexpr (Op::kOutput == Kind::kScalar) {
    return result.tensor().squeeze(-1);
  } else {
    at::Tensor space = weighted_sum<Op::kRows>(result.space.weight, basis).tensor();
    if (time_columns(Op::kOutput, space_only) == 0) return space;
    return at::cat({result.time.tensor(space.device()).expand_as(space.narrow(-1, 0, 1)), space},
                   -1);
  }
}

template <class Op>
Signature signature_of() {
  Signature signature{Op::kName, {}, {{"curv", Role::kPositive}}, 1};
  for (int k = 0; k < Op::kRows; ++k)
    signature.tensors.push_back({Op::kArguments[k], Role::kValues});
  if constexpr (Op::kHasParam) {
    signature.scalars.push_back(
        {Op::kArguments[Op::kRows], Op::kParamPerRow ? Role::kPerRow : Role::kNonNegative});
  }
  return signature;
}

// Allocates the gradient of an input that is broadcast so widely that a sum for each thread takes
// less room than its terms.
Summed summed_gradient(Launch& launch, Tensors& gradients, int input, const Grid& grid) {
  const at::Tensor& of = launch.arguments.tensor(input);
  if (!launch.wants(input) || !launch.backend.sums_broadcasts) return {};
  const int64_t copies = grid.outer() * grid.inner() * of.size(-1) / of.numel();
  if (copies < 4 * int64_t{launch.threads()}) return {};
  at::Tensor gradient = launch.empty(of.sizes(), launch.arguments.compute_type);
  const auto strides = grid.strides(gradient, 1);
  if (!strides) return {};
  gradients[input] = std::move(gradient);
  return {of.numel(), of.size(-1), strides->first, strides->second};
}

class RowOperator : public Operator {
 public:
  template <class Op>
  RowOperator(Op /*op*/, int index)
      : Operator(signature_of<Op>()),
        index_(index),
        rows_(Op::kRows),
        output_(Op::kOutput),
        per_row_(Op::kParamPerRow),
        input_(Op::input),
        composite_(composite_of<Op>) {}

  Outputs describe(const Arguments& arguments) const override {
    Output out{{}, arguments.result_type};
    c10::SymInt dim;
    for (int k = 0; k < rows_; ++k) {
      LF_REQUIRE(ValueError, arguments, input_(k) != Kind::kAmbient || arguments.setting(0) == 0,
                 arguments.name(k), " needs its time column");
      dim = arguments.space_dim(k, time_of(arguments, input_(k)));
      arguments.broadcast(out.sizes, arguments.name(k), arguments.tensor(k), 1);
    }
    if (const at::Tensor* param = per_row_param(arguments)) {
      arguments.broadcast(out.sizes, signature.scalars[kParam].name, *param, 1);
    }
    if (output_ != Kind::kScalar) out.sizes.push_back(dim + time_of(arguments, output_));
    // Losses are at least float32.
    if (signature.name.ends_with("_loss")) out.dtype = arguments.compute_type;
    return {std::move(out)};
  }

  bool writes_halves() const override { return true; }

  void forward(Launch& launch, Tensors& outputs) const override {
    if (outputs[0].numel() == 0) return;
    const Grid grid = grid_for(launch.arguments, outputs[0]);
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      kernels.rows(launch, problem<T>(launch, grid), destination(outputs[0]));
    });
  }

  void backward(Launch& launch, const at::Tensor& upstream, at::TensorList /*saved*/,
                Tensors& gradients) const override {
    backward_from(launch, upstream, gradients);
  }

  Tensors composite(const Arguments& arguments) const override { return {composite_(arguments)}; }

 protected:
  // With the gradient of each result.
  void backward_from(Launch& launch, at::TensorList upstream, Tensors& gradients) const {
    const Arguments& arguments = launch.arguments;
    const Grid grid = grid_for(arguments, upstream[0]);
    const at::DimVector per_row = with_trailing(grid.shape, 1);
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      RowGradients<T> grads;
      for (std::size_t k = 0; k < upstream.size(); ++k) {
        grads.upstream[k] =
            launch.source(upstream[k], grid, time_of(arguments, output_), output_ != Kind::kScalar);
      }
      for (int k = 0; k < rows_; ++k) {
        grads.summed[k] = summed_gradient(launch, gradients, k, grid);
        grads.rows[k] = grads.summed[k].size > 0 ? destination(gradients[k])
                                                 : launch.row_gradient(gradients, k, grid);
      }
      grads.curv = launch.gradient<T>(gradients, arguments.scalar_input(kCurv), per_row);
      grads.param = launch.gradient<T>(gradients, arguments.scalar_input(kParam), per_row);
      kernels.rows_backward(launch, problem<T>(launch, grid), grads);
    });
  }

 private:
  static int time_of(const Arguments& arguments, Kind kind) {
    return time_columns(kind, arguments.setting(0) != 0);
  }
  const at::Tensor* per_row_param(const Arguments& arguments) const {
    return per_row_ ? arguments.scalar_tensor(kParam) : nullptr;
  }

  // The first split of the result's leading dimensions that needs no copy, if there is one.
  Grid grid_for(const Arguments& arguments, const at::Tensor& result) const {
    Grid grid{result.sizes().slice(0, result.dim() - (output_ != Kind::kScalar))};
    if (grid.shape.size() < 2) return grid;
    const auto fits = [&](const at::Tensor& input) { return grid.strides(input, 1).has_value(); };
    for (; grid.split < grid.shape.size(); ++grid.split) {
      if (std::all_of(arguments.call.inputs.begin(), arguments.call.inputs.end(), fits))
        return grid;
    }
    return {grid.shape};
  }

  template <class T>
  RowProblem<T> problem(Launch& launch, const Grid& grid) const {
    const Arguments& arguments = launch.arguments;
    RowProblem<T> out;
    out.op = index_;
    out.outer = grid.outer();
    out.inner = grid.inner();
    out.dim = arguments.tensor(0).size(-1) - time_of(arguments, input_(0));
    out.space_only = arguments.setting(0) != 0;
    for (int k = 0; k < rows_; ++k) {
      out.rows[k] = launch.source(arguments.tensor(k), grid, time_of(arguments, input_(k)));
    }
    out.curv = launch.scalar<T>(kCurv);
    if (signature.scalars.size() > kParam) out.param = launch.scalar<T>(kParam, grid);
    return out;
  }

  int index_;
  int rows_;
  Kind output_;
  bool per_row_;
  Kind (*input_)(int);
  at::Tensor (*composite_)(const Arguments&);
};

class StackedOperator final : public RowOperator {
 public:
  template <class Op>
  StackedOperator(Op op, int index) : RowOperator(op, index), parts_(Op::kParts) {}

  Outputs describe(const Arguments& arguments) const override {
    Outputs outputs = RowOperator::describe(arguments);
    outputs[0].sizes.insert(outputs[0].sizes.begin(), 2);
    return outputs;
  }

  // The kernel writes the second half after the first.
  void forward(Launch& launch, Tensors& outputs) const override {
    Tensors first{outputs[0][0]};
    RowOperator::forward(launch, first);
  }

  bool returns_pair() const override { return true; }

  void backward(Launch& launch, const at::Tensor& upstream, at::TensorList saved,
                Tensors& gradients) const override {
    if (saved.empty()) return backward_from(launch, {upstream[0], upstream[1]}, gradients);
    backward_from(launch, {upstream, saved[0].to(upstream.scalar_type())}, gradients);
  }

  Tensors composite(const Arguments& arguments) const override {
    return {
        at::stack({run_composite(part(arguments, 0))[0], run_composite(part(arguments, 1))[0]})};
  }

 private:
  Call part(const Arguments& arguments, int index) const {
    Call call = arguments.call;
    call.op = parts_[index];
    return call;
  }

  const char* const* parts_;
};

}  // namespace

void add_row_operators(Operators& operators) {
  for (int index = 0; index < RowOps::kCount; ++index) {
    RowOps::visit(index, [&]<class Op>(Op op) {
      using Registered = std::conditional_t<Op::kResults == 1, RowOperator, StackedOperator>;
      operators.push_back(std::make_unique<Registered>(op, index));
    });
  }
}

}  // namespace lf
