"""``hfm train`` and ``hfm predict``. The result goes to stdout as JSON, all else to stderr."""

import argparse
import json
import os
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

# Imported here, though used elsewhere, so that a missing one shows before training and not after.
import safetensors  # noqa: F401

from lorentzflow._devices import pick_device
from lorentzflow.cli.feature_files import FeatureFile, blaming, read_features, read_labels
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
    _check_outputs(options, [options.model, options.plot], [options.data, options.test])
    if options.plot:
        picture.check_drawable(classifier, options.plot)
    data = read_features(options.data, need_labels=True, with_prototypes=True)
    assert data.labels is not None
    _note_unused(options.data, data)
    test = None
    if options.test:
        test = read_features(options.test, need_labels=True, width=data.features.size(1))
        assert test.labels is not None
        with blaming(options.data):
            classes, _ = inputs.encode_labels(data.labels)
        with blaming(options.test):
            inputs.known_indices(test.labels, classes)

    with blaming(options.data):
        classifier.fit(data.features, data.labels, data.prototypes)
    classifier.save(options.model)
    result = {
        "model": str(options.model),
        "classes": classifier.classes_.tolist(),
        "prototypes": "class means" if data.prototypes is None else "given",
        "curvature": classifier.curv_,
        "train": _classify(classifier, data)[1],
    }
    if test:
        with blaming(options.test):
            result["test"] = _classify(classifier, test)[1]
    _report(result, classifier, test or data, options.plot)


def predict(options: argparse.Namespace) -> None:
    _check_outputs(options, [options.plot], [options.data, options.model])
    classifier = HFMClassifier.load(options.model, options.device)
    if options.plot:
        picture.check_drawable(classifier, options.plot)
    data = read_features(options.data, need_labels=False, width=classifier.n_features_in_)
    if "labels" in data.unused:
        data = data._replace(labels=_labels_to_score(options.data, data, classifier.classes_))
    else:
        _note_unused(options.data, data)
    with blaming(options.data):
        labels, summary = _classify(classifier, data)
    result = {**summary, "predictions": [inputs.decoded(label) for label in labels.tolist()]}
    _report(result, classifier, data, options.plot)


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
    options: argparse.Namespace, outputs: list[Path | None], sources: list[Path | None]
) -> None:
    """Before any work is done, so that none is lost."""
    taken = {path.resolve() for path in sources if path}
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


def _note_unused(path: Path, data: FeatureFile) -> None:
    if data.unused:  # perhaps a misspelt "prototypes" or "labels"
        print(f"note: {path}: ignoring {', '.join(data.unused)}", file=sys.stderr)


def _labels_to_score(path: Path, data: FeatureFile, classes: Array) -> Array | None:
    """Unlabelled data often carries placeholders, such as -1 or NaN, and predictions need none."""
    try:
        labels = read_labels(path, len(data.features))
        inputs.known_indices(labels, classes)
    except ValueError as error:
        print(f"note: {path}: no accuracy, since {error}", file=sys.stderr)
        return None
    return labels


def _classify(classifier: HFMClassifier, data: FeatureFile) -> tuple[Array, dict[str, Any]]:
    """Each row's label, and a summary."""
    index, steps, diverged = classifier._collect(data.features, "prediction", "steps", "diverged")
    summary = {
        "rows": len(data.features),
        "mean_steps": float(steps.mean()),
        "diverged": int(diverged.sum()),
    }
    if data.labels is not None:
        wanted = inputs.known_indices(data.labels, classifier.classes_)
        summary["accuracy"] = float(np.mean(index == wanted))
        summary["unknown_labels"] = int(np.sum(wanted < 0))
    return classifier.classes_[index], summary


def _report(
    result: dict[str, Any], classifier: HFMClassifier, data: FeatureFile, plot: Path | None
) -> None:
    print(json.dumps(result, indent=2, default=str), flush=True)
    if plot:
        picture.save_picture(classifier, data.features, data.labels, plot)
