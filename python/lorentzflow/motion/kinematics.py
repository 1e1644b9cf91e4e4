"""From motion features to joint positions, and distances between those."""

from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from lorentzflow._checks import described, require_count
from lorentzflow._fields import time_dtype
from lorentzflow._native import call_for_all
from lorentzflow.flow.paths import Lengths, masked_call

if TYPE_CHECKING:
    from numpy.typing import NDArray

Statistic: TypeAlias = "Tensor | NDArray[Any] | None"


def recover_from_ric(
    data: Tensor,
    joints_num: int,
    *,
    mean: Statistic = None,
    std: Statistic = None,
    reverse_yaw: bool = False,
) -> Tensor:
    """Joint positions ``(..., frames, joints_num, 3)`` from features ``(..., frames, features)``.

    A drop-in for HumanML3D's function of this name. Feature 0 is half the yaw rate, 1 and 2 are the
    root's velocity in x and z, 3 is its height, and the other joints' positions follow. At frame t,
    θ is twice the sum of the earlier frames' feature 0, and (x, z) turns into
    (x cos θ − z sin θ, x sin θ + z cos θ).

    Args:
        joints_num: 22 for HumanML3D's 263 features, and 21 for KIT's 251.
        mean: with ``std``, both of shape ``(features,)``: the features are ``data * std + mean``.
            NumPy arrays are copied to the device of ``data``, in float32 unless it is float64.
        reverse_yaw: turn by −θ, as some research code does. The data set's own joints need +θ.
    """
    require_count("recover_from_ric", "joints_num", joints_num)
    options = {"joints_num": int(joints_num), "reverse_yaw": bool(reverse_yaw)}
    mean, std = given_statistics("recover_from_ric", data, mean, std) or (None, None)
    return call_for_all("recover_from_ric", (data, mean, std), **options)[0]


def given_statistics(op: str, data: Tensor, mean: Statistic, std: Statistic) -> tuple[Tensor, ...]:
    if mean is not None and std is not None:
        return _as_tensor(op, "mean", mean, data), _as_tensor(op, "std", std, data)
    if mean is None and std is None:
        return ()
    missing = "mean" if mean is None else "std"
    raise ValueError(f"{op}: mean and std go together, got {missing}=None")


def _as_tensor(op: str, name: str, value: Any, data: Tensor) -> Any:
    """What is neither a tensor nor an array is left for the op to name."""
    if isinstance(value, Tensor) or not (hasattr(value, "astype") and isinstance(data, Tensor)):
        return value
    try:
        # A copy, since torch takes no array that is read-only, reversed or byte-swapped.
        wide = value.astype("float64")
    except (TypeError, ValueError):
        raise TypeError(f"{op}: {name} must hold numbers, got {described(value)}") from None
    return torch.as_tensor(wide, dtype=time_dtype(data.dtype), device=data.device)


def mpjpe(joints: Tensor, target: Tensor, lengths: Lengths = None) -> Tensor:
    """``(...)``: each clip's mean distance between corresponding joints. It has a gradient.

    Args:
        joints: shape ``(..., frames, joints, 3)``, as is ``target``.
        lengths: ``(...)`` counts of valid frames. Later frames are not read.

    >>> mpjpe(torch.zeros(1, 2, 3), torch.tensor([[[3.0, 4.0, 0.0], [0.0, 0.0, 1.0]]]))
    tensor(3.)
    """
    return masked_call("mpjpe", (joints, target), lengths)


def rms(joints: Tensor, target: Tensor, lengths: Lengths = None) -> Tensor:
    """As :func:`mpjpe`, with the root mean square of the distances in place of their mean."""
    return masked_call("rms", (joints, target), lengths)
