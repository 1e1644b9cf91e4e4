"""The model file: safetensors, with the format version, settings and classes in its metadata."""

import json
import os
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from lorentzflow.hfm.files import write_atomically
from lorentzflow.hfm.inputs import Array
from lorentzflow.hfm.model import FlowModel
from lorentzflow.hfm.settings import Settings

FORMAT = "lorentzflow.hfm"
FORMAT_VERSION = 1


def save_model(
    path: str | os.PathLike[str], model: FlowModel, classes: Array, seed: int | None
) -> None:
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "settings": json.dumps(asdict(model.settings), default=_plain),
        "random_state": json.dumps(seed),
        "classes": _classes_to_json(classes),
        "classes_dtype": classes.dtype.str,
    }
    tensors = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    write_atomically(path, save(tensors, metadata))


def load_model(path: str | os.PathLike[str]) -> tuple[FlowModel, Array, int | None]:
    """The model, on the CPU, with its classes and its seed."""
    open(path, "rb").close()  # for the system's own message about a missing file or a folder
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is not a complete safetensors file: {error}") from error
    try:
        classes = _classes_from_json(metadata["classes"], np.dtype(metadata["classes_dtype"]))
        settings = Settings(**json.loads(metadata["settings"]))
        with torch.random.fork_rng(devices=[]):
            model = FlowModel(settings, len(tensors["centre"]), len(classes))
        model.load_state_dict(tensors)
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise ValueError(f"{name} has NaN or infinity")
        return model.requires_grad_(False), classes, json.loads(metadata["random_state"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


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
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"cannot save {value!r}: labels must be numbers, strings or booleans")


def _classes_to_json(classes: Array) -> str:
    if classes.dtype.kind == "S":
        classes = np.char.decode(classes, "latin-1")
    elif classes.dtype.kind in "mM":
        classes = classes.astype(np.int64)
    values = classes.tolist()
    text = json.dumps(values, default=_plain)
    if json.loads(text) != values:
        raise TypeError(f"cannot save {values[0]!r}: labels must be numbers, strings or booleans")
    return text


def _classes_from_json(text: str, dtype: np.dtype[Any]) -> Array:
    values = json.loads(text)
    if dtype.kind == "S":
        values = [value.encode("latin-1") for value in values]
    return np.array(values, dtype=dtype)
