"""One batch of clips with its noise, followed through a model's spaces."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lorentzflow import flow
from lorentzflow._fields import FieldCaller
from lorentzflow.flow._spaces import point_at
from lorentzflow.motion.kinematics import recover_from_ric
from lorentzflow.motion.protocol import ClipSet, FlowModel, StudySettings
from lorentzflow.ops.geometry import expmap0, geodesic

_GAIN_TIMES = (0.25, 0.5, 0.75, 1.0)


class Reference(NamedTuple):
    state: Tensor
    joints: Tensor
    paths: dict[str, flow.PathStats]
    gains: list[Tensor]


class Batch:
    def __init__(
        self,
        model: FlowModel,
        clips: ClipSet,
        settings: StudySettings,
        indices: Tensor,
        generator: torch.Generator,
    ) -> None:
        self._model, self._clips, self._settings = model, clips, settings
        device = clips.lengths.device
        self.lengths = clips.lengths[indices]
        self._state_lengths = (self.lengths + model.stride - 1) // model.stride
        self._cond = [extra[indices].to(device) for extra in clips.cond]
        self._noise = torch.randn(len(indices), *model.shape, generator=generator).to(device)
        if model.curv is not None:
            self._noise = expmap0(self._noise[..., 1:], model.curv)
        self._probe_state = generator.get_state()
        decoder = model.decoder
        self._decoder = None if decoder is None else FieldCaller("run_study", "decoder", decoder)
        self._decodes_to_half = False

    def features(self, z: Tensor) -> Tensor:
        if self._decoder is None:
            return z
        features = self._decoder(z)
        self._decodes_to_half = features.itemsize < 4
        return features.float() if self._decodes_to_half else features

    def joints(self, features: Tensor) -> Tensor:
        clips = self._clips
        return recover_from_ric(features, clips.joints_num, mean=clips.mean, std=clips.std)

    def sample(
        self, times: Tensor, guidance: float, watch: Callable[[Tensor, Tensor], None] | None = None
    ) -> Tensor:
        return flow.sample(
            self._model.field,
            self._noise,
            timesteps=times,
            guidance=guidance,
            null_cond=self._model.null_cond,
            uncond=self._model.uncond,
            curv=self._model.curv,
            cond=self._cond,
            callback=watch,
        ).state

    def distance(self, a: Tensor, b: Tensor) -> Tensor:
        return flow.distance(a, b, self._state_lengths, curv=self._model.curv)

    def midpoint(self, a: Tensor, b: Tensor) -> Tensor:
        curv = self._model.curv
        return (a + b) / 2 if curv is None else geodesic(a, b, 0.5, curv)

    def gain(self, z: Tensor) -> Tensor:
        """Every state gets the same probes, so the variants differ only in where they look."""
        curv = self._model.curv

        def output(probed: Tensor) -> Tensor:
            return self.joints(self.features(probed if curv is None else point_at(z, probed, curv)))

        return flow.output_gain(
            output,
            z if curv is None else torch.zeros_like(z[..., 1:]),
            probes=self._settings.probes,
            eps=self._settings.eps,
            # A half type would round a finite probe away.
            exact=self._settings.exact_gain or self._decodes_to_half,
            lengths=self.lengths,
            norm="rms",
            generator=torch.Generator().set_state(self._probe_state),
        )

    def reference(self, guidance: float, in_full: bool) -> Reference:
        """The many-step sample; ``in_full`` adds the mapped paths and the gains along the way."""
        steps = self._settings.reference_steps
        spaces = self._model.spaces if in_full else self._model.spaces[:1]
        trackers = {spaces[0]: flow.PathTracker(self._state_lengths, curv=self._model.curv)}
        for space in spaces[1:]:
            norm = "rms" if space == "Q" else "euclidean"
            trackers[space] = flow.PathTracker(self.lengths, norm=norm)
        gain_steps = [round(time * steps) for time in _GAIN_TIMES if in_full]
        gains: list[Tensor] = []
        seen = itertools.count()

        def watch(z: Tensor, t: Tensor) -> None:
            states = {spaces[0]: z}
            if in_full:
                states["X"] = self.features(z)
                states["Q"] = self.joints(states["X"])
            for space, tracker in trackers.items():
                tracker.update(states[space])
            if next(seen) in gain_steps:
                gains.append(self.gain(z))

        state = self.sample(flow.timesteps(steps), guidance, watch)
        paths = {space: tracker.result() for space, tracker in trackers.items()}
        return Reference(state, self.joints(self.features(state)), paths, gains)
