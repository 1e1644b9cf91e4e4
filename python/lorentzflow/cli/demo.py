"""16-shot Hyperbolic Flow Matching on scikit-learn's digits."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import tqdm  # noqa: F401  # so that, if missing, the error names the demo extra
from sklearn.datasets import load_digits
from torch import Tensor

from lorentzflow import Rollout, build_info
from lorentzflow._devices import pick_device
from lorentzflow.cli.plain_geometry import PlainHyperboloid
from lorentzflow.hfm.baselines import nearest_class_mean
from lorentzflow.hfm.classifier import HFMClassifier
from lorentzflow.hfm.evaluation import few_shot_split
from lorentzflow.hfm.inputs import Array
from lorentzflow.hfm.spaces import Hyperboloid

SHOTS = 16
SEEDS = (0, 1, 2)  # the defaults were chosen on seeds from 100 up
_ROUNDS = 40


def run(device_name: str | None = None) -> None:
    # The tensors are too small to gain from threads, which stall badly when a core is busy.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        _run(pick_device(device_name))
    finally:
        torch.set_num_threads(threads)


def _run(device: torch.device) -> None:
    features, labels = load_digits(return_X_y=True)
    print(f"{SHOTS}-shot Hyperbolic Flow Matching on digits, on {_describe(device)}", flush=True)
    results = []
    for seed in SEEDS:
        train, test = few_shot_split(labels, SHOTS, seed)
        classifier = HFMClassifier(random_state=seed, device=device, verbose=True)
        moved = classifier.fit(features[train], labels[train]).transport(features[test])
        baseline = nearest_class_mean(features[train], labels[train], features[test])
        accuracies = [np.mean(predicted == labels[test]) for predicted in (moved.labels, baseline)]
        results.append([*accuracies, moved.steps.mean(), classifier.curv_])

    print(f"\nTest accuracy on {len(test)} images")
    print(f"{'split':<7}{'HFM':>7}{'nearest class mean':>21}{'steps to stop':>16}{'curvature':>12}")
    rows = [*zip(SEEDS, results, strict=True), ("mean", np.mean(results, axis=0))]
    for name, (ours, theirs, steps, curv) in rows:
        print(f"{name:<7}{ours:>7.1%}{theirs:>21.1%}{steps:>16.1f}{curv:>12.2f}")

    work = GeometryWork(classifier, features[test], labels[test])
    print(f"\n{'Geometry alone, without the field':<36}{'lorentzflow':>12}{'plain PyTorch':>16}")
    for name, job in (
        (f"training step, {classifier.batch_size} rows", work.training_step),
        (f"rollout, {len(test)} rows", work.rollout),
    ):
        ours, theirs = _median_times([partial(job, work.fused), partial(job, work.plain)], device)
        print(f"{name:<36}{ours * 1e6:>9.0f} us{theirs * 1e6:>13.0f} us{theirs / ours:>7.1f}x")


class GeometryWork:
    """A trained model's own work on digits, with the field's outputs computed beforehand."""

    def __init__(self, classifier: HFMClassifier, features: Array, labels: Array) -> None:
        model, settings = classifier.model_, classifier.model_.settings
        layout, device = model.layout(), model.centre.device
        self.fused = Hyperboloid(settings, classifier.curv_)
        self.plain = PlainHyperboloid(settings, classifier.curv_)
        self._prototypes, self._radius = layout.prototypes, model.stop_radius(layout)
        self._vectors = layout.image_scale * model.directions(torch.tensor(features))

        states = classifier.trajectories(features)[:-1].to(device)
        self._outputs = [
            model.velocity(layout, x, x.new_full((len(x), 1), move / settings.steps))
            for move, x in enumerate(states)
        ]
        self._target = torch.tensor(labels[: settings.batch_size], device=device)
        rows = torch.arange(len(self._target), device=device)
        self._t = (rows % settings.steps)[:, None].float() / settings.steps
        self._f = torch.stack(self._outputs)[rows % settings.steps, rows].requires_grad_()

    def training_step(self, space: Hyperboloid | PlainHyperboloid) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient for the field's output."""
        x0 = space.embed(self._vectors[: len(self._target)])
        x, x_next = space.training_pair(x0, self._prototypes[self._target], self._t)
        loss = space.state_loss(x, self._f, x_next, self._prototypes, self._target)
        return loss, torch.autograd.grad(loss, self._f)[0]

    def rollout(self, space: Hyperboloid | PlainHyperboloid) -> Rollout:
        outputs, x0 = iter(self._outputs), space.embed(self._vectors)
        return space.rollout(
            lambda x, t: next(outputs), x0, self._prototypes, len(self._outputs), self._radius
        )


def _median_times(jobs: list[Callable[[], Any]], device: torch.device) -> list[float]:
    """Interleaved, so that drift hits all alike."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    samples: list[list[float]] = [[] for _ in jobs]
    for _ in range(_ROUNDS):
        for job, times in zip(jobs, samples, strict=True):
            job()  # warms the caches that the other job has just used
            start = now()
            job()
            times.append(now() - start)
    return [statistics.median(times) for times in samples]


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    return f"one CPU thread ({build_info()['cpu_isa']})"
