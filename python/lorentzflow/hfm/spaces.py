"""The two geometries that a flow can run in: ours, and the Euclidean control."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, threshold

import lorentzflow as lf
from lorentzflow._native import Scalar
from lorentzflow.hfm import losses
from lorentzflow.hfm.settings import Settings

Field = Callable[[Tensor, Tensor], Tensor]


def plain_rollout(
    advance: Field,
    measure: Callable[[Tensor], Tensor],
    x0: Tensor,
    steps: int,
    step: float,
    radius: Scalar,
) -> lf.Rollout:
    """``lf.rollout`` in PyTorch ops, given the next state and its distances to the prototypes."""
    x, scores = x0, measure(x0)
    live = scores.amin(-1) > radius
    moves, diverged = torch.zeros_like(live, dtype=torch.int64), torch.zeros_like(live)
    for move in range(steps):
        if x.is_cpu and not live.any():  # on a GPU the test would wait for the device
            break
        moved = advance(x, x.new_full((len(x), 1), move * step))
        distances = measure(moved)
        closest = distances.amin(-1)
        finite = closest.isfinite()
        diverged |= live & ~finite
        live &= finite
        x = torch.where(live[:, None], moved, x)
        scores = torch.where(live[:, None], scores + distances, scores)
        moves += live
        live &= closest > radius
    return lf.Rollout(x, scores.argmin(-1), moves, scores, diverged)


def _softmin(distances: Tensor, temperature: float) -> Tensor:
    weights = (distances / -temperature).softmax(-1)
    return threshold(weights, 1e-20, 0.0)  # denormals would slow a CPU's product


class Hyperboloid:
    """The geometry that training and rollouts need, on the fused ops."""

    def __init__(self, settings: Settings, curv: Scalar) -> None:
        self.settings = settings
        self.curv = curv
        self.step = 1 / settings.steps

    def embed(self, vectors: Tensor) -> Tensor:
        return lf.expmap0(vectors, self.curv)

    def alignment_loss(
        self, features: Tensor, prototypes: Tensor, target: Tensor, scales: tuple[Tensor, Tensor]
    ) -> Tensor:
        return losses.alignment_loss(
            features,
            prototypes,
            target,
            image_scale=scales[0],
            text_scale=scales[1],
            curv=self.curv,
            temperature=self.settings.temperature,
            weight=self.settings.entailment_weight,
        ).total

    def training_pair(self, x0: Tensor, x1: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        return losses.training_pair(x0, x1, t, self.step, self.curv)

    def pull(self, x: Tensor, prototypes: Tensor, temperature: float) -> Tensor:
        """The softmax-weighted mean of ``logmap(x, prototype)``, before its tangent projection."""
        distances = lf.pairwise_dist(x, prototypes, self.curv)
        angles = (distances * self.curv**0.5).clamp_min(1e-6)
        # On a CPU, torch.sinh rounds a row differently at the end of a batch.
        sinh = (angles.expm1() - (-angles).expm1()) / 2
        weights = _softmin(distances, temperature) * angles / sinh
        # The projection would remove the multiple of x, but only to within its rounding.
        return torch.addcmul(weights @ prototypes, weights.sum(-1, keepdim=True), x, value=-1)

    def state_loss(
        self, x: Tensor, f: Tensor, x_next: Tensor, prototypes: Tensor, target: Tensor
    ) -> Tensor:
        return losses.flow_loss(
            x,
            f,
            x_next,
            prototypes,
            target,
            step=self.step,
            curv=self.curv,
            temperature=self.settings.temperature,
            weight=self.settings.decoupling_weight,
        ).total

    def velocity_loss(self, x: Tensor, f: Tensor, x_next: Tensor) -> Tensor:
        error = lf.project_tangent(x, f, self.curv) - lf.logmap(x, x_next, self.curv) / self.step
        return lf.tangent_inner(x, error, error, self.curv).mean()

    def diameter(self, x: Tensor) -> Tensor:
        return lf.diameter(x, self.curv)

    def nearest(self, x: Tensor, y: Tensor, k: int) -> Tensor:
        return lf.nearest(x, y, k, self.curv).indices

    def rollout(
        self, field: Field, x0: Tensor, prototypes: Tensor, steps: int, radius: Scalar
    ) -> lf.Rollout:
        return lf.rollout(
            field, x0, prototypes, steps=steps, step=self.step, curv=self.curv, radius=radius
        )


class FlatSpace:
    """The same methods with straight lines and Euclidean distances, and no entailment cones."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.step = 1 / settings.steps

    def embed(self, vectors: Tensor) -> Tensor:
        return vectors

    def alignment_loss(
        self, features: Tensor, prototypes: Tensor, target: Tensor, scales: tuple[Tensor, Tensor]
    ) -> Tensor:
        return self._contrastive(scales[0] * features, scales[1] * prototypes, target)

    def training_pair(self, x0: Tensor, x1: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        return x0.lerp(x1, t), x0.lerp(x1, t + self.step)

    def pull(self, x: Tensor, prototypes: Tensor, temperature: float) -> Tensor:
        return _softmin(torch.cdist(x, prototypes), temperature) @ prototypes - x

    def state_loss(
        self, x: Tensor, f: Tensor, x_next: Tensor, prototypes: Tensor, target: Tensor
    ) -> Tensor:
        moved = x.add(f, alpha=self.step)
        error = (moved - x_next).square().sum(-1).mean()
        decoupling = self._contrastive(moved, prototypes, target)
        return error + self.settings.decoupling_weight * decoupling

    def velocity_loss(self, x: Tensor, f: Tensor, x_next: Tensor) -> Tensor:
        return (f - (x_next - x) / self.step).square().sum(-1).mean()

    def diameter(self, x: Tensor) -> Tensor:
        return torch.cdist(x, x).max()

    def nearest(self, x: Tensor, y: Tensor, k: int) -> Tensor:
        # In float64, since the paths of a class end very close together.
        y = y.double()
        parts = [torch.cdist(rows, y).topk(k, largest=False)[1] for rows in x.double().split(1024)]
        return torch.cat(parts)

    @torch.no_grad()
    def rollout(
        self, field: Field, x0: Tensor, prototypes: Tensor, steps: int, radius: Scalar
    ) -> lf.Rollout:
        return plain_rollout(
            lambda x, t: x.add(field(x, t), alpha=self.step),
            lambda x: torch.cdist(x, prototypes),
            x0,
            steps,
            self.step,
            radius,
        )

    def _contrastive(self, x: Tensor, prototypes: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(torch.cdist(x, prototypes) / -self.settings.temperature, target)


Space = Hyperboloid | FlatSpace
