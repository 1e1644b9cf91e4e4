"""Calls of a user's model, which may be in any dtype and may write to its input."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only

from lorentzflow._closures import held_by


def time_dtype(dtype: torch.dtype) -> torch.dtype:
    """A half type cannot tell a thousand steps apart."""
    return torch.float64 if dtype is torch.float64 else torch.float32


class FieldCaller:
    """Calls ``field(x, t, *cond)``, or a map of ``x`` alone, and leaves ``x`` as it was.

    The first call learns what the field needs, so that most fields then cost no copy and no cast.
    """

    def __init__(self, op: str, name: str, field: Callable[..., Tensor]) -> None:
        self._op, self._name, self._field = op, name, field
        self._writes: bool | None = None
        self._dtype: torch.dtype | None = None

    def __call__(self, x: Tensor, *rest: Any) -> Tensor:
        if is_compiling():  # a compiler drops a copy that nothing writes to
            return self._field(x.clone(), *rest)
        if self._writes is None:
            return self._first_call(x, rest)
        if self._dtype is not None:
            return self._call_in(self._dtype, x, rest)
        if self._writes or torch._C._are_functorch_transforms_active():
            return self._field(x.clone(), *rest)
        if x.is_inference():  # it counts no writes
            return self._field(x, *rest)
        version = x._version
        result = self._field(x, *rest)
        if x._version != version:
            raise ValueError(
                f"{self._op}: {self._name} wrote to its input, which it had not done on its first "
                "call; clone the input before changing it"
            )
        return result

    def _first_call(self, x: Tensor, rest: tuple[Any, ...]) -> Tensor:
        records = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(records):
            given = x.clone()
        version = given._version
        try:
            # A failed attempt must leave the next one its time.
            result = self._field(given, *(t.clone() for t in rest[:1]), *rest[1:])
        except RuntimeError as error:
            # Only a field that refuses its inputs' types gets others: one that casts for itself
            # may want the precision.
            if "type" not in str(error):
                raise
            for dtype in dict.fromkeys(_weight_dtypes(self._field)):
                try:
                    result = self._call_in(dtype, x, rest)
                except RuntimeError:
                    continue
                self._dtype = dtype
                break
            else:
                raise
        self._writes = given._version != version
        return result

    def _call_in(self, dtype: torch.dtype, x: Tensor, rest: tuple[Any, ...]) -> Tensor:
        times = [t.to(time_dtype(dtype), copy=True) for t in rest[:1]]
        cond = tree_map_only(
            Tensor, lambda c: c.to(dtype) if c.is_floating_point() else c, rest[1:]
        )
        arguments = (x.to(dtype, copy=True), *times, *cond)
        if dtype.itemsize >= 4:
            return self._field(*arguments)
        # The time stays float32, and autocast rounds it only where it meets a weight.
        with torch.autocast(x.device.type, dtype, cache_enabled=False):
            return self._field(*arguments)


def _weight_dtypes(field: object) -> Iterator[torch.dtype]:
    for held in held_by(field):
        for weight in [held] if isinstance(held, Tensor) else [*held.parameters(), *held.buffers()]:
            if weight.is_floating_point() and weight.itemsize > 1:
                yield weight.dtype
    yield torch.float32
