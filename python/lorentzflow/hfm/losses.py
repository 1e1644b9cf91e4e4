"""The losses of Hyperbolic Flow Matching, for use in any training loop."""

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorentzflow._checks import described
from lorentzflow._native import Scalar, call
from lorentzflow.ops._contrastive import IGNORE_NOTHING
from lorentzflow.ops.cones import entailment_loss
from lorentzflow.ops.geometry import euler_step, geodesic, sqdist
from lorentzflow.ops.pairs import info_nce


class AlignmentLoss(NamedTuple):
    """Batch means: ``total = contrastive + weight * entailment``."""

    total: Tensor
    contrastive: Tensor
    entailment: Tensor


class FlowLoss(NamedTuple):
    """Batch means: ``total = step + weight * decoupling``."""

    total: Tensor
    step: Tensor
    decoupling: Tensor


def _check_matrices(op: str, **matrices: Tensor) -> None:
    for name, rows in matrices.items():
        if not (isinstance(rows, Tensor) and rows.is_floating_point()):
            raise TypeError(f"{op}: {name} must be a floating-point tensor, got {described(rows)}")
        if rows.dim() != 2:
            raise ValueError(f"{op}: {name} must have two dimensions, got shape {list(rows.shape)}")


def _widened(converted: tuple[Any, ...], others: tuple[Any, ...]) -> list[Any]:
    """In the type that all inputs promote to, and at least float32: no step then rounds more."""
    exact = any(
        getattr(x, "dtype", None) == torch.float64 and x.dim() > 0 for x in converted + others
    )
    dtype = torch.float64 if exact else torch.float32
    return [
        x.to(dtype) if isinstance(x, Tensor) and x.dtype not in (dtype, torch.float64) else x
        for x in converted
    ]


def _check_weight(op: str, weight: float) -> None:
    if isinstance(weight, Tensor) or not 0 <= weight < math.inf:
        raise ValueError(f"{op}: weight must be a float, non-negative and finite, got {weight}")


def _classification(
    op: str, x: Tensor, prototypes: Tensor, target: Tensor, curv: Scalar, temperature: Scalar
) -> Tensor:
    if target is None:
        raise TypeError(f"{op}: target must be a tensor, got NoneType")
    try:
        return info_nce(
            x, prototypes, target, curv=curv, temperature=temperature, ignore_index=IGNORE_NOTHING
        )
    except ValueError as error:
        raise ValueError(f"{op}, whose prototypes are y in {error}") from None


def alignment_loss(
    features: Tensor,
    prototypes: Tensor,
    target: Tensor,
    *,
    image_scale: Scalar,
    text_scale: Scalar,
    curv: Scalar = 1.0,
    temperature: Scalar,
    weight: float = 0.2,
    min_radius: float = 0.1,
) -> AlignmentLoss:
    """Pulls each image towards its class's prototype, and into that prototype's cone.

    With ``x = expmap0(image_scale * features)`` and ``y = expmap0(text_scale * prototypes)``, the
    terms are ``info_nce(x, y, target)`` and ``entailment_loss(y[target], x).mean()``.

    Args:
        features: Euclidean image features, shape ``(B, D)``.
        prototypes: Euclidean class features, shape ``(C, D)``.
        target: each row's class, shape ``(B,)``.
    """
    _check_weight("alignment_loss", weight)
    _check_matrices("alignment_loss", features=features, prototypes=prototypes)
    for name, scale in (("image_scale", image_scale), ("text_scale", text_scale)):
        if isinstance(scale, (int, float, numbers.Real)) and not 0 < scale < math.inf:
            raise ValueError(f"alignment_loss: {name} must be positive and finite, got {scale}")
    features, prototypes, curv = _widened(
        (features, prototypes, curv), (temperature, image_scale, text_scale)
    )
    x = call("scaled_expmap0", (features,), (curv, image_scale))
    y = call("scaled_expmap0", (prototypes,), (curv, text_scale))
    contrastive = _classification("alignment_loss", x, y, target, curv, temperature)
    # On a GPU a bad label has made that NaN, and must not become an assertion.
    labels = target.long().clamp(0, y.size(0) - 1)
    # The backward pass of each of these uses atomics on the other's device.
    parents = y.index_select(0, labels) if y.is_cpu else y[labels]
    entailment = entailment_loss(parents, x, curv, min_radius).mean()
    return AlignmentLoss(contrastive.add(entailment, alpha=float(weight)), contrastive, entailment)


def flow_loss(
    x: Tensor,
    f: Tensor,
    x_next: Tensor,
    prototypes: Tensor,
    target: Tensor,
    *,
    step: Scalar,
    curv: Scalar = 1.0,
    temperature: Scalar,
    weight: float = 0.1,
) -> FlowLoss:
    """Supervises the state that one step reaches, and keeps it away from the other classes.

    With ``moved = euler_step(x, f, step)``, the terms are ``sqdist(moved, x_next).mean()`` and
    ``info_nce(moved, prototypes, target)``.

    Args:
        x: the states, shape ``(B, D+1)``.
        f: the field's output at ``x``, an ambient vector of the same shape.
        x_next: where the step should end.
        prototypes: points, shape ``(C, D+1)``.
        target: each row's class, shape ``(B,)``.
    """
    _check_weight("flow_loss", weight)
    _check_matrices("flow_loss", x=x, f=f, x_next=x_next, prototypes=prototypes)
    for name, rows in (("f", f), ("x_next", x_next)):
        if rows.shape != x.shape:
            raise ValueError(
                f"flow_loss: {name} must have the shape of x, {list(x.shape)}, "
                f"got {list(rows.shape)}"
            )
    if isinstance(step, Tensor) and step.shape[:-1] not in ((), (1,), x.shape[:1]):
        raise ValueError(
            f"flow_loss: step must be one value, or one per row of x, got shape {list(step.shape)}"
        )
    x, curv = _widened((x, curv), (f, x_next, prototypes, step, temperature))
    moved = euler_step(x, f, step, curv)
    error = sqdist(moved, x_next, curv).mean()
    decoupling = _classification("flow_loss", moved, prototypes, target, curv, temperature)
    return FlowLoss(error.add(decoupling, alpha=float(weight)), error, decoupling)


def training_pair(
    x0: Tensor, x1: Tensor, t: Tensor, step: Scalar, curv: Scalar = 1.0
) -> tuple[Tensor, Tensor]:
    """The points at ``t`` and ``t + step`` on the geodesics from ``x0`` to ``x1``.

    ``t`` has shape ``(B, 1)``; draw it from ``[0, 1 - step]``.
    """
    if t.dim() > 0 and t.size(-1) != 1:
        raise ValueError(f"training_pair: t must have shape (..., 1), got shape {list(t.shape)}")
    if torch.is_grad_enabled() and (x0.requires_grad or x1.requires_grad):
        # The stacked call would write both ends' gradients twice, and then add them.
        return geodesic(x0, x1, t, curv), geodesic(x0, x1, t + step, curv)
    rank = max(x0.dim(), x1.dim(), t.dim())
    times = torch.stack(torch.broadcast_tensors(t, t + step))
    times = times.reshape(2, *[1] * (rank + 1 - times.dim()), *times.shape[1:])
    now, later = geodesic(x0, x1, times, curv).unbind()
    return now, later
