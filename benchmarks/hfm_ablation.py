"""The ablation tables of docs/hfm.md.

python -m benchmarks.hfm_ablation [features.npz]
"""

import argparse
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats  # type: ignore[import-untyped, unused-ignore]
from sklearn.datasets import load_digits
from tqdm.auto import tqdm

from lorentzflow.cli.feature_files import read_features
from lorentzflow.hfm import HFMClassifier
from lorentzflow.hfm.baselines import linear_probe, nearest_class_mean
from lorentzflow.hfm.evaluation import entanglement_rate, few_shot_split
from lorentzflow.hfm.inputs import Array

SHOTS = (1, 4, 16)
SEEDS = (0, 1, 2)
VARIANTS: dict[str, dict[str, Any]] = {
    "alignment": {"flow": False, "stopping": False},
    "+ flow": {"stopping": False},
    "+ stopping (HFM)": {},
    "HFM, velocity supervision": {"supervision": "velocity"},
    "FMA": {
        "geometry": "euclidean",
        "alignment": False,
        "supervision": "velocity",
        "stopping": False,
    },
    "FMA*": {"geometry": "euclidean"},
}


class Result(NamedTuple):
    method: str
    shots: int
    accuracy: float
    entanglement: float | None = None
    curvature: float | None = None


def run_split(
    features: Array, labels: Array, shots: int, seed: int, prototypes: Any = None
) -> Iterator[Result]:
    train, test = few_shot_split(labels, shots, seed)
    x, y, queries, answers = features[train], labels[train], features[test], labels[test]
    for method, baseline in (
        ("nearest class mean", nearest_class_mean),
        ("linear probe", linear_probe),
    ):
        yield Result(method, shots, float(np.mean(baseline(x, y, queries) == answers)))

    trained: dict[str, HFMClassifier] = {}
    for method, options in VARIANTS.items():
        key = repr({name: value for name, value in options.items() if name != "stopping"})
        if key not in trained:  # stopping plays no part in training
            trained[key] = HFMClassifier(**options, random_state=seed).fit(x, y, prototypes)
        model = trained[key].set_params(stopping=options.get("stopping", True))
        entanglement = entanglement_rate(model, queries, answers) if model.flow else None
        yield Result(
            method, shots, model.score(queries, answers), entanglement, model.curv_ or None
        )


def interval(values: Sequence[float]) -> str:
    """The mean and the half-width of Student's 95% interval, in percent."""
    half = stats.t.ppf(0.975, len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return f"{100 * statistics.mean(values):.1f} ± {100 * half:.1f}"


def table(results: Sequence[Result]) -> str:
    lines = [
        f"| method | {' | '.join(f'{shots}-shot' for shots in SHOTS)} | entanglement | κ |",
        "|---" * (len(SHOTS) + 3) + "|",
    ]
    for method in dict.fromkeys(result.method for result in results):
        groups = [[r for r in results if (r.method, r.shots) == (method, k)] for k in SHOTS]
        cells = [interval([r.accuracy for r in group]) for group in groups]
        for field, form in (("entanglement", "{:.1%}"), ("curvature", "{:.2f}")):
            values = [[getattr(r, field) for r in group] for group in groups]
            means = (form.format(np.mean(v)).rstrip("%") for v in values if None not in v)
            cells.append(" / ".join(means))
        lines.append(f"| {method} | {' | '.join(cells)} |".replace("*", r"\*"))
    # The splits differ far more than the methods do, so compare the geometries split by split.
    ours, flat = (
        [np.array([r.accuracy for r in results if (r.method, r.shots) == (m, k)]) for k in SHOTS]
        for m in ("+ stopping (HFM)", "FMA*")
    )
    gaps = [interval((a - b).tolist()) for a, b in zip(ours, flat, strict=True)]
    return "\n".join([*lines, rf"| HFM minus FMA\*, paired | {' | '.join(gaps)} |  |  |"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path, nargs="?", help="an .npz; by default, digits")
    path, prototypes = parser.parse_args().features, None
    if path is None:
        features, labels = load_digits(return_X_y=True)
    else:
        data = read_features(path, need_labels=True, with_prototypes=True)
        features, labels, prototypes = data.features.numpy(), data.labels, data.prototypes
    splits = tqdm([(shots, seed) for shots in SHOTS for seed in SEEDS], unit="split")
    runs = (run_split(features, labels, shots, seed, prototypes) for shots, seed in splits)
    print(table([result for run in runs for result in run]))


if __name__ == "__main__":
    main()
