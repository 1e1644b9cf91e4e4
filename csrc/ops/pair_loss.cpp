#include "csrc/ops/pair_loss.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>

namespace lf {

void check_per_row(const Arguments& arguments, std::size_t input, PairInput side,
                   const char* noun) {
  c10::SymDimVector rows = describe_rows(arguments);
  rows.back() = arguments.tensor(side).sym_size(-2);
  const at::Tensor& given = arguments.tensor(input);
  LF_REQUIRE(ValueError, arguments,
             given.dim() > 0 && given.sym_size(-1) == rows.back() &&
                 at::is_expandable_to(given.sym_sizes(), rows),
             arguments.name(input), " must have one ", noun, " per row of ", arguments.name(side),
             ", shape ", c10::SymIntArrayRef(rows), ", got shape ", given.sym_sizes());
}

void IdInputs::check(const Arguments& arguments) const {
  LF_REQUIRE(ValueError, arguments, arguments.has(first) == arguments.has(first + 1),
             arguments.name(first), " and ", arguments.name(first + 1), " must be given together");
  if (!given(arguments)) return;
  for (const PairInput side : {kX, kY}) check_per_row(arguments, first + side, side, "id");
}

PairIds IdInputs::for_kernels(Launch& launch, const PairLayout& layout) const {
  if (!given(launch.arguments)) return {};
  const auto ids_of = [&](PairInput side) {
    at::DimVector rows = layout.shape(side);
    rows.pop_back();
    const at::Tensor& ids = launch.arguments.tensor(first + side);
    const bool whole = ids.numel() == c10::multiply_integers(rows);
    return launch.contiguous<int64_t>(whole ? ids : ids.expand(rows));
  };
  return {ids_of(kX), ids_of(kY)};
}

at::Tensor IdInputs::equal(const Arguments& arguments, PairInput side,
                           const std::optional<Rows>& rows) const {
  const at::Tensor own = arguments.tensor(first + side).to(at::kLong);
  const at::Tensor other = arguments.tensor(first + 1 - side).to(at::kLong);
  return (rows ? rows->of(own, -1) : own).unsqueeze(-1) == other.unsqueeze(-2);
}

template <class F>
void PairLoss::for_each_unit_grad(const F& body) const {
  std::size_t place = 0;
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    if (inputs[k].role != Role::kIntegers) body(k, std::string(inputs[k].name) + "_grad", place++);
  }
}

void PairLoss::expect_backward(Call& call) const {
  for_each_unit_grad([&](std::size_t input, const std::string& option, std::size_t /*place*/) {
    if (call.variables[input].defined() && call.variables[input].requires_grad())
      call.option(option) = true;
  });
}

void PairLoss::describe_unit_grads(const Arguments& arguments, const Output& unused, bool taken,
                                   Outputs& outputs) const {
  for_each_unit_grad([&](std::size_t input, const std::string& option, std::size_t /*place*/) {
    outputs.push_back(unused);
    if (taken && arguments.has(input) && arguments.flag(option))
      outputs.back().sizes = c10::SymDimVector(arguments.tensor(input).sym_sizes());
  });
}

void PairLoss::backward(Launch& launch, Tensors& grads) const {
  const Arguments& arguments = launch.arguments;
  for_each_unit_grad([&](std::size_t input, const std::string& option, std::size_t place) {
    if (!launch.needs_grad(input)) return;
    const at::Tensor& unit = arguments.call.saved[saved.size() - 2 - scalar_count + place];
    LF_REQUIRE(
        ValueError, arguments, unit.defined() && unit.sizes() == arguments.tensor(input).sizes(),
        "the saved tensors do not fit: this gradient needs a forward call with ", option, "=True");
    grads[input] = (unit * arguments.grad_output()).contiguous();
  });
}

}  // namespace lf
