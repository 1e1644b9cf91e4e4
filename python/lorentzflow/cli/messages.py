"""Notes and complaints about a file."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_MOST_LISTED = 8


def note(path: Path, text: str) -> None:
    print(f"note: {path}: {text}", file=sys.stderr)


def listed(items: Sequence[object]) -> str:
    rest = f", ... ({len(items)} in all)" if len(items) > _MOST_LISTED else ""
    return ", ".join(map(str, items[:_MOST_LISTED])) + rest


class FileError(ValueError):
    """A complaint about one file's contents."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.path, self.cause = path, cause


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Puts the file's name before a complaint that has none yet."""
    try:
        yield
    except FileError:
        raise
    except ValueError as error:
        raise FileError(path, str(error)) from error


@contextmanager
def doing_without(what: str) -> Iterator[None]:
    """For work that nobody asked for by name: a complaint becomes a note, and the run goes on."""
    try:
        yield
    except FileError as error:
        note(error.path, f"no {what}, since {error.cause}")
