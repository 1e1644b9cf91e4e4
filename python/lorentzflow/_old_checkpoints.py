"""Resumes training from checkpoints in which ``Positive.log_value`` has no dimensions."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

# What torch.optim keeps as one number, whatever the parameter's shape.
_COUNTERS = ("step", "eta", "mu", "mu_product")


def reshape_optimizer_state_of(module: torch.nn.Module) -> None:
    """Such a checkpoint's optimiser state has no dimensions either, and the next step would fail.

    An optimiser loads its state without asking the module, so that is mended when it steps.
    """
    _watched().add(module)


@functools.cache
def _watched() -> weakref.WeakSet[torch.nn.Module]:
    """The hook is global, so it is registered only in a process that loads such a checkpoint."""
    modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    def reshape(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for module in list(modules):
            for parameter in module.parameters():
                state = optimizer.state.get(parameter, {})
                for name, value in state.items():
                    if isinstance(value, Tensor) and value.dim() == 0 and name not in _COUNTERS:
                        state[name] = value.reshape(parameter.shape)

    register_optimizer_step_pre_hook(torch.compiler.disable(reshape))
    return modules
