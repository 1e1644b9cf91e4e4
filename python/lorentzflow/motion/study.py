"""Which geometry of a many-step trajectory predicts how much a few-step sample degrades?

Each statistic is computed per clip and reduced to one value per replication. Intervals are taken
across replications, so they cover the sampling noise only.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorentzflow import flow
from lorentzflow._fields import FieldCaller
from lorentzflow.motion._batch import Batch, Reference
from lorentzflow.motion.correlation import (
    across_replications,
    partial_spearman,
    scipy_stats,
    spearman,
)
from lorentzflow.motion.evaluation import Evaluator, fid, r_precision
from lorentzflow.motion.kinematics import mpjpe
from lorentzflow.motion.protocol import ClipSet, FlowModel, StudySettings

_POOL = 32


@torch.no_grad()
def run_study(
    models: Mapping[str, FlowModel],
    clips: ClipSet,
    settings: StudySettings | None = None,
    *,
    evaluator: Evaluator | None = None,
    label: str = "",
    progress: Callable[[str], object] | None = None,
) -> dict[str, Any]:
    """Measures each model in its latent (Z), feature (X) and joint (Q) spaces.

    The result is plain data for :func:`write_report`. Each figure in it is a dict of ``mean``,
    ``half_width`` (of the 95% t-interval) and the replications' ``values``.

    Args:
        evaluator: adds FID and R-precision to the schedule and guidance comparisons.
        label: says what the data is, on every table and figure.
        progress: is told of each replication as it starts.
    """
    scipy_stats()  # fail before the work, not after
    settings = settings or StudySettings()
    if not models or len(clips.lengths) < 4:
        raise ValueError(
            f"run_study: needs a model and 4 clips, got {len(models)} and {len(clips.lengths)}"
        )
    chosen = settings.chosen_clips(len(clips.lengths))
    judge = None if evaluator is None else _Judge(evaluator, clips, chosen, settings.batch_size)
    found = {}
    for name, model in models.items():
        runs = []
        for index in range(settings.replications):
            if progress is not None:
                progress(f"{name}: replication {index + 1} of {settings.replications}")
            runs.append(_Replication(name, model, clips, settings, chosen, index, judge).results())
        facts = {"spaces": list(model.spaces), "sampled_at": model.guidance}
        found[name] = facts | across_replications(runs)
    listed = {"budgets": list(settings.budgets), "guidances": list(settings.guidances)}
    return {
        "label": label,
        "settings": asdict(settings) | listed,
        "clips": chosen.tolist(),
        "models": found,
    }


class _Judge:
    def __init__(self, evaluator: Evaluator, clips: ClipSet, chosen: Tensor, size: int) -> None:
        if clips.features is None:
            raise ValueError("run_study: an evaluator needs clips.features for FID, got None")
        if len(chosen) < _POOL:
            raise ValueError(f"run_study: R-precision needs {_POOL} clips, got {len(chosen)}")
        self._evaluator = evaluator
        device, batches = clips.lengths.device, chosen.split(size)
        self._texts = torch.cat([evaluator.embed_text(rows).clone() for rows in batches])
        self._real = torch.cat(
            [self.embed(clips.features[rows].to(device), clips.lengths[rows]) for rows in batches]
        )

    def embed(self, features: Tensor, lengths: Tensor) -> Tensor:
        """A copy, since an evaluator may return one buffer every time."""
        evaluator = self._evaluator
        embed = FieldCaller("run_study", "evaluator", lambda x: evaluator.embed_motion(x, lengths))
        return embed(features).clone()

    def scores(self, motions: Tensor) -> dict[str, float]:
        return {
            "fid": fid(motions, self._real),
            "r_precision": r_precision(motions, self._texts, pool=_POOL),
        }


class _Outcome(NamedTuple):
    """Of one few-step sampling of every clip."""

    scores: dict[str, float]
    degradation: Tensor
    integration_error: Tensor
    states: list[Tensor]


class _Replication:
    def __init__(
        self,
        name: str,
        model: FlowModel,
        clips: ClipSet,
        settings: StudySettings,
        chosen: Tensor,
        index: int,
        judge: _Judge | None,
    ) -> None:
        self._name, self._model, self._settings, self._judge = name, model, settings, judge
        size = settings.batch_size
        self._batches = [
            Batch(model, clips, settings, chosen[at : at + size], settings.generator(at, index))
            for at in range(0, len(chosen), size)
        ]
        self._references = [batch.reference(model.guidance, True) for batch in self._batches]
        self._paths = {space: _joined(self._references, space) for space in model.spaces}

    def results(self) -> dict[str, Any]:
        model, settings = self._model, self._settings
        outcomes = {n: self._run(flow.timesteps(n)) for n in settings.budgets}
        linear = {n: outcome.scores for n, outcome in outcomes.items()}
        others = settings.guidances if model.can_be_guided else ()
        return {
            "geometry": {space: _geometry(path) for space, path in self._paths.items()},
            **self._associations(outcomes),
            "schedules": {"linear": linear}
            | (self._schedules() if settings.compare_schedules else {}),
            "guidance": {
                float(w): self._at_guidance(w, linear) for w in sorted({model.guidance, *others})
            },
        }

    def _run(
        self,
        times: Tensor,
        guidance: float | None = None,
        references: list[Reference] | None = None,
    ) -> _Outcome:
        guidance = self._model.guidance if guidance is None else guidance
        degradations, errors, states, embeddings = [], [], [], []
        for batch, reference in zip(self._batches, references or self._references, strict=True):
            z = batch.sample(times, guidance)
            features = batch.features(z)
            degradations.append(mpjpe(batch.joints(features), reference.joints, batch.lengths))
            errors.append(batch.distance(z, reference.state))
            states.append(z)
            if self._judge is not None:
                embeddings.append(self._judge.embed(features, batch.lengths))
        degradation = torch.cat(degradations)
        if not degradation.isfinite().all():
            raise ValueError(
                f"run_study: {self._name} has samples that are not finite, at guidance {guidance} "
                f"and {len(times) - 1} or {self._settings.reference_steps} steps"
            )
        scores = {"degradation": float(degradation.mean())}
        if self._judge is not None:
            scores |= self._judge.scores(torch.cat(embeddings))
        return _Outcome(scores, degradation, torch.cat(errors), states)

    def _associations(self, outcomes: dict[int, _Outcome]) -> dict[str, Any]:
        """Spearman's ρ of each predictor with the degradation, and the gains' two controls."""
        along = torch.cat([torch.stack(reference.gains) for reference in self._references], 1)
        shapes = {
            f"{statistic} {space}": getattr(path, statistic)
            for statistic in ("arc_to_chord", "max_turn", "max_accel")
            for space, path in self._paths.items()
        }
        shapes["length"] = torch.cat([batch.lengths for batch in self._batches])
        found: dict[str, Any] = {"spearman": {}, "gain_vs_integration": {}, "gain_partial": {}}

        def note(table: str, predictor: str, steps: int, value: float) -> None:
            found[table].setdefault(predictor, {})[steps] = value

        for steps, (_, degradation, error, states) in outcomes.items():
            ends = zip(self._batches, self._references, states, strict=True)
            gains = {
                "gain end": along[-1],
                "gain mean": along.mean(0),
                "gain max": along.amax(0),
                "gain midpoint": torch.cat([b.gain(b.midpoint(r.state, z)) for b, r, z in ends]),
            }
            for name, values in (shapes | gains).items():
                note("spearman", name, steps, spearman(values, degradation))
            for name, values in gains.items():
                note("gain_vs_integration", name, steps, spearman(values, error))
                note("gain_partial", name, steps, partial_spearman(values, degradation, error))
        return found

    def _schedules(self) -> dict[str, Any]:
        budgets = self._settings.budgets
        grids = {name: [flow.timesteps(n, name) for n in budgets] for name in flow.SCHEDULES[1:]}
        for space in (self._model.spaces[0], "Q"):
            profile = self._paths[space].profile
            grids[f"arc {space}"] = [flow.arc_length_timesteps(profile, n) for n in budgets]
        return {
            name: {len(times) - 1: self._run(times).scores for times in each}
            for name, each in grids.items()
        }

    def _at_guidance(self, guidance: float, own: dict[int, dict[str, float]]) -> dict[str, Any]:
        """Each guidance is a field of its own, so it is measured against its own reference."""
        references, scores = self._references, own
        if guidance != self._model.guidance:
            references = [batch.reference(guidance, False) for batch in self._batches]
            scores = {n: self._run(flow.timesteps(n), guidance, references).scores for n in own}
        return _geometry(_joined(references, self._model.spaces[0])) | {"steps": scores}


def _joined(references: list[Reference], space: str) -> flow.PathStats:
    fields = zip(*(reference.paths[space] for reference in references), strict=True)
    return flow.PathStats(*(torch.cat(parts, -1) for parts in fields))


def _geometry(path: flow.PathStats) -> dict[str, Any]:
    ratio = path.arc_to_chord.double()
    found = {
        "arc_to_chord": ratio.mean(),
        "sd": ratio.std(),
        "min": ratio.min(),
        "max": ratio.max(),
        "max_turn": path.max_turn.mean(),
    }
    return {name: float(value) for name, value in found.items()}
