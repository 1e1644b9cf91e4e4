"""The two stages of training: alignment places the points, then the field learns to move them."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from lorentzflow.hfm.lengths import ANY_LENGTH, length_range, stereographic_spread
from lorentzflow.hfm.model import FlowModel, unit
from lorentzflow.hfm.settings import Settings

Progress = Callable[[], object]
_ALIGNMENT_RATE = 1e-2


def total_updates(settings: Settings) -> int:
    """How often :func:`train` calls ``progress``."""
    return settings.alignment * settings.alignment_updates + settings.flow * settings.flow_updates


def train(
    settings: Settings,
    features: Tensor,
    target: Tensor,
    prototypes: Tensor | None,
    *,
    seed: int,
    device: torch.device,
    progress: Progress,
) -> FlowModel:
    """A model for checked inputs: float64 features, and targets that use every class index."""
    model = _initial_model(settings, features, target, prototypes, seed).to(device)
    batches = _Batches(settings, model.directions(features), target.to(device), seed)
    if settings.alignment:
        scalars = [model.text_logit, model.image_scale.log_value, model.curvature.log_value]
        _minimise(
            lambda: model.alignment_loss(*batches.rows()),
            [*scalars, model.prototypes],
            settings.alignment_updates,
            _ALIGNMENT_RATE,
            progress,
        )
    if model.field is not None:
        layout = model.layout()
        _minimise(
            lambda: model.flow_loss(layout, *batches.rows(), batches.times()),
            model.field.parameters(),
            settings.flow_updates,
            settings.learning_rate,
            progress,
        )
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise ValueError(
            f"training diverged: lower learning_rate ({settings.learning_rate}), "
            f"image_scale ({settings.image_scale}) or curv ({settings.curv})"
        )
    model.zero_grad()
    return model.requires_grad_(False)


@torch.no_grad()
def _initial_model(
    settings: Settings, features: Tensor, target: Tensor, prototypes: Tensor | None, seed: int
) -> FlowModel:
    classes, width = int(target.max()) + 1, features.size(1)
    lengths = length_range(features, target)
    # Given prototypes have no place in a further dimension.
    is_table = lengths is not None and prototypes is None
    spread = stereographic_spread(features, target) if is_table else None
    # Layers draw from the global generator, which belongs to the caller.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = FlowModel(settings, width, classes, spread)
    if lengths and spread is None and features.mean(0).norm() <= 1e-6 * lengths[1]:
        lengths = ANY_LENGTH  # directions from the origin are the same at every scale
    model.lengths = lengths
    model.centre.copy_(model.normalized(features).mean(0))
    if prototypes is None:
        rows = model.centred(features)
        centred = rows.new_zeros(classes, rows.size(1)).index_add_(0, target, rows)
    else:
        # Their own centre, since text and image features lie in different cones.
        centred = prototypes - prototypes.mean(0)
    model.prototypes.copy_(unit(centred))
    return model


class _Batches:
    """Draws jittered rows with replacement, on their device."""

    def __init__(self, settings: Settings, directions: Tensor, target: Tensor, seed: int) -> None:
        self._settings, self._directions, self._target = settings, directions, target
        self._generator = torch.Generator(directions.device).manual_seed(seed)
        root = math.sqrt(directions.size(1))
        # Noise of a fixed length is ever weaker along any one direction as the width grows.
        length = min(root / 8, 3) if settings.jitter is None else settings.jitter
        self._deviation = length / root

    def rows(self) -> tuple[Tensor, Tensor]:
        index = self._below(len(self._target))
        rows = self._directions[index]
        noise = torch.empty_like(rows).normal_(generator=self._generator)
        return unit(rows.add(noise, alpha=self._deviation)), self._target[index]

    def times(self) -> Tensor:
        """The times at which a rollout calls the field."""
        return self._below(self._settings.steps)[:, None].float() / self._settings.steps

    def _below(self, count: int) -> Tensor:
        shape = (self._settings.batch_size,)
        return torch.randint(count, shape, generator=self._generator, device=self._target.device)


def _minimise(
    loss: Callable[[], Tensor],
    parameters: Iterable[Tensor],
    updates: int,
    rate: float,
    progress: Progress,
) -> None:
    optimizer = torch.optim.AdamW(parameters, lr=rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in range(updates):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()
        progress()
