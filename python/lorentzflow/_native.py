"""The way into the C++ extension."""

import numbers
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import is_tensor_like

from lorentzflow._build import BUILD  # isort: skip  (checks torch before the extension loads)
from lorentzflow import _C

Scalar: TypeAlias = float | Tensor
INTEGERS = (int, numbers.Integral, torch.SymInt)

# The first setting of every row and pair op: whether points carry their time column.
WITH_TIME = (0,)
SPACE_ONLY = (1,)


def call(
    op: str, tensors: tuple[Tensor, ...], scalars: tuple[Scalar, ...], settings: tuple[int, ...]
) -> Sequence[Tensor]:
    """Runs the op named ``op`` and returns its outputs."""
    if not is_dynamo_compiling():
        outputs = _C.call(op, tensors, scalars, settings)
        if outputs is not None:
            return outputs

    # Tracers and tensor subclasses see only calls made through torch.ops.
    for index, tensor in enumerate(tensors):
        if not (isinstance(tensor, Tensor) or is_tensor_like(tensor)):
            _reject(op, index, "a tensor", tensor)
    inputs, values, mask = list(tensors), [], 0
    for index, scalar in enumerate(scalars):
        if is_compiling() and isinstance(scalar, (float, torch.SymFloat)) and _varies(scalar):
            # As a constant, each new value would need a new graph.
            scalar = tensors[0].new_ones((), dtype=torch.float64) * scalar
        if isinstance(scalar, (float, int, numbers.Real, torch.SymFloat, torch.SymInt)):
            values.append(float(scalar))
        elif isinstance(scalar, Tensor) or is_tensor_like(scalar):
            inputs.append(scalar)
            values.append(0.0)
            mask |= 1 << index
        else:
            _reject(op, len(tensors) + index, "a float or a tensor", scalar)
    traced: Sequence[Tensor] = torch.ops.lorentzflow.forward.default(
        op, inputs, values, [mask, *settings]
    )
    return traced


def call_terms(
    op: str, tensors: tuple[Tensor, ...], scalars: tuple[Scalar, ...], settings: tuple[int, ...]
) -> Sequence[Tensor]:
    """Runs an op whose result is a stack, such as a total and its terms, and returns each."""
    if not is_dynamo_compiling():
        terms = _C.call_terms(op, tensors, scalars, settings)
        if terms is not None:
            return terms
    stack = call(op, tensors, scalars, settings)[0]
    return [stack[index] for index in range(stack.size(0))]


def _varies(value: float) -> bool:
    # Imported late: it loads SymPy, which only a compiler needs.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(value)


def constant(value: float) -> float:
    """For an option that an op takes only as a number: a compiled graph is then specific to it."""
    if not is_compiling():
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)


def gradient_mask(*inputs: Scalar) -> int:
    """Bit k says that input k will need a gradient, for ops that take it in their forward pass."""
    mask, bit = 0, 1
    if torch.is_grad_enabled():
        for value in inputs:
            # isinstance(value, Tensor) is slow to say no.
            if type(value) is not float and getattr(value, "requires_grad", False):
                mask |= bit
            bit += bit
    return mask


def under_autocast(dtype: torch.dtype, beside: Tensor) -> torch.dtype:
    """A result's type: at least float32 if autocast is on for the device of ``beside``."""
    if dtype.itemsize < 4 and not beside.is_meta and torch.is_autocast_enabled(beside.device.type):
        return torch.float32
    return dtype


def _reject(op: str, index: int, wanted: str, value: object) -> NoReturn:
    name = _C.argument_names(op)[index]
    raise TypeError(f"{op}: {name} must be {wanted}, got {type(value).__name__} {value!r:.60}")


def build_info() -> dict[str, Any]:
    """Says what was built, and which SIMD level this processor runs."""
    return {
        "cpu_isa": _C.cpu_isa(),
        "cpu_isas": list(_C.cpu_levels()),
        "cuda_archs": BUILD["cuda_archs"].split(),
        "cpu_only_reason": BUILD["cpu_only_reason"] or None,
        "torch": BUILD["torch"],
        "nvcc": BUILD["nvcc"] or None,
        "compiler": BUILD["compiler"],
    }
