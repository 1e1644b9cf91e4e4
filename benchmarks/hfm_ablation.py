"""The ablation table of docs/hfm.md.

python -m benchmarks.hfm_ablation digits features.npz ...
"""

import argparse
import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats  # type: ignore[import-untyped, unused-ignore]
from sklearn.datasets import load_digits
from tqdm.auto import tqdm

from lorentzflow.cli.feature_files import Reader
from lorentzflow.cli.orientation import Layout
from lorentzflow.hfm import HFMClassifier, baselines
from lorentzflow.hfm.evaluation import entanglement_rate, few_shot_split
from lorentzflow.hfm.inputs import Array

SEEDS = (0, 1, 2)
OURS, FLAT = "HFM", "FMA*, its Euclidean control"
VARIANTS: dict[str, dict[str, Any]] = {
    OURS: {},
    "without stopping": {"stopping": False},
    "without the flow": {"flow": False},
    "without the flow or alignment": {"flow": False, "alignment": False},
    "without whitening": {"whiten": False},
    "without the blend": {"blend": False},
    "without the pull": {"pull": False},
    "with none of the three": {"whiten": False, "blend": False, "pull": False},
    "with velocity supervision": {"supervision": "velocity"},
    FLAT: {"geometry": "euclidean"},
    "FMA": {
        "geometry": "euclidean",
        "alignment": False,
        "supervision": "velocity",
        "stopping": False,
    },
}


class Data(NamedTuple):
    features: Array
    labels: Array
    prototypes: Any = None
    test: tuple[Array, Array] | None = None
    """Without it, a split is tested on the rows that it does not train on."""


class Result(NamedTuple):
    method: str
    column: str
    accuracy: float
    details: dict[str, float]


def read(source: str) -> Data:
    if source == "digits":
        return Data(*load_digits(return_X_y=True))
    reader, layout = Reader(), Layout("hfm train --layout")
    train = reader.training_set(source, None, layout)
    own, test = reader.test_set(train, None, None, layout), None
    if own and own.labels is not None:
        test = own.features.numpy(), own.labels
    return Data(train.features.numpy(), train.labels, reader.prototypes(train, None, layout), test)


def run_split(
    data: Data, column: str, shots: int, seed: int, methods: Sequence[str] = tuple(VARIANTS)
) -> Iterator[Result]:
    train, rest = few_shot_split(data.labels, shots, seed, spare=0 if data.test else 1)
    x, y = data.features[train], data.labels[train]
    queries, answers = data.test or (data.features[rest], data.labels[rest])

    def result(method: str, predicted: Array, **details: float) -> Result:
        return Result(method, column, float(np.mean(predicted == answers)), details)

    if data.prototypes is not None:
        yield result("zero-shot", np.unique(y)[baselines.zero_shot(data.prototypes, queries)])
    yield result("nearest class mean", baselines.nearest_class_mean(x, y, queries))
    yield result("linear probe", baselines.linear_probe(x, y, queries))

    trained: dict[str, HFMClassifier] = {}
    for method in methods:
        options = {"stopping": True, **VARIANTS[method]}
        if data.prototypes is None and options.pop("blend", None) is False and len(options) == 1:
            continue
        stopping = options.pop("stopping")  # it plays no part in training
        if repr(options) not in trained:
            fresh = HFMClassifier(**options, random_state=seed)
            trained[repr(options)] = fresh.fit(x, y, data.prototypes)
        model = trained[repr(options)].set_params(stopping=stopping)
        moved, details = model.transport(queries), {}
        if method == OURS:
            details = {"steps a row": float(moved.steps.mean()), "κ": model.curv_}
        if method in (OURS, FLAT):
            name = f"entanglement, {method.partition(',')[0]}"
            details[name] = entanglement_rate(model, queries, answers)
        yield result(method, moved.labels, **details)


def interval(values: Sequence[float]) -> str:
    """The mean and the half-width of Student's 95% interval, in percent."""
    half = stats.t.ppf(0.975, len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return f"{100 * statistics.mean(values):+.1f} ± {100 * half:.1f}"


def table(results: Sequence[Result]) -> str:
    accuracies: dict[str, dict[str, list[float]]] = {}
    details: dict[str, dict[str, list[float]]] = {}
    for method, column, accuracy, others in results:
        accuracies.setdefault(method, {}).setdefault(column, []).append(accuracy)
        for name, value in others.items():
            details.setdefault(name, {}).setdefault(column, []).append(value)

    rows = {
        method: {column: f"{100 * np.mean(values):.1f}" for column, values in cells.items()}
        for method, cells in accuracies.items()
    }
    # The splits differ far more than the methods do, so compare them split by split.
    for other in ("linear probe", "without the flow", FLAT):
        rows[f"HFM minus {other.partition(',')[0]}"] = {
            column: interval(np.subtract(accuracies[OURS][column], values).tolist())
            for column, values in accuracies.get(other, {}).items()
        }
    for name, cells in details.items():
        rows[name] = {column: f"{np.mean(values):.2f}" for column, values in cells.items()}

    columns = list(accuracies[OURS])
    lines = [["", *columns], ["---", *["--:"] * len(columns)]]
    lines += [[name, *(row.get(c, "") for c in columns)] for name, row in rows.items() if row]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines).replace("*", r"\*")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", default=["digits"], help="feature files, or digits")
    parser.add_argument("--shots", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--brief", action="store_true", help="only HFM, with and without the flow")
    options = parser.parse_args()
    methods = [OURS, "without the flow"] if options.brief else list(VARIANTS)
    data = {Path(source).stem: read(source) for source in options.sources}
    results: list[Result] = []
    for name, shots, seed in tqdm(list(product(data, options.shots, SEEDS)), unit="split"):
        results += run_split(data[name], f"{name}, {shots}", shots, seed, methods)
    print(table(results))


if __name__ == "__main__":
    main()
