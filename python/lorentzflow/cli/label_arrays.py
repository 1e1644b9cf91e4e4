"""Labels as files hold them: a vector, or a one-hot matrix whose columns are classes 0, 1, ..."""

from collections.abc import Collection
from numbers import Real
from typing import NamedTuple

import numpy as np

from lorentzflow.cli.messages import listed
from lorentzflow.hfm import inputs
from lorentzflow.hfm.inputs import Array


class Labels(NamedTuple):
    values: Array
    columns: int | None = None
    """The number of columns, if they were one-hot."""


def decode(array: Array, row_counts: Collection[int]) -> Labels:
    """``row_counts`` are the numbers of rows that the features may have."""
    if array.dtype.kind == "S":  # as h5py gives them
        array = np.char.decode(array, "utf-8", "backslashreplace")
    if array.ndim != 2 or array.shape[1] <= 1:
        return Labels(array)
    if len(array) == 1 and 1 not in row_counts:
        return Labels(array[0])
    # Where both ways fit, as one shot a class does, it is a row a sample: one_hot's layout.
    ways = [way for way in (array, array.T) if len(way) in row_counts] or [array]
    for way in ways:
        if not _faulty_rows(way).size:
            return Labels(way.argmax(axis=1), way.shape[1])
    nearest = min(ways, key=lambda way: len(_faulty_rows(way)) / len(way))
    raise ValueError(f"labels have shape {array.shape}, but are not one-hot: {_fault(nearest)}")


def reads_two_ways(one_hot: Array) -> bool:
    """Whether its transpose is one-hot too, with other labels."""
    is_permutation = not (_faulty_rows(one_hot).size or _faulty_rows(one_hot.T).size)
    return is_permutation and not np.array_equal(one_hot, one_hot.T)


def check_comparable(labels: Labels, classes: Array, trained_columns: int | None) -> None:
    """Refuses to score ``labels`` against ``classes`` unless the same number is the same class.

    A one-hot column is known only by its position, which is the label under ``one_hot``, but the
    rank among the labels present under ``LabelBinarizer`` or ``get_dummies``.
    """
    present = list(dict.fromkeys(labels.values.tolist()))
    fix = "save both as one label a row"
    if labels.columns and trained_columns:
        if labels.columns != trained_columns:
            raise ValueError(
                f"the one-hot labels have {labels.columns} columns, and those for training "
                f"{trained_columns}, so a column may be another class in each; {fix}"
            )
    elif trained_columns:
        if strays := _outside(present, trained_columns):
            raise ValueError(
                f"the training labels are one-hot, so the classes are columns 0 to "
                f"{trained_columns - 1}, but these labels include {listed(strays)}; {fix}"
            )
    elif labels.columns:
        known = classes.tolist()
        if _outside(known, labels.columns) or not set(present) <= set(known):
            raise ValueError(
                f"the labels are one-hot, and their columns 0 to {labels.columns - 1} are not "
                f"the training labels ({listed(known)}); {fix}"
            )
    inputs.known_indices(labels.values, classes)


def _outside(values: list[object], columns: int) -> list[str]:
    return [repr(v) for v in values if not (isinstance(v, Real) and v in range(columns))]


def _faulty_rows(matrix: Array) -> Array:
    ones, zeros = (matrix == 1).sum(axis=1), (matrix == 0).sum(axis=1)
    return np.flatnonzero((ones != 1) | (zeros != matrix.shape[1] - 1))


def _fault(matrix: Array) -> str:
    index = _faulty_rows(matrix)[0]
    row = matrix[index]
    if (others := row[(row != 0) & (row != 1)]).size:
        return (
            f"sample {index} has the value {others[0]}. If they are soft labels, save their argmax"
        )
    return f"sample {index} has {np.count_nonzero(row)} classes, and each needs exactly one"
