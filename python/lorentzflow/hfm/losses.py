"""The losses of Hyperbolic Flow Matching, each one op, for use in any training loop."""

from typing import NamedTuple

import torch
from torch import Tensor

from lorentzflow._native import Scalar, call_terms, constant, gradient_mask
from lorentzflow.geometry import geodesic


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


def _contrast_mask(
    rows: tuple[Scalar, ...], columns: tuple[Scalar, ...], curv: Scalar, temperature: Scalar
) -> tuple[int]:
    """The gradients that the contrastive term takes, given what each of its sides depends on."""
    needed = gradient_mask(curv, temperature, *columns, *rows)
    of_rows, of_columns = divmod(needed >> 2, 1 << len(columns))
    return ((1 if of_rows else 0) | (2 if of_columns else 0) | (needed & 3) << 2,)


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
    losses = call_terms(
        "alignment_loss",
        (features, prototypes, target),
        (curv, temperature, constant(weight), min_radius, image_scale, text_scale),
        _contrast_mask(
            (features, image_scale, curv), (prototypes, text_scale, curv), curv, temperature
        ),
    )
    return AlignmentLoss(*losses)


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
    losses = call_terms(
        "flow_loss",
        (x, f, x_next, prototypes, target),
        (curv, temperature, constant(weight), step),
        _contrast_mask((x, f, step, curv), (prototypes,), curv, temperature),
    )
    return FlowLoss(*losses)


def training_pair(
    x0: Tensor, x1: Tensor, t: Tensor, step: Scalar, curv: Scalar = 1.0
) -> tuple[Tensor, Tensor]:
    """The points at ``t`` and ``t + step`` on the geodesics from ``x0`` to ``x1``.

    ``t`` has shape ``(B, 1)``; draw it from ``[0, 1 - step]``.
    """
    if t.dim() > 0 and t.size(-1) != 1:
        raise ValueError(f"training_pair: t must have shape (..., 1), got shape {list(t.shape)}")
    if gradient_mask(x0, x1):
        # The stacked call would write both ends' gradients twice, and then add them.
        return geodesic(x0, x1, t, curv), geodesic(x0, x1, t + step, curv)
    rank = max(x0.dim(), x1.dim(), t.dim())
    times = torch.stack(torch.broadcast_tensors(t, t + step))
    times = times.reshape(2, *[1] * (rank + 1 - times.dim()), *times.shape[1:])
    now, later = geodesic(x0, x1, times, curv).unbind()
    return now, later
