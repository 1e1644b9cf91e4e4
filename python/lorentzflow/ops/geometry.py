"""Ops on single rows. Leading dimensions broadcast; below, κ is ``curv`` and δ is √κ·dist(x, y)."""

from torch import Tensor

from lorentzflow._native import Scalar, call


def inner(u: Tensor, v: Tensor) -> Tensor:
    """The Lorentz product ``-u₀v₀ + u₁v₁ + ...`` of ambient vectors, with shape ``(...)``.

    Far from the origin it cancels: use :func:`tangent_inner` for tangent vectors.
    """
    return call("inner", (u, v), (1.0,))


def tangent_inner(x: Tensor, u: Tensor, v: Tensor, curv: Scalar = 1.0) -> Tensor:
    """The product of the tangent vectors ``u`` and ``v`` at ``x``, with shape ``(...)``."""
    return call("tangent_inner", (x, u, v), (curv,))


def project(x: Tensor, curv: Scalar = 1.0) -> Tensor:
    """The point with the space components of ``x``: its time is ``√(1/κ + ‖x[..., 1:]‖²)``."""
    return call("project", (x,), (curv,))


def lift(space: Tensor, curv: Scalar = 1.0) -> Tensor:
    """The point with these space components: ``(..., D) -> (..., D+1)``.

    >>> lift(torch.tensor([0.0, 0.75]))
    tensor([1.2500, 0.0000, 0.7500])
    """
    return call("lift", (space,), (curv,))


def project_tangent(x: Tensor, f: Tensor, curv: Scalar = 1.0) -> Tensor:
    """``f + κ·<x, f>·x``: the part of the ambient vector ``f`` that is tangent at ``x``."""
    return call("project_tangent", (x, f), (curv,))


def expmap0(u: Tensor, curv: Scalar = 1.0, *, max_radius: Scalar | None = None) -> Tensor:
    """The point reached from the origin along ``u``: ``(..., D) -> (..., D+1)``.

    With ``max_radius``, ``u`` is first shortened so that ``√κ·‖u‖`` is at most that.

    >>> expmap0(torch.tensor([0.0, 1.0]))
    tensor([1.5431, 0.0000, 1.1752])
    """
    if max_radius is None:
        return call("expmap0", (u,), (curv,))
    return call("clamped_expmap0", (u,), (curv, max_radius))


def logmap0(x: Tensor, curv: Scalar = 1.0) -> Tensor:
    """The inverse of :func:`expmap0`: ``(..., D+1) -> (..., D)``."""
    return call("logmap0", (x,), (curv,))


def expmap(x: Tensor, v: Tensor, curv: Scalar = 1.0, *, max_length: Scalar | None = None) -> Tensor:
    """``cosh(n)·x + sinh(n)/n·v`` with ``n = √κ·‖v‖``: the point reached from ``x`` along ``v``.

    With ``max_length``, ``v`` is first shortened so that ``n`` is at most that.
    """
    if max_length is None:
        return call("expmap", (x, v), (curv,))
    return call("clamped_expmap", (x, v), (curv, max_length))


def logmap(x: Tensor, y: Tensor, curv: Scalar = 1.0) -> Tensor:
    """``δ/sinh(δ)·(y - cosh(δ)·x)``: the tangent vector at ``x`` that reaches ``y``."""
    return call("logmap", (x, y), (curv,))


def geodesic(x: Tensor, y: Tensor, t: Scalar, curv: Scalar = 1.0) -> Tensor:
    """The point a fraction ``t`` of the way from ``x`` to ``y``; ``t`` may be ``(..., 1)``."""
    return call("geodesic", (x, y), (curv, t))


def euler_step(x: Tensor, f: Tensor, step: Scalar, curv: Scalar = 1.0) -> Tensor:
    """``expmap(x, step * project_tangent(x, f))``; ``step`` may have shape ``(..., 1)``."""
    return call("euler_step", (x, f), (curv, step))


def transport(x: Tensor, y: Tensor, v: Tensor, curv: Scalar = 1.0) -> Tensor:
    """``v + κ·<y, v>/(1 + cosh δ)·(x + y)``: ``v``, carried in parallel from ``x`` to ``y``."""
    return call("transport", (x, y, v), (curv,))


def dist(x: Tensor, y: Tensor, curv: Scalar = 1.0) -> Tensor:
    """``acosh(-κ·<x, y>)/√κ``, with shape ``(...)``. At ``x = y`` it and its gradient are 0.

    >>> dist(expmap0(torch.tensor([8.0])), expmap0(torch.tensor([9.0])))
    tensor(1.0000)
    """
    return call("dist", (x, y), (curv,))


def sqdist(x: Tensor, y: Tensor, curv: Scalar = 1.0) -> Tensor:
    """The square of :func:`dist`, which is smooth at ``x = y``."""
    return call("sqdist", (x, y), (curv,))


def lorentzian_sqdist(x: Tensor, y: Tensor, curv: Scalar = 1.0) -> Tensor:
    """``-2/κ - 2·<x, y>``, which is ``2·(cosh δ - 1)/κ``. It is exactly 0 at ``x = y``."""
    return call("lorentzian_sqdist", (x, y), (curv,))


def dist0(x: Tensor, curv: Scalar = 1.0) -> Tensor:
    """The distance from the origin, ``asinh(√κ·‖x[..., 1:]‖)/√κ``."""
    return call("dist0", (x,), (curv,))


def to_poincare(x: Tensor, curv: Scalar = 1.0) -> Tensor:
    """``x[..., 1:]/(1 + √κ·x₀)``, in the ball of radius 1/√κ: ``(..., D+1) -> (..., D)``."""
    return call("to_poincare", (x,), (curv,))


def from_poincare(p: Tensor, curv: Scalar = 1.0) -> Tensor:
    """The inverse of :func:`to_poincare`. A row on or outside the ball's boundary gives NaN."""
    return call("from_poincare", (p,), (curv,))
