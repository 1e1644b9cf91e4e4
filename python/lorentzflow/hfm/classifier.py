"""Few-shot classification of fixed features, with scikit-learn's interface."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.validation import check_is_fitted, check_random_state
from torch import Tensor

from lorentzflow import Rollout
from lorentzflow._devices import pick_device
from lorentzflow._extras import needs_extra
from lorentzflow.hfm import inputs
from lorentzflow.hfm.inputs import Array
from lorentzflow.hfm.lengths import check_scale
from lorentzflow.hfm.model import FlowModel
from lorentzflow.hfm.settings import Settings
from lorentzflow.hfm.training import Progress, plan, train

_ROWS_AT_ONCE = 4096


class Transport(NamedTuple):
    """The result of :meth:`HFMClassifier.transport`, for N rows and C classes."""

    labels: Array
    """``(N,)``: the predictions."""
    scores: Array
    """``(N, C)``: distances to the prototypes, summed over the row's states."""
    steps: Array
    """``(N,)``: how many times each row moved."""
    diverged: Array
    """``(N,)``: whether the row met a state that is not finite, and kept the one before."""


class HFMClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Carries each feature towards its class's prototype, along a learnt hyperbolic flow.

    >>> features, labels = [[1, 0], [0.9, 0.2], [0, 1], [0.1, 0.8]], ["cat", "cat", "dog", "dog"]
    >>> classifier = HFMClassifier(flow_updates=20).fit(features, labels)
    >>> classifier.predict([[0.2, 0.9]]).tolist()
    ['dog']

    Args:
        geometry: ``"hyperbolic"``, or ``"euclidean"`` for the control.
        alignment: put prototypes nearer the origin than features, and learn the prototypes, both
            scales and the curvature.
        flow: train the field. Without it a row takes the class of its nearest prototype.
        stopping: stop a row once it is near a prototype. It can be changed after ``fit``.
        supervision: ``"state"``, the step and decoupling losses; or ``"velocity"``, plain flow
            matching.
        whiten: even out the features' spread within classes first.
        blend: start each prototype between the given one and its class's mean.
        pull: the field is the pull towards the softmax-weighted prototypes, and the network only
            corrects it.
        steps: the most moves that a row makes; each has size ``1 / steps``.
        stop_factor: "near", as a share of the prototypes' diameter; ``"paper"`` is
            ``0.5 * log10(classes)``, and the default is that or 0.5, whichever is less. It can be
            changed after ``fit``.
        curv: where the curvature starts.
        image_scale: where the features' radius starts. The prototypes' starts at half of it.
        temperature: of both contrastive terms.
        entailment_weight: of the cone term in the alignment loss.
        decoupling_weight: of the contrastive term in the flow loss.
        jitter: the length of the noise added to the unit features in training; by default
            ``min(√D / 8, 1)``.
        blocks: the field's residual blocks.
        width: the field's width.
        batch_size: rows in an update, drawn with replacement.
        alignment_updates: optimiser steps in the first stage; by default ten epochs, from 100 to
            5,000.
        flow_updates: optimiser steps in the second stage; by default ten epochs, from 1,500 to
            5,000.
        learning_rate: the field's, which decays along a cosine. By default 2e-3, and with ``pull``
            128 / D of that for wider features.
        random_state: an integer, a NumPy ``RandomState``, or ``None`` for a fresh seed.
        device: by default the GPU, if there is one.
        verbose: show a progress bar in ``fit``.

    Attributes:
        classes_: the labels, sorted.
        n_features_in_: the features' width.
        feature_names_in_: their column names, if they were a data frame.
        curv_: the learnt curvature; 0 for the Euclidean control.
        prototypes_: the prototypes as points, in the order of ``classes_``.
        model_: the ``torch.nn.Module`` that holds everything learnt.
    """

    def __init__(
        self,
        *,
        geometry: str = Settings.geometry,
        alignment: bool = Settings.alignment,
        flow: bool = Settings.flow,
        stopping: bool = Settings.stopping,
        supervision: str = Settings.supervision,
        whiten: bool = Settings.whiten,
        blend: bool = Settings.blend,
        pull: bool = Settings.pull,
        steps: int = Settings.steps,
        stop_factor: float | str | None = Settings.stop_factor,
        curv: float = Settings.curv,
        image_scale: float = Settings.image_scale,
        temperature: float = Settings.temperature,
        entailment_weight: float = Settings.entailment_weight,
        decoupling_weight: float = Settings.decoupling_weight,
        jitter: float | None = Settings.jitter,
        blocks: int = Settings.blocks,
        width: int = Settings.width,
        batch_size: int = Settings.batch_size,
        alignment_updates: int | None = Settings.alignment_updates,
        flow_updates: int | None = Settings.flow_updates,
        learning_rate: float | None = Settings.learning_rate,
        random_state: int | np.random.RandomState | None = 0,
        device: str | torch.device | None = None,
        verbose: bool = False,
    ) -> None:
        self.geometry = geometry
        self.alignment = alignment
        self.flow = flow
        self.stopping = stopping
        self.supervision = supervision
        self.whiten = whiten
        self.blend = blend
        self.pull = pull
        self.steps = steps
        self.stop_factor = stop_factor
        self.curv = curv
        self.image_scale = image_scale
        self.temperature = temperature
        self.entailment_weight = entailment_weight
        self.decoupling_weight = decoupling_weight
        self.jitter = jitter
        self.blocks = blocks
        self.width = width
        self.batch_size = batch_size
        self.alignment_updates = alignment_updates
        self.flow_updates = flow_updates
        self.learning_rate = learning_rate
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    def fit(self, X: Any, y: Any, prototypes: Any = None) -> "HFMClassifier":
        """Trains on ``(N, D)`` features and ``(N,)`` labels: arrays, tensors or lists.

        ``prototypes``, such as text embeddings, is a mapping from label to a ``(D,)`` vector, or a
        ``(C, D)`` matrix in the order of the sorted labels. Without it, class means are used.
        """
        settings = Settings(**{field.name: getattr(self, field.name) for field in fields(Settings)})
        device = pick_device(self.device)
        rows = inputs.as_matrix(X, "features")
        classes, target = inputs.encode_labels(inputs.as_labels(y, len(rows)))
        if len(getattr(y, "shape", ())) == 2:
            message = "A column-vector y was passed when a 1d array was expected"
            warnings.warn(message, DataConversionWarning, stacklevel=2)
        if (rows == rows[0]).all():
            raise ValueError("features are the same in every row, so there is nothing to learn")
        inputs.check_not_continuous(classes, len(rows))
        columns = inputs.column_names(X)
        if prototypes is not None:
            inputs.check_columns(prototypes, columns, "prototypes")
            prototypes = inputs.as_prototypes(prototypes, classes, rows.size(1))
        seed = _draw_seed(self.random_state)
        updates = plan(settings, *rows.shape).total_updates
        with _own_modes(device), _progress(updates, self.verbose) as progress:
            model = train(
                settings, rows, target, prototypes, seed=seed, device=device, progress=progress
            )
        return self._adopt(model, classes, columns)

    def predict(self, X: Any) -> Array:
        """Each row's label."""
        (index,) = self._collect(X, "prediction")
        labels: Array = self.classes_[index]
        return labels

    def decision_function(self, X: Any) -> Array:
        """``(N, C)``: minus the mean distance to each prototype along the row's path.

        For two classes it is, as in scikit-learn, the second column minus the first.
        """
        closeness = self._closeness(X)
        return closeness[:, 1] - closeness[:, 0] if len(self.classes_) == 2 else closeness

    def predict_proba(self, X: Any) -> Array:
        """``(N, C)``: a softmax of minus the mean distances along the row's path."""
        closeness = torch.from_numpy(self._closeness(X))
        return (closeness / self.model_.probability_temperature()).softmax(-1).numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows predicted correctly."""
        (predicted,) = self._collect(X, "prediction")
        wanted = inputs.known_indices(inputs.as_labels(y, len(predicted)), self.classes_)
        return float(np.average(predicted == wanted, weights=sample_weight))

    def transport(self, X: Any) -> Transport:
        """The predictions, with the scores and step counts behind them."""
        index, *rest = self._collect(X, "prediction", "scores", "steps", "diverged")
        return Transport(self.classes_[index], *rest)

    def trajectories(self, X: Any) -> Tensor:
        """Every state, ``(steps+1, N, D+1)``, on the CPU. A row that has stopped repeats its last.

        The Euclidean control has width D, and a table may gain a dimension (see docs/hfm.md).
        Without ``flow`` there is only the start.
        """
        paths = []
        for result, states in self._rollouts(X, record=True):
            resting = [result.state] * (self.model_.moves + 1 - len(states))
            paths.append(torch.stack(states + resting).cpu())
        return torch.cat(paths, dim=1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file, atomically."""
        self._take_stopping_rule()
        with needs_extra("hfm", "HFMClassifier.save"):
            from lorentzflow.hfm.storage import Saved, save_model
        seed = int(self.random_state) if isinstance(self.random_state, Integral) else None
        columns = getattr(self, "feature_names_in_", None)
        save_model(path, Saved(self.model_, self.classes_, seed, columns))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], device: str | torch.device | None = None
    ) -> "HFMClassifier":
        """Reads a file written by :meth:`save`. Nothing is unpickled."""
        with needs_extra("hfm", "HFMClassifier.load"):
            from lorentzflow.hfm.storage import load_model
        model, classes, seed, columns = load_model(path)
        classifier = cls(**asdict(model.settings), random_state=seed, device=device)
        return classifier._adopt(model.to(pick_device(device)), classes, columns)

    def _adopt(self, model: FlowModel, classes: Array, columns: Array | None) -> "HFMClassifier":
        self.__dict__.pop("feature_names_in_", None)
        if columns is not None:
            self.feature_names_in_ = columns
        self.model_ = model
        self.classes_ = classes
        self.n_features_in_ = len(model.centre)
        self.curv_ = float(model.curvature()) if model.settings.geometry == "hyperbolic" else 0.0
        self.prototypes_ = model.layout().prototypes.cpu()
        return self

    def _take_stopping_rule(self) -> None:
        """It plays no part in training, so the present options hold, not those at ``fit``."""
        check_is_fitted(self)
        self.model_.settings = replace(
            self.model_.settings, stopping=self.stopping, stop_factor=self.stop_factor
        )

    def _closeness(self, features: Any) -> Array:
        scores, steps = self._collect(features, "scores", "steps")
        closeness: Array = scores / -(steps[:, None] + 1).astype(scores.dtype)
        return closeness

    def _collect(self, features: Any, *names: str) -> list[Array]:
        """These fields of every row's rollout. The others, such as the scores, are not kept."""
        parts, start = [], 0
        for result, _ in self._rollouts(features, record=False):
            if (failed := (result.prediction < 0).nonzero()).numel():
                raise ValueError(f"features are too large to embed in row {start + int(failed[0])}")
            parts.append([getattr(result, name).cpu().numpy() for name in names])
            start += len(result.prediction)
        return [np.concatenate(column) for column in zip(*parts, strict=True)]

    def _rollouts(self, features: Any, record: bool) -> Iterator[tuple[Rollout, list[Tensor]]]:
        self._take_stopping_rule()
        model, device = self.model_, self.model_.centre.device
        inputs.check_columns(features, getattr(self, "feature_names_in_", None))
        rows = inputs.as_matrix(features, "features")
        if rows.size(1) != self.n_features_in_:
            raise ValueError(
                f"X has {rows.size(1)} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )
        if len(rows) == 0:
            raise ValueError("features have no rows")
        check_scale(rows, model.lengths)
        with torch.autocast(device.type, enabled=False):
            layout = model.layout()
            radius = model.stop_radius(layout)
        for part in rows.split(_ROWS_AT_ONCE):
            states: list[Tensor] = []
            with torch.autocast(device.type, enabled=False):
                result = model.rollout(
                    layout, model.directions(part), radius, states if record else None
                )
            yield result, states


def _draw_seed(random_state: Any) -> int:
    try:
        return int(check_random_state(random_state).randint(2**31 - 1))
    except ValueError as error:
        raise ValueError(f"random_state cannot be {random_state!r}: {error}") from error


@contextmanager
def _own_modes(device: torch.device) -> Iterator[None]:
    """``fit`` is often called right after an encoder, still inside its no_grad or autocast."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


@contextmanager
def _progress(total: int, shown: bool) -> Iterator[Progress]:
    if not shown:
        yield lambda: None
        return
    with needs_extra("hfm", "verbose=True"):
        from tqdm.auto import tqdm
    with tqdm(total=total, desc="training", unit="update", mininterval=0.5) as bar:
        yield bar.update
