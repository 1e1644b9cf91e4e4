// One call of an op or of one of its derivatives, and its form on the dispatcher's stack.
//
// An op f has the variables z = (inputs, grad_outputs) and the scalar φ(z) = Σ
// grad_output·f(inputs). Every derivative of f is a part of ∇φ, after φ has been differentiated
// along some directions:
//
//   pass          op                  directions   part of the gradient
//   kForward      dist                none         grad_outputs: the results themselves
//   kBackward     dist_backward       none         inputs
//   kJvp          dist_jvp            one          grad_outputs
//   kHigherOrder  dist_higher_order   any number   any
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <bitset>

#include "csrc/dispatch/operator.h"

namespace lf {

enum class Pass { kForward, kBackward, kJvp, kHigherOrder };

using VariableMask = std::bitset<16>;

struct Call {
  Call(const Operator& op, Pass pass) : op(&op), pass(pass), variables(op.variables()) {}

  const Operator* op;
  Pass pass;
  Tensors variables;
  Tensors directions;                          // (order, variables)
  Tensors saved;                               // by the forward pass
  c10::SmallVector<c10::IValue, 4> constants;  // each scalar's float, then the options
  VariableMask output_mask;

  std::size_t order() const { return directions.size() / variables.size(); }
  at::TensorList inputs() const { return {variables.data(), op->inputs.size()}; }
  at::TensorList grad_outputs() const { return at::TensorList(variables).slice(op->inputs.size()); }
  VariableMask inputs_mask() const { return (1U << op->inputs.size()) - 1; }
  VariableMask grad_outputs_mask() const {
    return ((1U << variables.size()) - 1) ^ inputs_mask().to_ulong();
  }
  // The outputs of a derivative belong to the variables from first_output() to end_output().
  std::size_t first_output() const;
  std::size_t end_output() const;

  const c10::IValue& option(std::string_view name) const { return constants[option_index(name)]; }
  c10::IValue& option(std::string_view name) { return constants[option_index(name)]; }

  template <class F>
  void for_each_tensor(const F& body) {
    for (Tensors* list : {&variables, &directions, &saved}) {
      for (at::Tensor& tensor : *list) body(tensor);
    }
  }

 private:
  std::size_t option_index(std::string_view name) const;
};

bool has_pass(const Operator& op, Pass pass);
std::string name_of(const Operator& op, Pass pass);
std::string schema_of(const Operator& op, Pass pass);
const c10::OperatorHandle& handle_of(const Operator& op, Pass pass);

// A forward call with no inputs yet, and the default of each option.
Call default_call(const Operator& op);
Call pop_call(const Operator& op, Pass pass, torch::jit::Stack& stack);
// Through the dispatcher; with `keys`, on from those.
Tensors dispatch(const Call& call, std::optional<c10::DispatchKeySet> keys = {});

// The kernels for PyTorch's transforms, and what they share.
Tensors autograd_kernel(Call& call, c10::DispatchKeySet keys);
Tensors vmap_kernel(Call& call, c10::DispatchKeySet keys);
Tensors legacy_vmap_kernel(Call& call, c10::DispatchKeySet keys);
void follow_autocast(Call& call);

}  // namespace lf
