"""Gathers features, labels and prototypes from the files that the command line names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lorentzflow.cli import array_names, label_arrays, orientation
from lorentzflow.cli.array_files import ArrayFile, split_source
from lorentzflow.cli.array_names import FOR_PREDICTING, FOR_TESTING, FOR_TRAINING, Splits
from lorentzflow.cli.label_arrays import Labels
from lorentzflow.cli.messages import FileError, blaming, doing_without, listed, note
from lorentzflow.cli.orientation import Layout
from lorentzflow.hfm import inputs
from lorentzflow.hfm.inputs import Array


class Entry(NamedTuple):
    """One array of a file."""

    file: ArrayFile
    name: str

    def read(self) -> Array:
        return self.file.read(self.name)

    def __str__(self) -> str:
        return self.file.source(self.name)


class Samples(NamedTuple):
    entry: Entry
    """Where the features came from."""
    features: Tensor
    labels: Array | None


class TrainingSet(NamedTuple):
    entry: Entry
    features: Tensor
    labels: Array
    labels_entry: Entry
    classes: Array
    one_hot_columns: int | None


class Reader:
    """Opens each file once. A source is ``FILE``, or ``FILE:NAME`` for one of its arrays."""

    def __init__(self) -> None:
        self._files: dict[Path, ArrayFile] = {}

    def training_set(self, source: str | Path, labels: str | None, layout: Layout) -> TrainingSet:
        entry = self._entry(source, ["features"], FOR_TRAINING)
        labels_entry = self._needed_labels(entry, labels, FOR_TRAINING, "--labels")
        array, path = orientation.squeezed(entry.read()), labels_entry.file.path
        values, columns = _labels(labels_entry, array.shape[:2])
        count = len(values) if values.ndim else None
        features = _matrix(entry, array, "features", layout, rows=count)
        with blaming(path):
            values = inputs.as_labels(values, len(features))
            classes, _ = inputs.encode_labels(values)
        if columns and (empty := np.setdiff1d(np.arange(columns), classes).tolist()):
            note(path, f"no sample has the one-hot columns {listed(empty)}, so they are no classes")
        return TrainingSet(entry, features, values, labels_entry, classes, columns)

    def test_set(
        self, train: TrainingSet, source: str | None, labels: str | None, layout: Layout
    ) -> Samples | None:
        """Without ``source``, the training file's own test split, if it has one."""
        if source:
            return self._scored(
                self._entry(source, ["features"], FOR_TESTING), train, labels, layout
            )
        file = train.entry.file
        if labels:
            if entry := _find(file, "features", [["test"]]):
                return self._scored(entry, train, labels, layout)
            raise FileError(file.path, "there is no test split for --test-labels; pass --test")
        with doing_without("test accuracy"):
            if (entry := _find(file, "features", [["test"]])) and entry != train.entry:
                return self._scored(entry, train, None, layout)
        return None

    def queries(
        self, source: str, labels: str | None, layout: Layout, width: int, classes: Array
    ) -> Samples:
        """Features to predict for, with their labels if those can be scored."""
        entry = self._entry(source, ["features"], FOR_PREDICTING)
        features = _matrix(entry, entry.read(), "features", layout, width=width)
        if labels:
            given = self._entry(labels, ["labels"], FOR_PREDICTING)
            return Samples(entry, features, _labels_to_score(given, len(features), classes, None))
        # Unlabelled data often carries placeholders, such as -1 or NaN, and predictions need none.
        with doing_without("accuracy"):
            if own := _own_labels(entry):
                return Samples(entry, features, _labels_to_score(own, len(features), classes, None))
        return Samples(entry, features, None)

    def prototypes(self, train: TrainingSet, source: str | None, layout: Layout) -> Tensor | None:
        """A row for each of the sorted classes. Without ``source``, the training file's own."""
        if source:
            entry = self._entry(source, ["prototypes", "features"], FOR_TRAINING)
            return _prototypes(entry, train, layout)
        file = train.entry.file
        if "prototypes" in file.names:
            return _prototypes(Entry(file, "prototypes"), train, layout)
        # Under a name such as text_features they may as well be one caption a sample.
        with doing_without("prototypes"):
            if (own := _find(file, "prototypes", FOR_TRAINING)) and own != train.entry:
                return _prototypes(own, train, layout)
        return None

    def note_unused(self) -> None:
        for file in self._files.values():
            if file.unused:  # perhaps a misspelt "prototypes" or "labels"
                note(file.path, f"ignoring {listed(list(file.unused))}")

    def _entry(self, source: str | Path, roles: list[str], splits: Splits) -> Entry:
        """The array that ``source`` names; or the file's only one; or the first with a role."""
        path, name = split_source(source)
        if path.resolve() not in self._files:
            self._files[path.resolve()] = ArrayFile(path)
        file = self._files[path.resolve()]
        if name is not None:
            if name not in file.names:
                raise FileError(path, f"no array is named {name!r} ({_contents(file)})")
            return Entry(file, name)
        if len(file.names) == 1:
            return Entry(file, file.names[0])
        for role in roles:
            if entry := _find(file, role, splits):
                return entry
        missing = f"no array is named {roles[0]!r} or the like ({_contents(file)})"
        raise FileError(path, f"{missing}; name it: {path}:NAME")

    def _needed_labels(
        self, features: Entry, source: str | None, splits: Splits, option: str
    ) -> Entry:
        if source:
            return self._entry(source, ["labels"], splits)
        if entry := _own_labels(features):
            return entry
        missing = (
            f"no labels go with {features.name or 'the features'} ({_contents(features.file)})"
        )
        raise FileError(features.file.path, f"{missing}; pass {option} FILE, or FILE:NAME")

    def _scored(
        self, entry: Entry, train: TrainingSet, labels: str | None, layout: Layout
    ) -> Samples:
        features = _matrix(entry, entry.read(), "features", layout, width=train.features.size(1))
        labels_entry = self._needed_labels(entry, labels, FOR_TESTING, "--test-labels")
        if not labels and labels_entry == train.labels_entry and entry != train.entry:
            raise FileError(
                entry.file.path, f"{entry.name} has no labels of its own; pass --test-labels"
            )
        values = _labels_to_score(labels_entry, len(features), train.classes, train.one_hot_columns)
        return Samples(entry, features, values)


def _contents(file: ArrayFile) -> str:
    return "found: " + ("a single array" if file.names == [""] else listed(file.names) or "none")


def _find(file: ArrayFile, role: str, splits: Splits) -> Entry | None:
    with blaming(file.path):
        name = array_names.find(file.names, role, splits)
    return None if name is None else Entry(file, name)


def _own_labels(features: Entry) -> Entry | None:
    with blaming(features.file.path):
        name = array_names.find_labels(features.file.names, features.name)
    return None if name in (None, features.name) else Entry(features.file, str(name))


def _matrix(
    entry: Entry,
    array: Array,
    role: str,
    layout: Layout,
    *,
    rows: int | None = None,
    width: int | None = None,
) -> Tensor:
    """``array`` with a vector in each row."""
    array, path = orientation.squeezed(array), entry.file.path
    transposed: bool | None = layout.value == "columns"
    if layout.value is None:
        transposed = orientation.is_transposed(array, rows=rows, width=width)
        if transposed:
            note(path, f"{role} have shape {array.shape}; reading each column as one vector")
    if transposed is None:
        doubt = f"{role} are square, {array.shape}, so each row or each column may be one vector"
        if not array_names.is_documented(entry.name, role):
            raise FileError(path, f"{doubt}; pass {layout.option} rows or {layout.option} columns")
        note(path, f"{doubt}; taking the rows, without {layout.option} columns")
    with blaming(path):
        matrix = inputs.as_matrix(array.T if transposed else array, role, width)
        if len(matrix) == 0:
            raise ValueError(f"{role} have no rows")
    return matrix


def _labels(entry: Entry, row_counts: Sequence[int]) -> Labels:
    array = entry.read()
    with blaming(entry.file.path):
        labels = label_arrays.decode(array, row_counts)
    if labels.columns and label_arrays.reads_two_ways(array):
        note(entry.file.path, "the one-hot labels are square; taking each row as one sample")
    return labels


def _labels_to_score(entry: Entry, rows: int, classes: Array, trained_columns: int | None) -> Array:
    with blaming(entry.file.path):
        values, columns = _labels(entry, [rows])
        values = inputs.as_labels(values, rows)
        label_arrays.check_comparable(Labels(values, columns), classes, trained_columns)
    return values


def _prototypes(entry: Entry, train: TrainingSet, layout: Layout) -> Tensor:
    width = train.features.size(1)
    matrix = _matrix(entry, entry.read(), "prototypes", layout, width=width)
    prototypes: Any = matrix
    if (keys := _prototype_classes(entry, train, len(matrix))) is not None:
        prototypes = dict(zip(keys, matrix, strict=True))
    elif len(matrix) == train.one_hot_columns:
        prototypes = matrix[train.classes]  # less those of empty columns
    with blaming(entry.file.path):
        return inputs.as_prototypes(prototypes, train.classes, width)


def _prototype_classes(prototypes: Entry, train: TrainingSet, rows: int) -> list[Any] | None:
    """The label of each prototype, if their file or the training file gives it."""
    entry = _find(prototypes.file, "classes", FOR_TRAINING)
    if entry is None and prototypes.file not in (train.entry.file, train.labels_entry.file):
        entry = _own_labels(prototypes)
    entry = entry or _find(train.entry.file, "classes", FOR_TRAINING)
    if entry is None:
        return None
    # Beside numbered labels, words only say what classes 0, 1, ... are called.
    are_numbers = train.classes.dtype.kind in "iuf"
    if are_numbers and array_names.is_class_names(entry.name):
        return None
    with blaming(entry.file.path):
        labels = inputs.as_labels(_labels(entry, [rows]).values, rows, "classes")
        classes = labels.tolist()
        if are_numbers and labels.dtype.kind == "U" and not np.char.isdigit(labels).all():
            return None
        if len(set(classes)) != len(classes):
            repeated = next(label for label in classes if classes.count(label) > 1)
            raise ValueError(f"classes name {repeated!r} more than once")
    # NumPy's floats keep their width, which matching them to the labels needs.
    return list(labels if labels.dtype.kind == "f" else classes)
