"""The simple classifiers that a few-shot method has to beat. They take arrays, tensors or lists."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from lorentzflow.hfm import inputs
from lorentzflow.hfm.class_statistics import class_means
from lorentzflow.hfm.inputs import Array
from lorentzflow.hfm.lengths import l2_normalize

PROBE_C = 100.0
_ROWS_AT_ONCE = 4096


def zero_shot(prototypes: Any, queries: Any) -> Array:
    """For each query, the index of the row of ``prototypes`` with the greatest cosine."""
    directions = l2_normalize(inputs.as_matrix(prototypes, "prototypes"))
    return _best_class(lambda part: part @ directions.T, queries, directions.size(1))


def nearest_class_mean(features: Any, labels: Any, queries: Any) -> Array:
    """For each query, the label whose mean feature is nearest, in the Euclidean norm."""
    rows, classes, target = _training_set(features, labels)
    means = class_means(rows, target)
    return classes[_best_class(lambda part: -torch.cdist(part, means), queries, rows.size(1))]


def linear_probe(features: Any, labels: Any, queries: Any) -> Array:
    """For each query, its label by logistic regression, with C = 100, on centred unit features."""
    rows, classes, target = _training_set(features, labels)
    centre = rows.mean(dim=0)

    def directions(part: Tensor) -> Array:
        # Unit rows need no more than float32, in which the solver is about twice as fast.
        return l2_normalize(part - centre).float().numpy()

    with warnings.catch_warnings():
        # scikit-learn suspects a regression target when there is one shot a class.
        warnings.filterwarnings("ignore", "The number of unique classes")
        probe = LogisticRegression(C=PROBE_C, max_iter=1000).fit(directions(rows), target.numpy())

    def probabilities(part: Tensor) -> Tensor:
        return torch.from_numpy(probe.predict_proba(directions(part)))

    return classes[_best_class(probabilities, queries, rows.size(1))]


def _training_set(features: Any, labels: Any) -> tuple[Tensor, Array, Tensor]:
    rows = inputs.as_matrix(features, "features")
    return rows, *inputs.encode_labels(inputs.as_labels(labels, len(rows)))


def _best_class(scores: Callable[[Tensor], Tensor], queries: Any, width: int) -> Array:
    """Each query's highest-scoring class, without holding all N×C scores."""
    parts = inputs.as_matrix(queries, "queries", width).split(_ROWS_AT_ONCE)
    return torch.cat([scores(part).argmax(dim=1) for part in parts]).numpy()
