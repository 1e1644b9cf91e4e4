#include "csrc/dispatch/vmap.h"

#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>
#include <pybind11/pybind11.h>

#include "csrc/runtime/arguments.h"
#include "csrc/runtime/passes.h"

namespace lf {
namespace {

Tensors one_by_one(Call call, const Level& level) {
  const int64_t size = level.size.guard_int(__FILE__, __LINE__);
  if (size == 0) {
    Tensors outputs = run_meta(call);
    for (at::Tensor& output : outputs) {
      if (output.defined())
        output = at::empty_like(level.in_front(output), call.variables[0].device());
    }
    return outputs;
  }
  std::vector<Tensors> entries(size);
  call.for_each_tensor([&](const at::Tensor& tensor) {
    const std::vector<at::Tensor> parts =
        level.maps(tensor) ? level.unwrap(tensor).unbind() : std::vector(size, tensor);
    for (int64_t entry = 0; entry < size; ++entry) entries[entry].push_back(parts[entry]);
  });
  std::vector<Tensors> outputs;
  for (const Tensors& entry : entries) {
    const at::Tensor* next = entry.begin();
    call.for_each_tensor([&](at::Tensor& tensor) { tensor = *next++; });
    const Tensors found = dispatch(call);
    outputs.resize(found.size());
    for (std::size_t k = 0; k < found.size(); ++k) outputs[k].push_back(found[k]);
  }
  Tensors stacked;
  for (const Tensors& parts : outputs)
    stacked.push_back(parts[0].defined() ? at::stack(parts) : at::Tensor());
  return stacked;
}

// Whether each entry has its own value, direction or gradient of this input.
bool varies(const Call& call, std::size_t input, const Level& level) {
  bool any = call.output_mask[input] || level.maps(call.variables[input]);
  for (std::size_t k = input; k < call.directions.size(); k += call.variables.size())
    any |= level.maps(call.directions[k]);
  return any;
}

Tensors all_at_once(const Arguments& arguments, const Outputs& described, const Level& level) {
  const Call& call = arguments.call;
  const std::vector<Input>& inputs = call.op->inputs;
  int64_t batch_dims = 0;
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    if (inputs[k].core_dims > 0 && arguments.has(k))
      batch_dims = std::max(batch_dims, arguments.tensor(k).dim() - inputs[k].core_dims);
  }
  Call whole = call;
  for (std::size_t k = 0; k < call.variables.size(); ++k) {
    const bool is_input = k < inputs.size();
    // The first input always gets the dimension, so that the results do.
    if (is_input && k > 0 && !varies(call, k, level)) continue;
    const auto widen = [&](at::Tensor& tensor) {
      if (!tensor.defined()) return;
      tensor = level.in_front(tensor.device() == arguments.device ? tensor
                                                                  : tensor.to(arguments.device));
      while (is_input && tensor.dim() <= batch_dims + inputs[k].core_dims)
        tensor = tensor.unsqueeze(1);
    };
    widen(whole.variables[k]);
    for (std::size_t at = k; at < call.directions.size(); at += call.variables.size())
      widen(whole.directions[at]);
  }
  for (at::Tensor& tensor : whole.saved) tensor = level.in_front(tensor);

  Tensors outputs = dispatch(whole);
  for (std::size_t k = 0; k < outputs.size(); ++k) {
    const std::size_t variable = call.first_output() + k;
    if (!outputs[k].defined()) continue;
    if (variable < inputs.size()) {
      while (outputs[k].dim() > call.variables[variable].dim() + 1)
        outputs[k] = outputs[k].squeeze(1);
    } else if (const at::ScalarType dtype = described[variable - inputs.size()].dtype;
               outputs[k].scalar_type() != dtype) {
      outputs[k] = outputs[k].to(dtype);  // a 0-dim scalar takes no part in type promotion
    }
  }
  return outputs;
}

}  // namespace

Tensors map_over(Call& call, Level level) {
  bool any = false;
  call.for_each_tensor([&](const at::Tensor& tensor) {
    if (!level.maps(tensor)) return;
    level.size = level.unwrap(tensor).sym_size(0);
    any = true;
  });
  if (!any) return dispatch(call);

  if (call.pass == Pass::kForward) follow_autocast(call);  // its key comes after this one
  const Arguments arguments(call);
  const Outputs described = call.op->describe(arguments);
  bool broadcasts = call.op->broadcasts(arguments);
  for (std::size_t k = 0; k < call.inputs().size(); ++k)
    broadcasts &= call.op->inputs[k].core_dims > 0 || !varies(call, k, level);
  Tensors outputs = broadcasts ? all_at_once(arguments, described, level) : one_by_one(call, level);
  for (at::Tensor& output : outputs) {
    if (output.defined()) output = level.wrap(output);
  }
  return outputs;
}

Tensors vmap_kernel(Call& call, c10::DispatchKeySet /*keys*/) {
  namespace functorch = at::functorch;
  const c10::impl::ExcludeDispatchKeyGuard next_level(c10::DispatchKey::FuncTorchBatched);
  // The C++ header that has this needs another, which torch's wheels leave out.
  const auto id = [] {
    const pybind11::gil_scoped_acquire gil;
    return pybind11::module_::import("torch._C._functorch").attr("current_level")().cast<int64_t>();
  }();
  const auto unwrap = [id](const at::Tensor& tensor) {
    const functorch::BatchedTensorImpl* batched = functorch::maybeGetBatchedImpl(tensor);
    if (!batched || batched->level() != id) return at::Tensor();
    return batched->bdim() == 0 ? batched->value() : batched->value().movedim(batched->bdim(), 0);
  };
  const auto wrap = [id](const at::Tensor& tensor) {
    return functorch::makeBatched(tensor, 0, id);
  };
  return map_over(call, {unwrap, wrap});
}

}  // namespace lf
