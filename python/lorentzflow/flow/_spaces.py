"""The spaces that a sample moves in.

A step from ``z`` sums slopes into an offset from ``z``, and ``point`` turns that into a state.
"""

import math
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lorentzflow._checks import described
from lorentzflow._native import Scalar
from lorentzflow.flow._velocity import Velocity, cast
from lorentzflow.flow.guidance import guided_step
from lorentzflow.ops import geometry


class Space(Protocol):
    def state(self, z: Tensor) -> Tensor:
        """A tensor from the user, as a state."""

    def euler(self, z: Tensor, v: Velocity, dt: float) -> Tensor:
        """A whole step along ``v``."""

    def no_offset(self, z: Tensor) -> Tensor:
        """The offset whose point is ``z``."""

    def slope(self, z: Tensor, offset: Tensor | None, at: Tensor, v: Velocity) -> Any:
        """The offset's rate of change, if its point ``at`` moves with ``v``. None stands for z."""

    def add(self, offset: Tensor, slope: Any, dt: float) -> Tensor:
        """``offset + dt * slope``."""

    def point(self, z: Tensor, offset: Tensor) -> Tensor:
        """The state at ``offset``."""


class Flat:
    """An offset is held with ``z`` already added, so that each term of it is one fused step."""

    def __init__(self, rescale: Scalar) -> None:
        self._rescale = rescale

    def state(self, z: Tensor) -> Tensor:
        return z

    def euler(self, z: Tensor, v: Velocity, dt: float) -> Tensor:
        return cast(guided_step(z, v.cond, v.uncond, dt, v.guidance, self._rescale), z.dtype)

    def no_offset(self, z: Tensor) -> Tensor:
        return z

    def slope(self, z: Tensor, offset: Tensor | None, at: Tensor, v: Velocity) -> Velocity:
        return v

    def add(self, offset: Tensor, slope: Velocity, dt: float) -> Tensor:
        return self.euler(offset, slope, dt)

    def point(self, z: Tensor, offset: Tensor) -> Tensor:
        return offset


class Hyperboloid:
    """An offset is a tangent vector at ``z``, as in Munthe-Kaas's methods.

    There the flow is an ODE in a vector space, on which any Runge-Kutta method keeps its order.
    """

    def __init__(self, curv: Scalar) -> None:
        self._curv = curv

    def state(self, z: Tensor) -> Tensor:
        return cast(geometry.project(z, self._curv), z.dtype)

    def euler(self, z: Tensor, v: Velocity, dt: float) -> Tensor:
        return cast(geometry.euler_step(z, _guided(z, v), dt, self._curv), z.dtype)

    def no_offset(self, z: Tensor) -> Tensor:
        return torch.zeros_like(z)

    def slope(self, z: Tensor, offset: Tensor | None, at: Tensor, v: Velocity) -> Tensor:
        curv = self._curv
        tangent = geometry.project_tangent(at, _guided(at, v), curv)
        if offset is None:
            return tangent
        # The derivative of logmap(z, ·) is transport, then n/sinh(n) across the offset, with
        # n = √κ‖offset‖. Transport alone would cost rk4 an order. The series of sinh(n)/n errs
        # by n⁶, which no method here can see, and needs no special case at n = 0.
        moved = geometry.transport(at, z, tangent, curv)
        n2 = curv * geometry.tangent_inner(z, offset, offset, curv)[..., None]
        along = curv * geometry.tangent_inner(z, offset, moved, curv)[..., None]
        excess = 1 / 6 + n2 / 120  # (sinh(n)/n − 1)/n²
        return cast(torch.addcmul(moved, excess * along, offset) / (1 + excess * n2), z.dtype)

    def add(self, offset: Tensor, slope: Tensor, dt: float) -> Tensor:
        return offset.add(slope, alpha=dt)

    def point(self, z: Tensor, offset: Tensor) -> Tensor:
        return cast(geometry.expmap(z, offset, self._curv), z.dtype)


def _guided(z: Tensor, v: Velocity) -> Tensor:
    """Projection is linear, so ambient vectors may be guided before it."""
    if v.uncond is None:
        return v.cond
    return guided_step(torch.zeros_like(z), v.cond, v.uncond, 1.0, v.guidance)


def space_of(z0: Tensor, curv: Scalar | None, rescale: Scalar) -> Space:
    if curv is None:
        return Flat(rescale)
    require_points("sample", "z0", z0, curv)
    if isinstance(rescale, Tensor) or rescale != 0:
        raise ValueError(
            "sample: rescale compares the spread of coordinates, which has no meaning on the "
            f"hyperboloid; leave it out with curv, got rescale={rescale}"
        )
    return Hyperboloid(curv)


def require_points(op: str, name: str, z: Tensor, curv: Scalar) -> None:
    if z.dim() < 2 or z.size(-1) < 2:
        raise ValueError(
            f"{op}: with curv, {name} must hold points (B, ..., D+1), got {described(z)}"
        )
    if callable(curv):
        raise TypeError(f"{op}: curv must be a float or a tensor; call a Curvature to get one")
    if isinstance(curv, (float, int)) and not 0 < curv < math.inf:
        raise ValueError(f"{op}: curv must be positive and finite, got {curv}")


def normal_coordinates(centre: Tensor, x: Tensor, curv: Scalar) -> Tensor:
    """``(..., D)``: ``logmap(centre, x)`` in an orthonormal basis, where it is a flat vector."""
    tangent = geometry.logmap(centre, x, curv)
    return geometry.transport(centre, _origin(centre), tangent, curv)[..., 1:]


def point_at(centre: Tensor, coordinates: Tensor, curv: Scalar) -> Tensor:
    """The inverse of :func:`normal_coordinates`."""
    tangent = geometry.transport(_origin(centre), centre, F.pad(coordinates, (1, 0)), curv)
    return geometry.expmap(centre, tangent, curv)


def _origin(like: Tensor) -> Tensor:
    return like.new_zeros(like.size(-1))  # no op reads its time
