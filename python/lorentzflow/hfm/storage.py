"""The model file: safetensors, with all that is not a tensor, and a checksum, in its metadata."""

import hashlib
import json
import os
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lorentzflow.hfm.files import write_atomically
from lorentzflow.hfm.inputs import Array
from lorentzflow.hfm.lengths import ANY_LENGTH
from lorentzflow.hfm.model import FlowModel
from lorentzflow.hfm.settings import Settings

FORMAT = "lorentzflow.hfm"
FORMAT_VERSION = 3
# Options that versions 1 and 2 did not have, as their models were trained.
_BEFORE_VERSION_3 = {"whiten": False, "blend": False, "pull": False}


class Saved(NamedTuple):
    """What a model file holds."""

    model: FlowModel
    classes: Array
    seed: int | None
    columns: Array | None


def save_model(path: str | os.PathLike[str], saved: Saved) -> None:
    model, classes, seed, columns = saved
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "settings": json.dumps(asdict(model.settings), default=_plain),
        "random_state": json.dumps(seed),
        "classes": _classes_to_json(classes),
        "classes_dtype": classes.dtype.str,
        "columns": json.dumps(None if columns is None else columns.tolist()),
        "lengths": json.dumps(model.lengths),
        "spread": json.dumps(model.spread),
    }
    tensors = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    metadata["sha256"] = _checksum(metadata, tensors)
    write_atomically(path, save(tensors, metadata))


def load_model(path: str | os.PathLike[str]) -> Saved:
    """Reads a file of any format version. The model is on the CPU."""
    open(path, "rb").close()  # for the system's own message about a missing file or a folder
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is not a complete safetensors file: {error}") from error
    # A checksum counts wherever there is one, since the version's digit can be damaged too.
    version_1 = int(metadata["format_version"]) == 1 and "sha256" not in metadata
    if not version_1 and metadata.get("sha256") != _checksum(metadata, tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    try:
        classes = _classes_from_json(metadata["classes"], np.dtype(metadata["classes_dtype"]))
        settings = Settings(**_BEFORE_VERSION_3 | json.loads(metadata["settings"]))
        spread = None if version_1 else json.loads(metadata["spread"])
        with torch.random.fork_rng(devices=[]):
            model = FlowModel(
                settings, len(tensors["centre"]), len(classes), spread, tensors.get("whitening")
            )
        model.load_state_dict(tensors)
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise ValueError(f"{name} has NaN or infinity")
        columns = None
        if version_1:
            _upgrade_version_1(model)
        else:
            lengths, names = json.loads(metadata["lengths"]), json.loads(metadata["columns"])
            model.lengths = None if lengths is None else (lengths[0], lengths[1])
            columns = None if names is None else np.array(names, dtype=object)
        seed = json.loads(metadata["random_state"])
        return Saved(model.requires_grad_(False), classes, seed, columns)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


def _checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    """SHA-256 of the other metadata, and of each tensor's name, dtype, shape and bytes."""
    entries = {key: value for key, value in metadata.items() if key != "sha256"}
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([entries, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _upgrade_version_1(model: FlowModel) -> None:
    """Version 1 had no checksum, never normalised rows first, and had the paper's radius."""
    # The file ends with the prototypes and text_logit, which alignment moves off 0.
    if model.settings.alignment:
        zeroed = bool(model.text_logit == 0 and model.prototypes[-1, -1] == 0)
    else:
        zeroed = not model.prototypes[-2:].any()
    if zeroed:
        raise ValueError("the file ends in zeros")
    model.lengths = ANY_LENGTH
    if model.settings.stop_factor is None:
        model.settings = replace(model.settings, stop_factor="paper")


def _check_format(path: str | os.PathLike[str], metadata: dict[str, str]) -> None:
    version = metadata.get("format_version", "")
    if metadata.get("format") != FORMAT or not version.isdecimal():
        raise ValueError(f"{path} is a safetensors file, but not a saved HFMClassifier")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, but this lorentzflow reads up to version "
            f"{FORMAT_VERSION}: upgrade lorentzflow"
        )


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"bytes": value.decode("latin-1")}
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"cannot save {value!r}: labels must be numbers, strings or booleans")


def _parse_labels(text: str) -> Any:
    return json.loads(text, object_hook=lambda entry: entry["bytes"].encode("latin-1"))


def _classes_to_json(classes: Array) -> str:
    if classes.dtype.kind == "S":
        classes = np.char.decode(classes, "latin-1")
    elif classes.dtype.kind in "mM":
        classes = classes.astype(np.int64)
    values = classes.tolist()
    text = json.dumps(values, default=_plain)
    if _parse_labels(text) != values:
        raise TypeError(f"cannot save {values[0]!r}: labels must be numbers, strings or booleans")
    return text


def _classes_from_json(text: str, dtype: np.dtype[Any]) -> Array:
    values = _parse_labels(text)
    if dtype.kind == "S":
        values = [value.encode("latin-1") for value in values]
    return np.array(values, dtype=dtype)
