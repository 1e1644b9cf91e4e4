"""MERU's ``lorentz.py``: ``from lorentzflow.compat import meru as L``.

Points are their space components, ``(..., D)``, which the kernels read in place. ``eps`` is
accepted and unused: none of these formulas needs one.
"""

import math
import numbers

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lorentzflow._native import Scalar, call
from lorentzflow.ops._contrastive import contrastive
from lorentzflow.ops._matching import Ids, Matching
from lorentzflow.ops._shared_sides import pairwise

__all__ = [
    "contrastive_loss",
    "exp_map0",
    "half_aperture",
    "log_map0",
    "oxy_angle",
    "oxy_angle_eval",
    "pairwise_dist",
    "pairwise_inner",
]

# MERU's limit, which keeps √curv·‖x‖ within float16.
_MAX_RADIUS = math.asinh(2**15)


def _pairwise(op: str, x: Tensor, y: Tensor, curv: Scalar) -> Tensor:
    """As in a matrix product, a single vector on either side drops that side's dimension."""
    if isinstance(y, Tensor) and y.dim() == 1:
        return _pairwise(op, x, y[None], curv).squeeze(-1)
    if isinstance(x, Tensor) and x.dim() == 1:
        return _pairwise(op, x[None], y, curv).squeeze(-2)
    return pairwise(op, x, y, curv, space_only=True)


def pairwise_inner(x: Tensor, y: Tensor, curv: Scalar = 1.0) -> Tensor:
    """All Lorentz products: ``(..., N, D), (..., M, D) -> (..., N, M)``."""
    return _pairwise("pairwise_inner", x, y, curv)


def pairwise_dist(x: Tensor, y: Tensor, curv: Scalar = 1.0, eps: float = 1e-8) -> Tensor:
    """All distances: ``(..., N, D), (..., M, D) -> (..., N, M)``."""
    return _pairwise("pairwise_dist", x, y, curv)


def exp_map0(x: Tensor, curv: Scalar = 1.0, eps: float = 1e-8) -> Tensor:
    """The point reached from the origin along ``x``, which stops at radius asinh(2¹⁵) ≈ 11.09.

    >>> exp_map0(torch.tensor([0.0, 1.0]))
    tensor([0.0000, 1.1752])
    """
    return call("clamped_expmap0", (x,), (curv, _MAX_RADIUS), space_only=True)


def log_map0(x: Tensor, curv: Scalar = 1.0, eps: float = 1e-8) -> Tensor:
    """The inverse of :func:`exp_map0`."""
    return call("logmap0", (x,), (curv,), space_only=True)


def half_aperture(
    x: Tensor, curv: Scalar = 1.0, min_radius: float = 0.1, eps: float = 1e-8
) -> Tensor:
    """Half the opening of the cone at ``x``: ``asin(min(1, 2·min_radius/(√curv·‖x‖)))``."""
    return call("half_aperture", (x,), (curv, min_radius), space_only=True)


def oxy_angle(x: Tensor, y: Tensor, curv: Scalar = 1.0, eps: float = 1e-8) -> Tensor:
    """The angle at ``x`` between the ray from the origin and the geodesic to ``y``, in [0, π]."""
    return call("exterior_angle", (x, y), (curv,), space_only=True)


def oxy_angle_eval(x: Tensor, y: Tensor, curv: Scalar = 1.0, eps: float = 1e-8) -> Tensor:
    """HyCoCLIP's scores: ``(..., N, D), (..., M, D) -> (..., M, N)``.

    Note the order and the sign: entry ``[j, i]`` is ``-oxy_angle(x[i], y[j])``.
    """
    if x.dim() < 2 or y.dim() < 2:
        raise ValueError(
            f"oxy_angle_eval: x and y must have shape (..., rows, D), got {tuple(x.shape)} and "
            f"{tuple(y.shape)}"
        )
    return pairwise("pairwise_score", y, x, curv, space_only=True)


def contrastive_loss(
    image: Tensor,
    text: Tensor,
    curv: Scalar,
    logit_scale: Scalar,
    group: ProcessGroup | None = None,
    *,
    positives: Ids | None = None,
    exclude: Ids | None = None,
) -> Tensor:
    """MERU's contrastive loss, in both directions, with no N×N matrix.

    Args:
        image: points of shape ``(N, D)``.
        text: likewise; row i matches row i of ``image``, and any further rows are negatives.
        curv: the curvature, not its logarithm: MERU's ``self.curv.exp()``.
        logit_scale: what multiplies the negated distances, not its logarithm: MERU's
            ``self.logit_scale.exp()``. Its reciprocal is the temperature.
        group: a ``torch.distributed`` group whose ranks all supply negatives. Pass the local rows
            only; every rank returns the global loss.
        positives: ids of the images and of the texts; each matches all that have its id.
        exclude: another such pair, for entries to leave out. See ``lorentzflow.info_nce``.

    >>> x = exp_map0(torch.eye(3))
    >>> contrastive_loss(x, x, 1.0, 2.0)
    tensor(0.0925)
    """
    return contrastive(
        image,
        text,
        Matching(None, positives, exclude),
        space_only=True,
        curv=curv,
        temperature=_temperature(logit_scale),
        symmetric=True,
        group=group,
    )


def _temperature(logit_scale: Scalar) -> Scalar:
    if isinstance(logit_scale, Tensor):
        if logit_scale.numel() != 1:
            raise ValueError(
                "contrastive_loss: logit_scale must be one value, got shape "
                f"{tuple(logit_scale.shape)}"
            )
        return logit_scale.to(torch.promote_types(logit_scale.dtype, torch.float32)).reciprocal()
    if not isinstance(logit_scale, (float, int, numbers.Real)):
        raise TypeError(
            f"contrastive_loss: logit_scale must be a float or a tensor, got {logit_scale!r:.60}"
        )
    if not 0 < logit_scale < math.inf:
        raise ValueError(
            "contrastive_loss: logit_scale must be positive and finite (the scale itself, not its "
            f"logarithm), got {logit_scale}"
        )
    return 1 / logit_scale
