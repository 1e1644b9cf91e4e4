"""Reads .npz feature files. Nothing is unpickled."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lorentzflow.hfm import inputs
from lorentzflow.hfm.inputs import Array

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, TokenError, RuntimeError, OSError)


class FeatureFile(NamedTuple):
    features: Tensor
    labels: Array | None
    prototypes: Any
    """As ``fit`` takes them: ``None``, a matrix, or a mapping if the file names their classes."""
    unused: list[str]
    """The names of the file's other arrays."""


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Puts the file's name before a complaint about its contents."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def read_features(
    path: Path, *, need_labels: bool, with_prototypes: bool = False, width: int | None = None
) -> FeatureFile:
    """Without ``need_labels`` the labels are not read: see :func:`read_labels`."""
    wanted = ["features", *(["labels"] if need_labels else [])]
    wanted += ["prototypes", "classes"] if with_prototypes else []
    with blaming(path):
        arrays, names = _read_arrays(path, wanted)
        for name in wanted[: 1 + need_labels]:
            if name not in arrays:
                raise ValueError(
                    f"no array is named {name!r} (found: {', '.join(names) or 'none'}); "
                    "save with np.savez(path, features=..., labels=...)"
                )
        features = inputs.as_matrix(arrays.pop("features"), "features", width)
        if len(features) == 0:
            raise ValueError("features have no rows")
        labels = _labels(arrays["labels"], len(features), "labels") if "labels" in arrays else None
        prototypes = _prototypes(arrays, features.size(1))
    used = wanted if prototypes is not None else wanted[: 1 + need_labels]
    return FeatureFile(features, labels, prototypes, [name for name in names if name not in used])


def read_labels(path: Path, rows: int) -> Array:
    """The labels alone, of a file that has them."""
    arrays, _ = _read_arrays(path, ["labels"])
    return _labels(arrays["labels"], rows, "labels")


def _read_arrays(path: Path, wanted: list[str]) -> tuple[dict[str, Array], list[str]]:
    with path.open("rb") as file:
        magic = file.read(6)
        if not magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            what = "a single .npy array" if magic == np.lib.format.MAGIC_PREFIX else "not an .npz"
            raise ValueError(f"the file is {what}; save with np.savez(path, features=..., ...)")
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as archive:
                names = archive.files
                if any(name.endswith("/data.pkl") for name in names):
                    raise ValueError("the file is from torch.save; use np.savez instead")
                return {name: _member(archive, name) for name in wanted if name in names}, names
        except _DAMAGE as error:
            raise ValueError(f"the file is truncated or damaged ({error})") from error


def _member(archive: Any, name: str) -> Array:
    try:
        return np.asarray(archive[name])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise ValueError(f"{name} are truncated or damaged ({error})") from error
        kind = "str" if name in ("labels", "classes") else "float"
        raise ValueError(
            f"{name} are Python objects, which would have to be unpickled; "
            f"save them as np.asarray({name}, dtype={kind})"
        ) from error


def _labels(array: Array, rows: int, name: str) -> Array:
    if array.dtype.kind == "S":  # as h5py gives them
        array = np.char.decode(array, "utf-8", "backslashreplace")
    return inputs.as_labels(array, rows, name)


def _prototypes(arrays: dict[str, Array], width: int) -> Any:
    if "prototypes" not in arrays:
        return None
    matrix = inputs.as_matrix(arrays["prototypes"], "prototypes", width)
    if "classes" not in arrays:
        return matrix
    labels = _labels(arrays["classes"], len(matrix), "classes")
    classes = labels.tolist()
    if len(set(classes)) != len(classes):
        repeated = next(label for label in classes if classes.count(label) > 1)
        raise ValueError(f"classes name {repeated!r} more than once")
    # NumPy's floats keep their width, which matching them to the labels needs.
    return dict(zip(labels if labels.dtype.kind == "f" else classes, matrix, strict=True))
