"""What more than one adapter needs."""

import torch
from torch import Tensor

# The relative error that a few ops leave in the time of a tangent vector. Half types are computed
# in float32 and rounded once, so they need fewer of their own epsilons.
_ROUNDING: dict[object, float] = {
    torch.float64: 8 * torch.finfo(torch.float64).eps,
    torch.float32: 8 * torch.finfo(torch.float32).eps,
    torch.float16: 2 * torch.finfo(torch.float16).eps,
    torch.bfloat16: 2 * torch.finfo(torch.bfloat16).eps,
}


def rounding(*tensors: Tensor) -> float:
    """The relative error to allow for in the coarsest of ``tensors``."""
    # Anything but a float tensor is left for the op to reject by name.
    return max([_ROUNDING.get(getattr(tensor, "dtype", None), 0.0) for tensor in tensors])


def missing_extra(name: str, cause: ImportError) -> ImportError:
    """The error for an adapter whose package cannot be imported."""
    return ImportError(
        f"lorentzflow.compat.{name} needs the {name} package ({cause}): "
        f"pip install 'lorentzflow[{name}]'"
    )
