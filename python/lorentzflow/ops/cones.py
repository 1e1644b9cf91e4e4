"""Entailment cones: a parent entails the points in a cone that opens away from the origin."""

import math
import numbers

import torch
from torch import Tensor

from lorentzflow._checks import described
from lorentzflow._native import Scalar, call


def half_aperture(x: Tensor, curv: Scalar = 1.0, min_radius: Scalar = 0.1) -> Tensor:
    """``asin(min(1, 2·min_radius/(√κ·‖x[..., 1:]‖)))``, with shape ``(...)``."""
    return call("half_aperture", (x,), (curv, min_radius))


def exterior_angle(parent: Tensor, child: Tensor, curv: Scalar = 1.0) -> Tensor:
    """The angle at ``parent`` between the ray from the origin and the geodesic to ``child``.

    It is 0 when ``parent`` is the origin or equals ``child``.
    """
    return call("exterior_angle", (parent, child), (curv,))


def entailment_loss(
    parent: Tensor,
    child: Tensor,
    curv: Scalar = 1.0,
    min_radius: Scalar = 0.1,
    aperture_scale: float = 1.0,
) -> Tensor:
    """``max(0, exterior_angle(parent, child) - aperture_scale * half_aperture(parent))``.

    It gives one value a row.
    """
    if not isinstance(aperture_scale, (float, int, numbers.Real)):
        raise TypeError(
            f"entailment_loss: aperture_scale must be a float, got {described(aperture_scale)}"
        )
    if aperture_scale == 1:
        return call("entailment_loss", (parent, child), (curv, min_radius))
    if not 0 <= aperture_scale < math.inf:
        raise ValueError(
            f"entailment_loss: aperture_scale must be non-negative and finite, got {aperture_scale}"
        )
    # The two angles must not be rounded to a half format before they are subtracted.
    parent = _at_least_as_precise(parent, child)
    aperture = half_aperture(parent, curv, min_radius)
    return exterior_angle(parent, child, curv).sub(aperture, alpha=float(aperture_scale)).relu()


def _at_least_as_precise(rows: Tensor, other: Tensor) -> Tensor:
    """``rows`` in at least float32, and in float64 if ``other`` is. The ops refuse non-floats."""
    if not (isinstance(rows, Tensor) and rows.is_floating_point()):
        return rows
    exact = torch.float64 in (rows.dtype, getattr(other, "dtype", None))
    return rows.to(torch.float64 if exact else torch.float32)
