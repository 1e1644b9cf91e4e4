"""HFM's geometry in plain PyTorch, for the demo to time against: the same results, op by op."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lorentzflow import Rollout
from lorentzflow._native import Scalar
from lorentzflow.hfm.settings import Settings
from lorentzflow.hfm.spaces import Field, plain_rollout

_TINY = 1e-7


class PlainHyperboloid:
    """The methods of ``Hyperboloid`` that the flow uses, for a fixed curvature."""

    def __init__(self, settings: Settings, curv: float) -> None:
        self.settings, self.step = settings, 1 / settings.steps
        self.curv, self.root = curv, curv**0.5

    def embed(self, vectors: Tensor) -> Tensor:
        norm = (self.root * vectors.norm(dim=-1, keepdim=True)).clamp_min(_TINY)
        return torch.cat([norm.cosh() / self.root, norm.sinh() / norm * vectors], dim=-1)

    def training_pair(self, x0: Tensor, x1: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        angle, times = self._angle(_inner(x0, x1)), torch.stack([t, t + self.step])
        sinh = angle.sinh()
        both = ((1 - times) * angle).sinh() / sinh * x0 + (times * angle).sinh() / sinh * x1
        return both[0], both[1]

    def state_loss(
        self, x: Tensor, f: Tensor, x_next: Tensor, prototypes: Tensor, target: Tensor
    ) -> Tensor:
        moved = self._euler_step(x, f)
        error = self._angle(_inner(moved, x_next)).square().mean() / self.curv
        angles = self._angle(moved @ _flip_time(prototypes).T)
        decoupling = cross_entropy(angles / (-self.root * self.settings.temperature), target)
        return error + self.settings.decoupling_weight * decoupling

    @torch.no_grad()
    def rollout(
        self, field: Field, x0: Tensor, prototypes: Tensor, steps: int, radius: Scalar
    ) -> Rollout:
        flipped = _flip_time(prototypes).T
        return plain_rollout(
            lambda x, t: self._euler_step(x, field(x, t)),
            lambda x: self._angle(x @ flipped) / self.root,
            x0,
            steps,
            self.step,
            radius,
        )

    def _angle(self, inner: Tensor) -> Tensor:
        return (-self.curv * inner).clamp_min(1 + _TINY).acosh()

    def _euler_step(self, x: Tensor, f: Tensor) -> Tensor:
        v = torch.addcmul(f, self.curv * _inner(x, f), x)
        norm = self.root * self.step * _inner(v, v).clamp_min(_TINY**2).sqrt()
        return torch.addcmul(norm.cosh() * x, self.step * norm.sinh() / norm, v)


def _flip_time(x: Tensor) -> Tensor:
    return torch.cat([-x[..., :1], x[..., 1:]], dim=-1)


def _inner(u: Tensor, v: Tensor) -> Tensor:
    product = u * v
    return product.sum(-1, keepdim=True).sub(product[..., :1], alpha=2)
