#include "csrc/composite/higher_order.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorOperators.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/autograd.h>

namespace lf::composite {
namespace {

// Σ a[k]·b[k], over those that are defined.
at::Tensor dot(at::TensorList a, at::TensorList b) {
  at::Tensor sum;
  for (std::size_t k = 0; k < a.size(); ++k) {
    if (!a[k].defined() || !b[k].defined()) continue;
    const at::Tensor product = (a[k] * b[k]).sum();
    sum = sum.defined() ? sum + product : product;
  }
  return sum;
}

Tensors gradient(const at::Tensor& scalar, const Tensors& leaves, VariableMask mask,
                 bool create_graph) {
  Tensors out(leaves.size());
  if (!scalar.defined() || !scalar.requires_grad() || mask.none()) return out;
  std::vector<at::Tensor> chosen;
  for (std::size_t k = 0; k < leaves.size(); ++k) {
    if (mask[k]) chosen.push_back(leaves[k]);
  }
  std::vector<at::Tensor> found = torch::autograd::grad({scalar}, chosen, {}, create_graph,
                                                        create_graph, /*allow_unused=*/true);
  for (std::size_t k = 0, next = 0; k < leaves.size(); ++k) {
    if (mask[k]) out[k] = std::move(found[next++]);
  }
  return out;
}

Tensors differentiate(Call part, const Term& term) {
  const std::size_t width = part.variables.size();
  std::vector<VariableMask> moved(part.order());
  VariableMask is_leaf;
  for (std::size_t k = 0; k < part.directions.size() + width; ++k) {
    at::Tensor& tensor = k < width ? part.variables[k] : part.directions[k - width];
    if (!tensor.defined()) continue;
    // The copy has no history, and is no inference tensor.
    tensor = term.slice(k % width, tensor.tensor_data())
                 .to(tensor.is_floating_point() ? at::kDouble : at::kLong, false, /*copy=*/true);
    if (k >= width) moved[k / width - 1][k % width] = true;
    is_leaf[k % width] = k >= width || (part.output_mask[k] && tensor.is_floating_point());
  }
  for (std::size_t k = 0; k < width; ++k) {
    if (is_leaf[k]) part.variables[k].set_requires_grad(true);
  }

  at::Tensor scalar = term.value(Arguments(part));
  for (std::size_t k = 0; k < moved.size(); ++k) {
    scalar = dot(gradient(scalar, part.variables, moved[k], true),
                 at::TensorList(part.directions).slice(k * width, width));
  }
  return gradient(scalar, part.variables, part.output_mask & is_leaf, false);
}

}  // namespace

at::Tensor weighted_results(const Arguments& arguments) {
  return dot(arguments.call.grad_outputs(), arguments.call.op->composite(arguments));
}

void add_higher_order(const Call& call, const std::vector<Term>& terms, const Tensors& sums) {
  // Tracers call in with the GIL held, which the engine refuses.
  std::optional<pybind11::gil_scoped_release> unlocked;
  if (PyGILState_Check() != 0) unlocked.emplace();
  // The caller's hooks, such as those of a checkpoint, are not meant for these graphs.
  const auto restore_hooks =
      c10::make_scope_exit([hooks = at::SavedTensorDefaultHooks::get_tls_state()] {
        at::SavedTensorDefaultHooks::set_tls_state(hooks);
      });
  at::SavedTensorDefaultHooks::set_tls_state({});
  for (const Term& term : terms) {
    const Tensors found = [&] {
      // This runs below autograd. The guard turns that on again, and restores every key.
      const c10::InferenceMode with_autograd(false);
      c10::impl::tls_set_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView, false);
      return differentiate(call, term);
    }();
    for (std::size_t k = 0; k < sums.size(); ++k) {
      if (found[k].defined()) term.slice(k, sums[k]).add_(found[k]);
    }
  }
}

}  // namespace lf::composite
