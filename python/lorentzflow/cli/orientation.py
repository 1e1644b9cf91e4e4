"""Tells whether a matrix has a vector in each row, or in each column as Tip-Adapter's caches do."""

from typing import NamedTuple

import numpy as np

from lorentzflow.hfm.inputs import Array

# Vectors that were normalised in bfloat16 are this close to length 1.
_UNIT_TOLERANCE = 0.01


class Layout(NamedTuple):
    """What the user said about a matrix, and the option that says it."""

    option: str
    value: str | None = None
    """``"rows"`` or ``"columns"``."""


def squeezed(array: Array) -> Array:
    """Drops the spare axes of stacked ``(1, D)`` outputs, or of pooled ``(N, D, 1, 1)`` maps."""
    return array.squeeze() if array.ndim > 2 and array.squeeze().ndim == 2 else array


def is_transposed(matrix: Array, *, rows: int | None, width: int | None) -> bool | None:
    """Whether the vectors are the columns, given their width or else their number.

    ``None`` if the matrix fits both ways and its values do not settle it. One that fits neither
    way is not transposed, so that the complaint is about the shape in the file.
    """
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        return False
    if (matrix.shape[1] != rows) if width is None else (matrix.shape[0] != width):
        return False
    unit_rows, unit_columns = _has_unit_rows(matrix), _has_unit_rows(matrix.T)
    if unit_rows != unit_columns:
        # Also where only the columns fit: then it is the other file that is the wrong one.
        return unit_columns
    if matrix.shape[0] != matrix.shape[1]:
        return True
    return False if np.array_equal(matrix, matrix.T) else None


def _has_unit_rows(matrix: Array) -> bool:
    lengths = np.sqrt(np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64, casting="same_kind"))
    return bool(np.all(np.abs(lengths - 1) < _UNIT_TOLERANCE))
