// vmap for every op and every derivative: one call with a batch dimension more where the op
// broadcasts, and otherwise one call for each entry.
#pragma once

#include "csrc/dispatch/call.h"

namespace lf {

// One level of vmap.
struct Level {
  // The tensor with this level's dimension in front; undefined if it has none.
  std::function<at::Tensor(const at::Tensor&)> unwrap;
  std::function<at::Tensor(const at::Tensor&)> wrap;
  c10::SymInt size = 0;

  bool maps(const at::Tensor& tensor) const { return tensor.defined() && unwrap(tensor).defined(); }
  at::Tensor in_front(const at::Tensor& tensor) const {
    if (maps(tensor)) return unwrap(tensor);
    c10::SymDimVector sizes{size};
    sizes.append(tensor.sym_sizes().begin(), tensor.sym_sizes().end());
    return tensor.expand_symint(sizes);
  }
};

Tensors map_over(Call& call, Level level);

}  // namespace lf
