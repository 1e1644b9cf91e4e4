"""Checks of arguments that no op sees."""

from collections.abc import Collection

from torch import Tensor

from lorentzflow._native import INTEGERS


def described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"shape {list(value.shape)} and dtype {value.dtype}"
    return f"{type(value).__name__} {value!r:.60}"


def require_count(op: str, name: str, value: int, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, INTEGERS) or value < least:
        raise ValueError(f"{op}: {name} must be an integer of at least {least}, got {value!r}")


def require_choice(op: str, name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{op}: {name} must be one of {list(choices)}, got {value!r}")


def require_cond(op: str, cond: object) -> None:
    if isinstance(cond, Tensor):
        raise TypeError(f"{op}: cond must be a tuple of the field's extra arguments: cond=(c,)")


def require_batch(op: str, name: str, value: object) -> None:
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 0):
        raise TypeError(
            f"{op}: {name} must be a floating-point tensor of shape (B, ...), "
            f"got {described(value)}"
        )
