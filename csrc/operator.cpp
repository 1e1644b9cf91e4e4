// Runs any Operator: checks, allocation, types, and the shapes of gradients.
#include "csrc/operator.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/zeros.h>

#include <numeric>
#include <unordered_map>

#include "csrc/launch.h"

namespace lf {
namespace {

at::IntArrayRef concrete(const c10::SymDimVector& sizes) {
  return C10_AS_INTARRAYREF_SLOW(c10::SymIntArrayRef(sizes));
}

Tensors with_result_types(Tensors results, const Outputs& outputs) {
  for (std::size_t k = 0; k < results.size(); ++k) {
    if (results[k].scalar_type() != outputs[k].dtype) results[k] = results[k].to(outputs[k].dtype);
  }
  return results;
}

// Setting up ATen's sum takes longer than a batch's few terms do.
at::Tensor summed_to_one(const Launch& launch, const at::Tensor& terms, at::IntArrayRef sizes) {
  constexpr int64_t kFew = 2048;
  if (!launch.backend.host_memory || terms.numel() > kFew || terms.scalar_type() != at::kFloat ||
      !terms.is_contiguous())
    return terms.sum().view(sizes);
  const float* data = terms.const_data_ptr<float>();
  at::Tensor sum = launch.empty(sizes, at::kFloat);
  *sum.mutable_data_ptr<float>() =
      static_cast<float>(std::accumulate(data, data + terms.numel(), 0.0));
  return sum;
}

// Sums over what was broadcast. A CPU scalar's gradient stays on the device; autograd moves it.
at::Tensor shaped_like(const Launch& launch, at::Tensor gradient, const at::Tensor& input) {
  if (gradient.sizes() != input.sizes()) {
    gradient = input.numel() == gradient.numel() ? gradient.view(input.sizes())
               : input.numel() == 1              ? summed_to_one(launch, gradient, input.sizes())
                                                 : at::sum_to(gradient, input.sizes());
  }
  if (gradient.dtype() == input.dtype()) return gradient;
  return launch.empty(input.sizes(), input.scalar_type()).copy_(gradient);
}

}  // namespace

const Operator& find_operator(std::string_view name) {
  static const auto kByName = [] {
    Operators operators;
    add_row_operators(operators);
    add_pair_operators(operators);
    add_contrast_operators(operators);
    add_hfm_operators(operators);
    add_rollout_operators(operators);
    add_flow_operators(operators);
    add_motion_operators(operators);
    std::unordered_map<std::string_view, std::unique_ptr<const Operator>> by_name;
    for (auto& op : operators) by_name[op->signature.name].swap(op);
    return by_name;
  }();
  const auto found = kByName.find(name);
  TORCH_CHECK_VALUE(found != kByName.end(), "lorentzflow has no op named '", name, "'");
  return *found->second;
}

Tensors run_kernel(const Call& call) {
  const Arguments arguments(call);
  const Outputs outputs = arguments.op.describe(arguments);
  Launch launch(arguments);
  Tensors results;
  results.reserve(outputs.size());
  for (const Output& output : outputs) {
    const at::ScalarType dtype = !at::isFloatingType(output.dtype) ? output.dtype
                                 : arguments.op.writes_halves()    ? launch.stored_as(output.dtype)
                                                                   : arguments.compute_type;
    results.push_back(launch.empty(concrete(output.sizes), dtype));
  }
  arguments.op.forward(launch, results);
  return with_result_types(std::move(results), outputs);
}

Tensors run_backward_kernel(const Call& call, const at::Tensor& upstream, at::TensorList saved,
                            int64_t wanted) {
  const Arguments arguments(call);
  Outputs outputs = arguments.op.describe(arguments);
  if (arguments.op.returns_pair() && !saved.empty()) {
    outputs[0].sizes.erase(outputs[0].sizes.begin());
    outputs.push_back(Output(outputs[0]));
  }
  bool matches = saved.size() + 1 == outputs.size();
  for (std::size_t k = 0; matches && k < outputs.size(); ++k) {
    const at::Tensor& given = k == 0 ? upstream : saved[k - 1];
    const bool of_total = k == 0 && given.dim() == 0 && arguments.op.returns_terms();
    matches = (of_total || given.sizes() == concrete(outputs[k].sizes)) &&
              given.device() == arguments.device &&
              (given.scalar_type() == outputs[k].dtype ||
               (given.is_floating_point() && at::isFloatingType(outputs[k].dtype)));
  }
  LF_REQUIRE(ValueError, arguments, matches,
             "the gradient or saved tensors do not fit its outputs");

  Launch launch(arguments, wanted);
  Tensors gradients(call.inputs.size());
  const auto is_empty = [](const at::Tensor& tensor) { return tensor.numel() == 0; };
  if (!is_empty(upstream) && std::none_of(call.inputs.begin(), call.inputs.end(), is_empty)) {
    arguments.op.backward(launch, upstream, saved, gradients);
  }
  for (std::size_t k = 0; k < gradients.size(); ++k) {
    if (!launch.wants(static_cast<int>(k))) continue;
    const at::Tensor& input = call.inputs[k];
    gradients[k] = gradients[k].defined()
                       ? shaped_like(launch, std::move(gradients[k]), input)
                       : at::zeros(input.sizes(), input.options().device(arguments.device));
  }
  return gradients;
}

Tensors run_composite(const Call& call) {
  const Arguments arguments(call);
  const Outputs outputs = arguments.op.describe(arguments);
  return with_result_types(arguments.op.composite(arguments), outputs);
}

}  // namespace lf
