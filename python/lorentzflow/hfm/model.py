"""Everything that a classifier learns, and the way from features to a rollout."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

import lorentzflow as lf
from lorentzflow._native import Scalar
from lorentzflow.hfm.class_statistics import whiten
from lorentzflow.hfm.field import ResidualField
from lorentzflow.hfm.lengths import ANY_LENGTH, Range, l2_normalize, stereographic
from lorentzflow.hfm.settings import Settings
from lorentzflow.hfm.spaces import FlatSpace, Hyperboloid, Space
from lorentzflow.ops.rollouts import default_radius_factor, paper_radius_factor


class Layout(NamedTuple):
    """What alignment settles, and the flow then takes as fixed."""

    space: Space
    image_scale: Tensor
    prototypes: Tensor


def unit(vectors: Tensor) -> Tensor:
    """Rows of length 1, as float32. Zero rows stay zero."""
    return normalize(vectors, dim=-1, eps=torch.finfo(vectors.dtype).tiny).float()


class FlowModel(nn.Module):
    """The centre and whitening, the prototypes, the two scales, the curvature and the field."""

    centre: Tensor
    whitening: Tensor | None
    lengths: Range | None = ANY_LENGTH
    """The range of the training rows' lengths, or None if rows are L2-normalised first."""
    spread: float | None = None
    """The scale of the stereographic projection, which adds a dimension; None if there is none."""

    def __init__(
        self,
        settings: Settings,
        features: int,
        classes: int,
        spread: float | None = None,
        whitening: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.spread = spread
        width = features + (spread is not None)
        self.prototypes = nn.Parameter(torch.zeros(classes, width))
        self.curvature = lf.nn.Curvature(settings.curv)
        self.image_scale = lf.nn.Positive(settings.image_scale)
        # α_txt is α_img times the sigmoid of this: half at first, and always less.
        self.text_logit = nn.Parameter(torch.zeros(()))
        dim = width + (settings.geometry == "hyperbolic")
        self.field = ResidualField(dim, settings.width, settings.blocks) if settings.flow else None
        self.float()
        # Centring in float64 keeps features that sit on a large offset.
        self.register_buffer("centre", torch.zeros(features, dtype=torch.float64))
        self.register_buffer("whitening", whitening)

    @property
    def moves(self) -> int:
        """The most moves that a row makes."""
        return self.settings.steps if self.settings.flow else 0

    def directions(self, features: Tensor) -> Tensor:
        """Centred, whitened unit features, on the model's device."""
        rows = features.to(self.centre)
        rows = l2_normalize(rows) if self.lengths is None else rows
        rows = whiten(rows - self.centre, self.whitening)
        return unit(rows if self.spread is None else stereographic(rows, self.spread))

    def scales(self) -> tuple[Tensor, Tensor]:
        """α_img and α_txt. Without alignment there is no hierarchy, and they are equal."""
        image = self.image_scale()
        return image, image * self.text_logit.sigmoid() if self.settings.alignment else image

    def probability_temperature(self) -> float:
        """Of the softmax that turns mean distances along a path into probabilities."""
        # A path heads for the winner, and widens its lead by about this factor.
        lead = 1.5 if self.settings.flow else 1
        # Scales grow as alignment overfits, and new rows do not deserve that confidence.
        return self.settings.temperature * lead * max(1, float(self.scales()[1]))

    def space(self) -> Space:
        if self.settings.geometry == "euclidean":
            return FlatSpace(self.settings)
        return Hyperboloid(self.settings, self.curvature())

    @torch.no_grad()
    def layout(self) -> Layout:
        space, (image_scale, text_scale) = self.space(), self.scales()
        return Layout(space, image_scale, space.embed(text_scale * unit(self.prototypes)))

    def alignment_loss(self, directions: Tensor, target: Tensor) -> Tensor:
        return self.space().alignment_loss(directions, unit(self.prototypes), target, self.scales())

    def velocity(self, layout: Layout, x: Tensor, t: Tensor) -> Tensor:
        """The whole field: the network's output, and the pull that it corrects."""
        assert self.field is not None
        learnt: Tensor = self.field(x, t)
        if not self.settings.pull:
            return learnt
        # Distances concentrate in a wide space, where a soft pull drifts to crowds of prototypes.
        sharpness = min(max(len(self.centre) / 128, 1), 4)
        pull = layout.space.pull(x, layout.prototypes, self.settings.temperature / sharpness)
        return learnt.addcdiv(pull, 1 - t)

    def flow_loss(self, layout: Layout, directions: Tensor, target: Tensor, t: Tensor) -> Tensor:
        space, image_scale, prototypes = layout
        x0 = space.embed(image_scale * directions)
        x, x_next = space.training_pair(x0, prototypes[target], t)
        f = self.velocity(layout, x, t)
        if self.settings.supervision == "velocity":
            return space.velocity_loss(x, f, x_next)
        return space.state_loss(x, f, x_next, prototypes, target)

    def stop_radius(self, layout: Layout) -> Scalar:
        if not self.settings.stopping:
            return 0.0
        factor = self.settings.stop_factor
        if factor is None:
            factor = default_radius_factor(len(layout.prototypes))
        elif isinstance(factor, str):
            factor = paper_radius_factor(len(layout.prototypes))
        return factor * layout.space.diameter(layout.prototypes)

    def rollout(
        self, layout: Layout, directions: Tensor, radius: Scalar, states: list[Tensor] | None = None
    ) -> lf.Rollout:
        """Moves the rows; ``states``, if given, receives the state before each move."""

        def field(x: Tensor, t: Tensor) -> Tensor:
            if states is not None:
                states.append(x.clone())
            return self.velocity(layout, x, t)

        space, image_scale, prototypes = layout
        x0 = space.embed(image_scale * directions)
        return space.rollout(field, x0, prototypes, self.moves, radius)
