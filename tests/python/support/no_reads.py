"""A mode in which an op that would wait for a GPU fails, on any device."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class NoReads(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if function is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on data
            is_masked = any(getattr(i, "dtype", None) == torch.bool for i in arguments[1])
            waits = waits if is_masked else set()
        assert not waits & set(function.tags), f"{function} waits for the device"
        return function(*arguments, **(options or {}))
