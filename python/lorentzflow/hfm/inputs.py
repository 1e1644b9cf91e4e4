"""Turns users' features, labels and prototypes into tensors, or says what is wrong with them.

Where scikit-learn's checks look for a phrase, the message has it.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]


def _as_array(values: Any, name: str) -> Array:
    if values is None:
        raise ValueError(f"{name}: Expected array-like (array or non-string sequence), got None")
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
        hint = ". Complex data not supported" * (array.dtype.kind == "c")
        raise ValueError(f"{name} must be real numbers, got dtype {array.dtype}{hint}")
    if array.ndim != 2:
        hint = ". Reshape your data: one row is array.reshape(1, -1)" * (array.ndim == 1)
        raise ValueError(f"{name} must have shape (rows, width), got {array.shape}{hint}")
    if array.shape[1] == 0:
        raise ValueError(
            f"{name} have 0 feature(s) (shape={array.shape}) while a minimum of 1 is required."
        )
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
    """A data frame's column names, as strings. The default 0, 1, 2, ... are no names."""
    names = _columns(table)
    return None if names == _positions(len(names)) else np.array(names, dtype=object)


def _columns(table: Any) -> list[str]:
    # Arrow's `columns` are the data, not their names.
    attribute = "column_names" if hasattr(type(table), "column_names") else "columns"
    return [str(name) for name in getattr(table, attribute, ())]


def _positions(width: int) -> list[str]:
    return [str(position) for position in range(width)]


def check_columns(table: Any, trained: Array | None, name: str = "features") -> None:
    """Columns count by position, so other ones, or another order, would give wrong labels."""
    given = _columns(table)
    wanted = _positions(len(given)) if trained is None else trained.tolist()
    if not given or given == wanted:
        return
    if sorted(given) == sorted(wanted):
        moved = [pair for pair in zip(given, wanted, strict=True) if pair[0] != pair[1]]
        raise ValueError(
            f"{name} have their columns in another order ({_some(a for a, _ in moved)}) than the "
            f"training features ({_some(b for _, b in moved)})"
        )
    if trained is not None and given != _positions(len(given)):
        new, missing = Counter(given) - Counter(wanted), Counter(wanted) - Counter(given)
        raise ValueError(
            f"{name} have other columns than the training features: "
            f"new: {_some(new) or 'none'}; missing: {_some(missing) or 'none'}"
        )


def check_not_continuous(classes: Array, rows: int) -> None:
    """Refuses labels that are more likely a regression target than names of classes."""
    fractional = classes.dtype.kind == "f" and (classes != classes.round()).any()
    if fractional and len(classes) > max(rows / 2, 10):
        raise ValueError(
            f"labels look continuous: {rows} rows have {len(classes)} values, with fractions. "
            "If each is a class, pass them as strings"
        )


def as_labels(values: Any, rows: int, name: str = "labels") -> Array:
    """One label a row. A column vector is accepted."""
    labels = _as_array(values, name)
    mixed = labels.dtype.kind in "US" and isinstance(values, list | tuple) and labels.ndim == 1
    text = str if labels.dtype.kind == "U" else bytes
    if mixed and not all(isinstance(value, text) for value in values):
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


def decoded(label: Any) -> Any:
    """Bytes, as h5py gives strings, as text. Any other label is left as it is."""
    return label.decode("utf-8", "backslashreplace") if isinstance(label, bytes) else label


def _class_indices(labels: Array, classes: Array) -> Array:
    """An equal class; failing that, the only one that is the same value stored another way."""
    if labels.dtype.kind == classes.dtype.kind and labels.dtype.kind in "mM":
        finer_unit = np.promote_types(labels.dtype, classes.dtype)
        labels, classes = labels.astype(finer_unit), classes.astype(finer_unit)
    index = {label: i for i, label in enumerate(classes.tolist())}
    indices = np.array([index.get(label, -1) for label in labels.tolist()], dtype=np.int64)
    unmatched = indices < 0
    if unmatched.any():
        types = {type(label) for array in (labels, classes) for label in array}
        narrowest = next((kind for kind in (np.float16, np.float32) if kind in types), float)
        index = {}
        for i, key in enumerate(_comparable(classes, narrowest)):
            index[key] = -1 if key in index else i
        indices[unmatched] = [index.get(k, -1) for k in _comparable(labels[unmatched], narrowest)]
    return indices


def _comparable(labels: Array, float_type: Any) -> list[Any]:
    """Bytes as text, and fractions rounded to ``float_type``. Whole numbers are never rounded."""
    with np.errstate(over="ignore"):
        return [
            float(float_type(label))
            if isinstance(label, float | np.floating) and not float(label).is_integer()
            else decoded(label)
            for label in labels.tolist()
        ]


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
        keys = list(prototypes)
        indices = _class_indices(np.fromiter(keys, dtype=object), classes)
        found = dict(zip(indices.tolist(), keys, strict=True))
        if missing := [name for i, name in enumerate(classes.tolist()) if i not in found]:
            raise ValueError(f"prototypes lack the classes {_some(missing)}")
        if unused := [key for key, i in zip(keys, indices, strict=True) if i < 0]:
            raise ValueError(f"prototypes name classes with no training rows: {_some(unused)}")
        if len(keys) > len(classes):
            raise ValueError(f"prototypes have {len(keys)} keys for {len(classes)} classes")
        prototypes = [_as_array(prototypes[found[i]], "prototypes") for i in range(len(classes))]
    matrix = as_matrix(prototypes, "prototypes", width)
    if len(matrix) != len(classes):
        raise ValueError(
            f"prototypes have {len(matrix)} rows, but there are {len(classes)} classes"
        )
    if (matrix == matrix[0]).all():
        raise ValueError("prototypes are all equal, so they cannot tell the classes apart")
    return matrix
