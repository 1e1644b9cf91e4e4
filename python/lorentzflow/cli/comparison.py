"""The baselines' accuracy, for ``hfm train`` to give beside its own."""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from lorentzflow.cli.feature_files import Samples, TrainingSet
from lorentzflow.hfm import baselines, inputs
from lorentzflow.hfm.inputs import Array

# Rows × width × classes: 1,000 classes of 16 shots and width 1,024 are a third of this.
MAX_PROBE_SIZE = 5e10


def baseline_accuracies(
    train: TrainingSet, prototypes: Tensor | None, scored: Samples
) -> dict[str, float | None]:
    """``None`` for one that does not apply or cannot run: the trained model matters more."""
    assert scored.labels is not None
    wanted = inputs.known_indices(scored.labels, train.classes)
    split = train.features, inputs.known_indices(train.labels, train.classes), scored.features

    def accuracy(name: str, predict: Callable[[], Array]) -> float | None:
        try:
            return float(np.mean(predict() == wanted))
        except (MemoryError, RuntimeError, ValueError) as error:
            print(f"note: no {name}, which failed: {error!r}", file=sys.stderr)
            return None

    result: dict[str, float | None] = dict.fromkeys(["zero_shot", "class_mean", "linear_probe"])
    if prototypes is not None:
        zero_shot = partial(baselines.zero_shot, prototypes, scored.features)
        result["zero_shot"] = accuracy("zero-shot", zero_shot)
    result["class_mean"] = accuracy("class mean", partial(baselines.nearest_class_mean, *split))
    if train.features.numel() * len(train.classes) <= MAX_PROBE_SIZE:
        result["linear_probe"] = accuracy("linear probe", partial(baselines.linear_probe, *split))
    else:
        print("note: no linear probe, which is slow on this many rows", file=sys.stderr)
    return result


def print_comparison(title: str, accuracies: dict[str, float | None]) -> None:
    print(title, file=sys.stderr)
    for name, accuracy in accuracies.items():
        if accuracy is not None:
            print(f"  {name.replace('_', ' '):<13}{accuracy:>7.1%}", file=sys.stderr)
