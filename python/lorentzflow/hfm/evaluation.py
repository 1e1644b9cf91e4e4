"""Few-shot splits and the trajectory entanglement rate."""

import numpy as np
import torch

from lorentzflow.hfm import inputs
from lorentzflow.hfm.classifier import HFMClassifier
from lorentzflow.hfm.inputs import Array


def few_shot_split(labels: Array, shots: int, seed: int, spare: int = 1) -> tuple[Array, Array]:
    """The indices of ``shots`` random rows of each class, and of all the other rows.

    Each class must have ``spare`` rows left over.
    """
    if shots < 1:
        raise ValueError(f"shots must be at least 1, got {shots}")
    generator, chosen = np.random.default_rng(seed), []
    for label in np.unique(labels).tolist():
        rows = np.flatnonzero(labels == label)
        if len(rows) < shots + spare:
            raise ValueError(
                f"class {label!r} has {len(rows)} rows, but the split needs {shots + spare}"
            )
        chosen.append(generator.permutation(rows)[:shots])
    train = np.concatenate(chosen)
    return train, np.setdiff1d(np.arange(len(labels)), train)


def entanglement_rate(classifier: HFMClassifier, features: Array, labels: Array) -> float:
    """The share of paths whose nearest other path, at some step, belongs to another class.

    The start counts as a step. The rate depends on how many rows there are, so compare it only
    between models on the same rows.
    """
    model = classifier.model_
    paths = classifier.trajectories(features).to(model.centre.device)
    _, target = inputs.encode_labels(inputs.as_labels(labels, paths.size(1)))
    rows, space = torch.arange(len(target)), model.space()
    entangled = torch.zeros(len(target), dtype=torch.bool)
    for state in paths:
        first, second = space.nearest(state, state, 2).cpu().unbind(-1)
        entangled |= target[torch.where(first == rows, second, first)] != target
    return float(entangled.double().mean())
