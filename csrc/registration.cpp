// Registers every Operator with PyTorch through two ops, lorentzflow::forward and ::backward.
//
// The Autograd kernels choose between the fused kernels and the composite. The choice cannot be
// made any earlier: above them, functorch's wrappers hide a forward gradient, and it would be lost.
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "csrc/launch.h"

namespace lf {
namespace {

// The C++ signatures of the two ops, for a kernel that takes a Call.
template <auto Kernel>
Tensors as_forward(std::string_view op, at::TensorList inputs, at::ArrayRef<double> numbers,
                   at::IntArrayRef settings) {
  return Kernel(Call{op, inputs, numbers, settings});
}

template <auto Kernel>
Tensors as_backward(std::string_view op, at::TensorList inputs, at::ArrayRef<double> numbers,
                    at::IntArrayRef settings, const at::Tensor& upstream, at::TensorList saved,
                    int64_t wanted) {
  return Kernel(Call{op, inputs, numbers, settings}, upstream, saved, wanted);
}

// The backward op returns only the gradients that are wanted.
Tensors wanted_of(at::TensorList tensors, int64_t wanted) {
  Tensors out;
  out.reserve(tensors.size());
  for (std::size_t k = 0; k < std::min<std::size_t>(tensors.size(), 63); ++k) {
    if ((wanted >> k & 1) != 0) out.push_back(tensors[k]);
  }
  return out;
}

Tensors backward_kernel(const Call& call, const at::Tensor& upstream, at::TensorList saved,
                        int64_t wanted) {
  return wanted_of(run_backward_kernel(call, upstream, saved, wanted), wanted);
}

Tensors dispatch_backward(const Call& call, const at::Tensor& upstream, at::TensorList saved,
                          int64_t wanted) {
  static const auto kOp = c10::Dispatcher::singleton()
                              .findSchemaOrThrow("lorentzflow::backward", "")
                              .typed<decltype(as_backward<backward_kernel>)>();
  return kOp.call(call.op, call.inputs, call.numbers, call.settings, upstream, saved, wanted);
}

Tensors forward_meta(const Call& call) {
  const Arguments arguments(call);
  Tensors out;
  for (const Output& output : arguments.op.describe(arguments)) {
    out.push_back(at::empty_symint(output.sizes, at::device(at::kMeta).dtype(output.dtype)));
  }
  return out;
}

Tensors backward_meta(const Call& call, const at::Tensor& /*upstream*/, at::TensorList /*saved*/,
                      int64_t wanted) {
  Tensors out = wanted_of(call.inputs, wanted);
  for (at::Tensor& tensor : out) tensor = at::empty_symint(tensor.sym_sizes(), tensor.options());
  return out;
}

// The gradient of the second of a pair, if it comes apart.
at::TensorList second_upstream(const Call& call, at::TensorList saved) {
  return !saved.empty() && find_operator(call.op).returns_pair() ? saved : at::TensorList();
}

Tensors backward_composite(const Call& call, const at::Tensor& given, at::TensorList saved,
                           int64_t wanted) {
  const at::Tensor upstream =
      second_upstream(call, saved).empty() ? given : at::stack({given, saved[0]});
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode record(true);
  // Aliases keep apart two inputs that are one tensor, or of which one derives from the other.
  Tensors inputs;
  for (const at::Tensor& input : call.inputs) inputs.push_back(input.alias());
  const Tensors variables = wanted_of(inputs, wanted);
  at::Tensor result = run_composite({call.op, inputs, call.numbers, call.settings})[0];
  if (upstream.dim() == 0 && find_operator(call.op).returns_terms()) result = result[0];
  // Tracers call in with the GIL held, which the engine refuses.
  std::optional<pybind11::gil_scoped_release> unlocked;
  if (PyGILState_Check() != 0) unlocked.emplace();
  Tensors gradients = torch::autograd::grad({result}, variables, {upstream}, create_graph,
                                            create_graph, /*allow_unused=*/true);
  for (std::size_t k = 0; k < gradients.size(); ++k) {
    if (!gradients[k].defined()) gradients[k] = at::zeros_like(variables[k]);
  }
  return gradients;
}

bool has_tangent(const at::Tensor& tensor) { return tensor._fw_grad(0).defined(); }

bool records_gradient(at::TensorList tensors) {
  return at::GradMode::is_enabled() &&
         std::any_of(tensors.begin(), tensors.end(),
                     [](const at::Tensor& tensor) { return tensor.requires_grad(); });
}

bool needs_composite(at::TensorList inputs) {
  constexpr c10::DispatchKeySet kFunctorch({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                            c10::DispatchKey::FuncTorchDynamicLayerBackMode});
  if (inputs.empty()) return false;
  const at::Device device = inputs[0].device();
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(kFunctorch) ||
         std::any_of(inputs.begin(), inputs.end(), has_tangent) || composite_forced() ||
         !(device.is_cpu() || device.is_cuda() || device.is_meta());
}

struct Fused : torch::autograd::Function<Fused> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming)

  // Only the result is an output to autograd; `outputs` gets them all.
  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList inputs,
                            const Call& call, Tensors* outputs) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    *outputs = dispatch(call);
    Tensors saved;
    saved.reserve(inputs.size() + outputs->size());
    saved.assign(inputs.begin(), inputs.end());
    saved.insert(saved.end(), outputs->begin() + 1, outputs->end());
    context->set_materialize_grads(false);
    context->save_for_backward(std::move(saved));
    context->saved_data["op"] = call.op;
    context->saved_data["numbers"] = call.numbers;
    context->saved_data["settings"] = call.settings;
    return outputs->front();
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& upstream) {
    auto& fields = context->saved_data;
    Tensors saved = context->get_saved_variables();
    saved.insert(saved.end(), upstream.begin() + 1, upstream.end());
    const at::DimVector settings = fields["settings"].toDimVector();
    const std::string_view op = fields["op"].toStringView();
    const std::size_t count = find_operator(op).signature.inputs(settings[0]);
    Tensors gradients(count + 2);  // the last two are for `call` and `outputs`
    if (!upstream[0].defined()) return gradients;

    int64_t wanted = 0;
    for (std::size_t k = 0; k < count; ++k) wanted |= int64_t{context->needs_input_grad(k)} << k;
    const std::vector<double> numbers = fields["numbers"].toDoubleVector();
    const at::TensorList all(saved);
    Tensors found = dispatch_backward({op, all.slice(0, count), numbers, settings}, upstream[0],
                                      all.slice(count), wanted);
    for (std::size_t k = 0, next = 0; k < count; ++k) {
      if ((wanted >> k & 1) != 0) gradients[k] = std::move(found[next++]);
    }
    return gradients;
  }
};

// What `unbind` returns could not be changed in place.
Tensors taken_apart(const at::Tensor& stack) {
  Tensors parts(stack.size(0));
  for (std::size_t k = 0; k < parts.size(); ++k) parts[k] = stack[static_cast<int64_t>(k)];
  return parts;
}

// For terms or a pair. Indexing a result would cost a node, and launches to gather its gradient.
struct FusedTerms : torch::autograd::Function<FusedTerms> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming)

  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList inputs,
                         const Call& call, Tensors* outputs) {
    const at::AutoDispatchBelowADInplaceOrView untracked_views;
    return taken_apart(Fused::forward(context, inputs, call, outputs));
  }

  static Tensors backward(torch::autograd::AutogradContext* context, Tensors upstream) {
    const auto is_given = [](const at::Tensor& given) { return given.defined(); };
    const bool is_pair = upstream.size() == 2;
    const auto term = std::find_if(upstream.begin() + (is_pair ? 0 : 1), upstream.end(), is_given);
    if (term == upstream.end()) return Fused::backward(context, {upstream[0]});
    for (at::Tensor& given : upstream) {
      if (!given.defined()) given = at::zeros_like(*term);
    }
    return Fused::backward(context, is_pair ? upstream : Tensors{at::stack(upstream)});
  }
};

Tensors record_terms(const Call& call) {
  Tensors outputs;
  return FusedTerms::apply(call.inputs, call, &outputs);
}

Tensors forward_autograd(const Call& call) {
  if (needs_composite(call.inputs)) return run_composite(call);
  if (records_gradient(call.inputs)) {
    Tensors outputs;
    at::Tensor result = Fused::apply(call.inputs, call, &outputs);
    outputs[0] = std::move(result);
    return outputs;
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return dispatch(call);
}

Tensors backward_autograd(const Call& call, const at::Tensor& upstream, at::TensorList saved,
                          int64_t wanted) {
  const auto is_traced = [](at::TensorList tensors) {
    return records_gradient(tensors) || std::any_of(tensors.begin(), tensors.end(), has_tangent);
  };
  if (needs_composite(call.inputs) || records_gradient(call.inputs) || is_traced(upstream) ||
      is_traced(second_upstream(call, saved))) {
    return backward_composite(call, upstream, saved, wanted);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return dispatch_backward(call, upstream, saved, wanted);
}

// Under autocast every result is at least float32.
template <auto Next>
Tensors with_autocast(const Call& call) {
  if (call.inputs.empty() || call.settings.empty()) return Next(call);
  const at::DeviceType device = call.inputs[0].device().type();
  if (!at::autocast::is_autocast_available(device) || !at::autocast::is_autocast_enabled(device)) {
    return Next(call);
  }
  std::vector<int64_t> settings = call.settings.vec();
  settings[0] |= kAutocast;
  return Next(Call{call.op, call.inputs, call.numbers, settings});
}

Tensors past_autocast(const Call& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return dispatch(call);
}

template <auto Forward, auto Backward>
void implement(torch::Library& library, c10::DispatchKey key) {
  library.impl("forward", torch::dispatch(key, TORCH_FN(as_forward<Forward>)));
  library.impl("backward", torch::dispatch(key, TORCH_FN(as_backward<Backward>)));
}

}  // namespace

Tensors dispatch(const Call& call) {
  static const auto kOp = c10::Dispatcher::singleton()
                              .findSchemaOrThrow("lorentzflow::forward", "")
                              .typed<decltype(as_forward<run_kernel>)>();
  return kOp.call(call.op, call.inputs, call.numbers, call.settings);
}

Tensors dispatch_terms(const Call& call) {
  if (!needs_composite(call.inputs) && records_gradient(call.inputs))
    return with_autocast<record_terms>(call);
  return taken_apart(dispatch(call)[0]);
}

TORCH_LIBRARY(lorentzflow, library) {
  using Key = c10::DispatchKey;
  library.def("forward(str op, Tensor[] inputs, float[] numbers, int[] settings) -> Tensor[]",
              {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  library.def(
      "backward(str op, Tensor[] inputs, float[] numbers, int[] settings, Tensor upstream, "
      "Tensor[] saved, int wanted) -> Tensor[]",
      {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});

  implement<run_kernel, backward_kernel>(library, Key::CPU);
  implement<run_kernel, backward_kernel>(library, Key::CUDA);
  implement<forward_meta, backward_meta>(library, Key::Meta);
  implement<forward_autograd, backward_autograd>(library, Key::Autograd);
  // vmap comes before autocast in the dispatcher's order.
  for (const Key key : {Key::CompositeExplicitAutograd, Key::FuncTorchBatched, Key::Batched}) {
    implement<with_autocast<run_composite>, backward_composite>(library, key);
  }
  for (const Key key : {Key::AutocastCPU, Key::AutocastCUDA}) {
    library.impl("forward",
                 torch::dispatch(key, TORCH_FN(as_forward<with_autocast<past_autocast>>)));
  }
}

}  // namespace lf
