"""Entailment cones: a parent entails the points in a cone that opens away from the origin."""

from torch import Tensor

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
    parent: Tensor, child: Tensor, curv: Scalar = 1.0, min_radius: Scalar = 0.1
) -> Tensor:
    """``max(0, exterior_angle(parent, child) - half_aperture(parent))``, one value a row."""
    return call("entailment_loss", (parent, child), (curv, min_radius))
