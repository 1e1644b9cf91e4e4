// The older vmap behind is_grads_batched=True and jacobian(vectorize=True). Its header clashes with
// that of torch.func.
#include <ATen/LegacyBatchedTensorImpl.h>
#include <ATen/ops/_add_batch_dim.h>
#include <ATen/ops/_remove_batch_dim.h>

#include "csrc/dispatch/vmap.h"

namespace lf {

Tensors legacy_vmap_kernel(Call& call, c10::DispatchKeySet /*keys*/) {
  const auto innermost = [](const at::Tensor& tensor) {
    const at::BatchedTensorImpl* batched = at::maybeGetBatchedImpl(tensor);
    if (!batched) return std::pair<int64_t, int64_t>(-1, 0);
    return std::pair(batched->bdims().back().level(),
                     batched->value().size(batched->bdims().back().dim()));
  };
  std::pair<int64_t, int64_t> top(-1, 0);  // its level and size
  call.for_each_tensor([&](const at::Tensor& tensor) { top = std::max(top, innermost(tensor)); });
  const auto unwrap = [&](const at::Tensor& tensor) {
    return innermost(tensor) == top ? at::_remove_batch_dim(tensor, top.first, top.second, 0)
                                    : at::Tensor();
  };
  const auto wrap = [&](const at::Tensor& tensor) {
    return at::_add_batch_dim(tensor, 0, top.first);
  };
  return map_over(call, {unwrap, wrap});
}

}  // namespace lf
