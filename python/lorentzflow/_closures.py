"""What a user's callable holds: behind methods, partials and lambdas too."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn


def held_by(value: object, seen: set[int] | None = None) -> Iterator[nn.Module | Tensor]:
    """The outermost modules, and the loose tensors, that calling ``value`` may read."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, (nn.Module, Tensor)):
        yield value
        return
    for part in _parts(value):
        yield from held_by(part, seen)


def deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """``copy.deepcopy``, which by itself leaves a function closed over the original's weights."""
    if id(value) in memo:
        return memo[id(value)]
    seen: set[int] = set()
    shared = not list(held_by(value, seen)) and seen.isdisjoint(memo)
    if shared or (isinstance(value, Tensor) and not value.is_leaf):
        return value
    if isinstance(value, FunctionType):
        return _function_copy(value, memo)
    if not isinstance(value, (nn.Module, Tensor)):
        for part in _parts(value):
            if isinstance(part, (FunctionType, partial, list, tuple, dict)):
                deep_copy(part, memo)  # deepcopy then finds the functions' copies in the memo
    return copy.deepcopy(value, memo)


def _function_copy(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    # A global belongs to the copy only if the object being copied holds it too.
    owned = {
        name: memo[id(value)]
        for name, value in _globals(function).items()
        if isinstance(value, (nn.Module, Tensor)) and id(value) in memo
    }
    scope = function.__globals__ | owned if owned else function.__globals__
    originals = function.__closure__ or ()
    if not (owned or originals or function.__defaults__ or function.__kwdefaults__):
        return function  # pickle finds it by its name
    cells = tuple(CellType() for _ in originals)
    copied = memo[id(function)] = FunctionType(function.__code__, scope, closure=cells)
    for cell, original in zip(cells, originals, strict=True):
        for value in _contents(original):
            cell.cell_contents = deep_copy(value, memo)
    copied.__defaults__ = deep_copy(function.__defaults__, memo)
    copied.__kwdefaults__ = deep_copy(function.__kwdefaults__, memo)
    return copied


def _parts(value: object) -> list[object]:
    if isinstance(value, FunctionType):
        closed = [part for cell in value.__closure__ or () for part in _contents(cell)]
        named = [part for part in _globals(value).values() if isinstance(part, (nn.Module, Tensor))]
        return [*closed, *named, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, (list, tuple)):
        return list(value)
    attributes = getattr(value, "__dict__", None)
    if not isinstance(attributes, dict):
        return []
    # One level of any other object: further down lie loggers, data loaders and whole libraries.
    return [part for part in attributes.values() if isinstance(part, (nn.Module, Tensor))]


def _contents(cell: CellType) -> list[object]:
    with suppress(ValueError):  # a variable that has no value yet
        return [cell.cell_contents]
    return []


def _globals(function: FunctionType) -> dict[str, object]:
    scope = function.__globals__
    return {name: scope[name] for name in _names(function.__code__) if name in scope}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
