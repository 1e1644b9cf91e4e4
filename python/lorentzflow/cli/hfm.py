"""``hfm train`` and ``hfm predict``. The result goes to stdout as JSON, all else to stderr."""

import argparse
import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lorentzflow._devices import pick_device
from lorentzflow.cli.array_files import split_source
from lorentzflow.cli.comparison import baseline_accuracies, print_comparison
from lorentzflow.cli.feature_files import Reader, Samples, TrainingSet
from lorentzflow.cli.messages import blaming, note
from lorentzflow.cli.orientation import Layout
from lorentzflow.hfm import inputs, picture
from lorentzflow.hfm.classifier import HFMClassifier
from lorentzflow.hfm.inputs import Array
from lorentzflow.hfm.settings import Settings


def train(options: argparse.Namespace) -> None:
    classifier = HFMClassifier(
        **_parse_settings(options.set),
        device=pick_device(options.device),
        verbose=not options.quiet,
    )
    sources = [options.data, options.labels, options.test, options.test_labels, options.prototypes]
    _check_outputs(options, [options.model, options.plot], sources)
    if options.plot:
        picture.check_drawable(classifier, options.plot)
    data, prototypes, test = _read_for_training(options)

    with blaming(data.entry.file.path):
        classifier.fit(data.features, data.labels, prototypes)
    classifier.save(options.model)
    splits = {"train": Samples(data.entry, data.features, data.labels)}
    splits |= {"test": test} if test else {}
    result: dict[str, Any] = {
        "model": str(options.model),
        "classes": classifier.classes_.tolist(),
        "prototypes": "class means" if prototypes is None else "given",
        "curvature": classifier.curv_,
        **{name: _classify(classifier, samples)[1] for name, samples in splits.items()},
    }
    scored_on = "test" if test else "train"
    scored, accuracies = splits[scored_on], {}
    if not options.no_baselines:
        accuracies = baseline_accuracies(data, prototypes, scored)
        result["baselines"] = {"scored_on": scored_on, **accuracies}
    if not options.quiet:
        title = f"Accuracy on the {len(scored.features)} {scored_on} rows of {scored.entry}"
        print_comparison(title, {**accuracies, "HFM": result[scored_on]["accuracy"]})
    _report(result, classifier, scored, options.plot)


def predict(options: argparse.Namespace) -> None:
    _check_outputs(options, [options.plot], [options.data, options.labels, options.model])
    classifier = HFMClassifier.load(options.model, options.device)
    if options.plot:
        picture.check_drawable(classifier, options.plot)
    reader, layout = Reader(), Layout("--layout", options.layout)
    data = reader.queries(
        options.data, options.labels, layout, classifier.n_features_in_, classifier.classes_
    )
    reader.note_unused()
    labels, summary = _classify(classifier, data)
    result = {**summary, "predictions": [inputs.decoded(label) for label in labels.tolist()]}
    _report(result, classifier, data, options.plot)


def _read_for_training(
    options: argparse.Namespace,
) -> tuple[TrainingSet, Tensor | None, Samples | None]:
    """Everything is read and checked first, so that no mistake shows only after training."""
    reader = Reader()
    data = reader.training_set(options.data, options.labels, Layout("--layout", options.layout))
    layout = Layout("--prototypes-layout", options.prototypes_layout)
    prototypes = reader.prototypes(data, options.prototypes, layout)
    layout = Layout("--test-layout", options.test_layout)
    test = reader.test_set(data, options.test, options.test_labels, layout)
    reader.note_unused()
    return data, prototypes, test


def _parse_settings(assignments: list[str]) -> dict[str, Any]:
    names = [field.name for field in fields(Settings)]
    values: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals or name not in [*names, "random_state"]:
            raise ValueError(
                f"--set {assignment}: expected NAME=VALUE, where NAME is one of "
                f"{', '.join(names)}, random_state"
            )
        try:
            values[name] = None if text.lower() == "none" else json.loads(text.lower())
        except json.JSONDecodeError:
            values[name] = text
    Settings(**{name: value for name, value in values.items() if name in names})
    return values


def _check_outputs(
    options: argparse.Namespace, outputs: list[Path | None], sources: list[str | Path | None]
) -> None:
    """Before any work is done, so that none is lost."""
    taken = {split_source(source)[0].resolve() for source in sources if source}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise ValueError(f"{path} is named twice; an output needs a file of its own")
        taken.add(path.resolve())
        if path.is_dir():
            raise ValueError(f"{path} is a folder; name a file")
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"cannot write {path}: the folder is missing or read-only")
        if path.exists() and not options.force:
            raise ValueError(f"{path} exists; pass --force to replace it")


def _classify(classifier: HFMClassifier, data: Samples) -> tuple[Array, dict[str, Any]]:
    """Each row's label, and a summary."""
    path = data.entry.file.path
    with blaming(path):
        index, steps, diverged = classifier._collect(
            data.features, "prediction", "steps", "diverged"
        )
    summary: dict[str, Any] = {
        "source": str(data.entry),
        "rows": len(data.features),
        "mean_steps": float(steps.mean()),
        "diverged": int(diverged.sum()),
    }
    if data.labels is not None:
        wanted = inputs.known_indices(data.labels, classifier.classes_)
        summary["accuracy"] = float(np.mean(index == wanted))
        summary["unknown_labels"] = unknown = int(np.sum(wanted < 0))
        if unknown:
            note(
                path, f"{unknown} of {len(wanted)} labels are no training class, and count as wrong"
            )
    return classifier.classes_[index], summary


def _report(
    result: dict[str, Any], classifier: HFMClassifier, data: Samples, plot: Path | None
) -> None:
    print(json.dumps(result, indent=2, default=str), flush=True)
    if plot:
        picture.save_picture(classifier, data.features, data.labels, plot)
