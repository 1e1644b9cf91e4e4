"""Turns users' features, labels and prototypes into tensors, or says what is wrong with them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]


def _as_array(values: Any, name: str) -> Array:
    if values is None:
        raise ValueError(f"{name} must be an array, got None")
    if hasattr(values, "toarray"):
        raise TypeError(f"{name} must be dense, got a sparse matrix: call .toarray()")
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from error


def _some(items: Any) -> str:
    items = list(items)
    return ", ".join(map(repr, items[:5])) + (f", ... ({len(items)} in all)" * (len(items) > 5))


def as_matrix(values: Any, name: str, width: int | None = None) -> Tensor:
    """A finite float64 matrix on the CPU, which shares no memory with ``values``."""
    array = _as_array(values, name)
    if array.dtype.kind not in "biufO":
        raise ValueError(f"{name} must be real numbers, got dtype {array.dtype}")
    if array.ndim != 2 or array.shape[1] == 0:
        hint = ". Reshape your data: one row is array.reshape(1, -1)" * (array.ndim == 1)
        raise ValueError(f"{name} must have shape (rows, width), got {array.shape}{hint}")
    if width is not None and array.shape[1] != width:
        raise ValueError(
            f"{name} have width {array.shape[1]}, but the training features have width {width}"
        )
    try:
        array = np.array(array, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be real numbers: {error}") from error
    bad = np.flatnonzero(~np.isfinite(array).all(axis=1))
    if bad.size:
        raise ValueError(f"{name} have NaN or infinity in rows {_some(bad.tolist())}")
    return torch.from_numpy(array)


def column_names(table: Any) -> Array | None:
    """A data frame's column names, if all are strings."""
    names = list(getattr(table, "columns", ()))
    named = names and all(isinstance(name, str) for name in names)
    return np.array(names, dtype=object) if named else None


def check_column_order(table: Any, trained: Array | None) -> None:
    """Columns count by position, so the same ones in another order would give wrong labels."""
    given = column_names(table)
    if given is None or trained is None or sorted(given) != sorted(trained):
        return
    if (given != trained).any():
        raise ValueError(
            f"features have their columns in another order ({_some(given)}) than the training "
            f"features ({_some(trained)})"
        )


def look_continuous(classes: Array, rows: int) -> bool:
    """Whether the labels are more likely a regression target than names of classes."""
    fractional = classes.dtype.kind == "f" and (classes != classes.round()).any()
    return bool(fractional and len(classes) > max(rows / 2, 10))


def as_labels(values: Any, rows: int, name: str = "labels") -> Array:
    """One label a row. A column vector is accepted."""
    labels = _as_array(values, name)
    mixed = labels.dtype.kind == "U" and isinstance(values, list | tuple) and labels.ndim == 1
    if mixed and not all(isinstance(value, str) for value in values):
        labels = np.array(values, dtype=object)  # NumPy would turn 1 into "1"
    if labels.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} must have shape ({rows},), one for each row, got {labels.shape}")
    labels = labels.reshape(rows)
    missing = [row for row, label in enumerate(labels.tolist()) if label is None or label != label]
    if missing:
        raise ValueError(f"{name} are missing (None or NaN) in rows {_some(missing)}")
    return labels


def encode_labels(labels: Array) -> tuple[Array, Tensor]:
    """The classes, sorted where they can be, and each row's index among them."""
    try:
        classes = np.unique(labels)
    except TypeError:
        classes = np.fromiter(dict.fromkeys(labels), dtype=object)
    if len(classes) < 2:
        found = f"only one class, {_some(classes.tolist())}" if len(classes) else "no rows"
        raise ValueError(f"training needs at least 2 classes, but labels have {found}")
    return classes, torch.from_numpy(_class_indices(labels, classes))


def _class_indices(labels: Array, classes: Array) -> Array:
    index = {label: i for i, label in enumerate(classes.tolist())}
    return np.array([index.get(label, -1) for label in labels.tolist()], dtype=np.int64)


def known_indices(labels: Array, classes: Array) -> Array:
    """Each label's index in ``classes``, or -1. No match at all is a mix-up, such as 1 for "1"."""
    indices = _class_indices(labels, classes)
    if (indices < 0).all():
        raise ValueError(
            f"none of the labels ({_some(dict.fromkeys(labels.tolist()))}) is one of the "
            f"model's classes ({_some(classes.tolist())})"
        )
    return indices


def as_prototypes(prototypes: Any, classes: Array, width: int) -> Tensor:
    """One row a class, from a matrix in the order of ``classes`` or a mapping from label to row."""
    if isinstance(prototypes, Mapping):
        names = classes.tolist()
        if missing := [name for name in names if name not in prototypes]:
            raise ValueError(f"prototypes lack the classes {_some(missing)}")
        known = set(names)
        if unused := [name for name in prototypes if name not in known]:
            raise ValueError(f"prototypes name classes with no training rows: {_some(unused)}")
        prototypes = [_as_array(prototypes[name], "prototypes") for name in names]
    matrix = as_matrix(prototypes, "prototypes", width)
    if len(matrix) != len(classes):
        raise ValueError(
            f"prototypes have {len(matrix)} rows, but there are {len(classes)} classes"
        )
    if (matrix == matrix[0]).all():
        raise ValueError("prototypes are all equal, so they cannot tell the classes apart")
    return matrix
