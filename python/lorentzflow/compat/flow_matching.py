"""A Lorentz manifold for the flow_matching library, and a fused path on it."""

import math
import numbers

import torch
from torch import Tensor

from lorentzflow._native import Scalar, call, call_for_all
from lorentzflow.compat._shared import missing_extra, rounding
from lorentzflow.nn import Curvature
from lorentzflow.ops import geometry

try:
    from flow_matching import path
    from flow_matching.path.scheduler import (
        CondOTScheduler,
        CosineScheduler,
        PolynomialConvexScheduler,
    )
    from flow_matching.utils import expand_tensor_like
    from flow_matching.utils.manifolds import Manifold
except ImportError as error:
    raise missing_extra("flow_matching", error) from error

__all__ = ["GeodesicProbPath", "Lorentz"]


class Lorentz(Manifold):  # type: ignore[misc]
    """The points ``(..., D+1)``, time first, with ``<x, x> = -1/curv``.

    Args:
        curv: a float, a tensor of one value, or a :class:`lorentzflow.nn.Curvature` to learn.
    """

    curv: Scalar | Curvature

    def __init__(self, curv: Scalar | Curvature = 1.0) -> None:
        super().__init__()
        if isinstance(curv, Tensor):
            if curv.numel() != 1:
                raise ValueError(f"Lorentz: curv must be one value, got shape {tuple(curv.shape)}")
        elif isinstance(curv, (float, int, numbers.Real)):
            if not 0 < curv < math.inf:
                raise ValueError(f"Lorentz: curv must be positive and finite, got {curv}")
        elif not isinstance(curv, Curvature):
            raise TypeError(
                f"Lorentz: curv must be a float, a tensor or a Curvature, got {curv!r:.60}"
            )
        if isinstance(curv, Tensor) and not isinstance(curv, torch.nn.Parameter):
            self.register_buffer("curv", curv)
        else:
            self.curv = curv

    def curvature(self) -> Scalar:
        """The current value, to pass to lorentzflow's ops as ``curv``."""
        curv = self.curv
        return curv() if isinstance(curv, Curvature) else curv

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """The point reached from ``x`` along the tangent vector ``u``."""
        return geometry.expmap(x, u, self.curvature())

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """The tangent vector at ``x`` that reaches ``y``."""
        return geometry.logmap(x, y, self.curvature())

    def projx(self, x: Tensor) -> Tensor:
        """The point with the space components of ``x``."""
        return geometry.project(x, self.curvature())

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """The part of ``u`` that is tangent at ``x``; all of it, if only rounding is not."""
        return call("keep_tangent", (x, u), (self.curvature(), rounding(x, u)))


def _is_plain_lorentz(manifold: Manifold) -> bool:
    """A subclass with maps of its own has other geodesics than the kernel's."""
    kind = type(manifold)
    return (
        issubclass(kind, Lorentz)
        and kind.expmap is Lorentz.expmap
        and kind.logmap is Lorentz.logmap
    )


class GeodesicProbPath(path.GeodesicProbPath):  # type: ignore[misc]
    """flow_matching's path, with the point and its velocity from one kernel on :class:`Lorentz`.

    Other manifolds take flow_matching's own route.

    >>> x = geometry.expmap0(torch.tensor([[0.0], [2.0]]))
    >>> fused = GeodesicProbPath(CondOTScheduler(), Lorentz())
    >>> fused.sample(x[:1], x[1:], torch.tensor([0.5])).dx_t
    tensor([[2.3504, 3.0862]])
    """

    def sample(self, x_0: Tensor, x_1: Tensor, t: Tensor) -> "path.PathSample":
        """The path from ``x_0`` to ``x_1``, both ``(B, ..., D+1)``, at times ``t``, ``(B,)``."""
        if not _is_plain_lorentz(self.manifold):
            return super().sample(x_0, x_1, t)
        self.assert_sample_shape(x_0=x_0, x_1=x_1, t=t)
        t = expand_tensor_like(t, x_1[..., :1]).contiguous()
        alpha, rate = self._schedule(t)
        scalars = (self.manifold.curvature(), alpha)
        x_t, dx_t = call_for_all("geodesic_with_velocity", (x_0, x_1), scalars)
        if rate is not None:
            dx_t = dx_t * rate
        return path.PathSample(x_1=x_1, x_0=x_0, t=t, x_t=x_t, dx_t=dx_t)

    def _schedule(self, t: Tensor) -> tuple[Tensor, Tensor | None]:
        """``alpha_t`` and its derivative; ``None`` for 1 saves a pass over the velocity."""
        if type(self.scheduler) is CondOTScheduler:
            return t, None
        if type(self.scheduler) in (CosineScheduler, PolynomialConvexScheduler):
            schedule = self.scheduler(t)
            return schedule.alpha_t, schedule.d_alpha_t
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():  # or jvp would give zeros
                return self._schedule(t.clone())
        # flow_matching's path never reads d_alpha_t, so a user's scheduler need not get it right.
        pair = torch.func.jvp(lambda t: self.scheduler(t).alpha_t, (t,), (torch.ones_like(t),))
        return pair[0], pair[1]
