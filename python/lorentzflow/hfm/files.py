"""Writes a file completely or not at all."""

import fcntl
import os
import uuid
from contextlib import suppress
from pathlib import Path

_PARTIAL_FILES = "." + "[0-9a-f]" * 32 + ".partial"


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """If anything fails, a file already at ``path`` is left as it was."""
    target = Path(path).resolve()
    try:
        _remove_abandoned(target.parent)
        while not _replace(target, data):
            pass
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def _replace(target: Path, data: bytes) -> bool:
    """False if another writer took the partial file for abandoned, before it was locked."""
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # where nothing can be locked, nothing is removed either
                fcntl.flock(file, fcntl.LOCK_EX)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            if target.exists():
                os.fchmod(file.fileno(), target.stat().st_mode)
            try:
                partial.replace(target)
            except FileNotFoundError:
                return False
            return True
    finally:
        partial.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """A lock ends with its process, so a partial file that has none was left by a killed writer."""
    for partial in folder.glob(_PARTIAL_FILES):
        with suppress(OSError), partial.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            partial.unlink()
