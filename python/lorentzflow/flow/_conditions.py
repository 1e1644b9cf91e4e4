"""A field's extra arguments, and their pairing with the null ones of classifier-free guidance."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lorentzflow._checks import described

Cond: TypeAlias = Sequence[Any] | Mapping[str, Any]
Rows: TypeAlias = Tensor | list[Any]

_PLAIN = (str, int, float, type(None))
_USE_UNCOND = "one call cannot take both; pass uncond in place of null_cond"


def require_arguments(op: str, name: str, cond: object) -> None:
    if not isinstance(cond, (tuple, list, Mapping)):
        raise TypeError(
            f"{op}: {name} must be a tuple of the field's extra arguments, as in {name}=(c,), "
            f"or a dict of its keywords, got {described(cond)}"
        )


def entries(cond: Cond) -> dict[Any, Any]:
    """The arguments by keyword, or by position."""
    return dict(cond) if isinstance(cond, Mapping) else dict(enumerate(cond))


def doubled(op: str, cond: Cond, null_cond: Cond, batch: int) -> Cond:
    """The arguments of a batch of the null samples, then the real ones."""

    def join(real: Any, null: Any) -> Any:
        return torch.cat([null, real]) if isinstance(real, Tensor) else null + real

    return paired(op, cond, null_cond, batch, join)


def paired(
    op: str, cond: Cond, null_cond: Cond, batch: int, combine: Callable[[Rows, Rows], Rows]
) -> Cond:
    """``cond``, with ``combine(rows, their null rows)`` for each part that has a row a sample."""
    require_arguments(op, "null_cond", null_cond)
    if not null_cond:
        raise ValueError(f"{op}: null_cond is empty, so there is nothing to guide away from")
    result: Cond = _Pairing(op, batch, combine).container("", cond, null_cond)
    return result


class _Pairing:
    """``path`` is where a value lies in ``cond``, such as ``[0]['text']``."""

    def __init__(self, op: str, batch: int, combine: Callable[[Rows, Rows], Rows]) -> None:
        self._op, self._batch, self._combine = op, batch, combine

    def container(self, path: str, real: Any, null: Any) -> Any:
        if isinstance(real, Mapping):
            return self._mapping(path, real, null)
        if not isinstance(null, (tuple, list)) or len(null) != len(real):
            raise self._mismatch(path, real, null, "give an entry for each, or ... to keep one")
        items = [self._value(f"{path}[{k}]", real[k], null[k]) for k in range(len(real))]
        if hasattr(real, "_fields"):
            return type(real)(*items)
        return items if isinstance(real, list) else tuple(items)

    def _value(self, path: str, real: Any, null: Any) -> Any:
        null = real if null is ... else null
        if isinstance(real, Tensor):
            return self._tensor(path, real, null)
        if self._lists_samples(real):
            return self._list(path, real, null)
        if isinstance(real, (tuple, list, Mapping)):
            return self.container(path, real, null)
        if getattr(real, "shape", ())[:1] == (self._batch,):
            raise self._mismatch(path, real, null, "make an array with a row a sample a tensor")
        if null is real or (isinstance(null, _PLAIN) and isinstance(real, _PLAIN) and null == real):
            return real
        raise self._mismatch(path, real, null, _USE_UNCOND)

    def _mapping(self, path: str, real: Mapping[Any, Any], null: Any) -> Mapping[Any, Any]:
        if not isinstance(null, Mapping):
            raise self._mismatch(path, real, null, "give a dict of the entries that differ")
        for key in null:
            if key not in real:
                raise ValueError(
                    f"{self._op}: null_cond{path} has the key {key!r}, and cond{path} only "
                    f"{list(real)}; if it is a switch for the whole batch, {_USE_UNCOND}"
                )
        # A tokenizer's output, say, keeps its class, so that its attributes still work.
        own_class = type(real) is not dict and isinstance(real, MutableMapping)
        result: Any = copy.copy(real) if own_class else {}
        for key, value in real.items():
            result[key] = self._value(f"{path}[{key!r}]", value, null.get(key, ...))
        return result  # type: ignore[no-any-return]

    def _tensor(self, path: str, real: Tensor, null: object) -> Rows:
        has_rows = real.dim() > 0 and real.size(0) == self._batch
        if not has_rows and null is real:
            return real
        if not has_rows and (real.dim() == 0 or real.size(0) != 1):
            advice = f"a tensor that differs needs a first dimension of {self._batch} or 1"
            raise self._mismatch(path, real, null, advice)
        if isinstance(null, int) or (isinstance(null, float) and real.is_floating_point()):
            null = real.new_full((), null)
        if not isinstance(null, Tensor):
            advice = "give a tensor, a number of its type, or ... to keep it"
            raise self._mismatch(path, real, null, advice)
        if null.is_floating_point() and not real.is_floating_point():
            raise self._mismatch(path, real, null, "its dtype would be truncated")
        if null.device != real.device:
            raise self._mismatch(path, real, null, f"move it from {null.device} to {real.device}")
        shape = (self._batch, *real.shape[1:])
        sizes = zip(reversed(null.shape), reversed(shape), strict=False)
        if null.dim() > len(shape) or any(own != 1 and own != full for own, full in sizes):
            advice = f"it must broadcast to {list(shape)}, so pad captions to one length"
            raise self._mismatch(path, real, null, advice)
        return self._combine(real.expand(shape), null.to(real.dtype).expand(shape))

    def _lists_samples(self, value: object) -> bool:
        """Captions or lengths. A data loader leaves strings in a tuple; other tuples are sizes."""
        if not isinstance(value, (tuple, list)) or len(value) != self._batch:
            return False
        if isinstance(value, tuple):
            return all(isinstance(item, str) for item in value)
        return not any(isinstance(item, (Tensor, Mapping)) for item in value)

    def _list(self, path: str, real: Sequence[Any], null: Any) -> Rows:
        nulls = [null] if isinstance(null, (str, int, float)) else null
        if not isinstance(nulls, (tuple, list)) or len(nulls) not in (1, self._batch):
            raise self._mismatch(path, real, null, f"give one value, or a list of {self._batch}")
        return self._combine(list(real), list(nulls) * (self._batch if len(nulls) == 1 else 1))

    def _mismatch(self, path: str, real: object, null: object, advice: str) -> ValueError:
        return ValueError(
            f"{self._op}: null_cond{path}, {_summary(null)}, cannot be joined to cond{path}, "
            f"{_summary(real)}: {advice}"
        )


def _summary(value: object) -> str:
    if isinstance(value, (tuple, list, Mapping)):
        return f"a {type(value).__name__} of {len(value)}"
    return described(value)
