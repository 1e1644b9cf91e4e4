"""The calls of a user's fields that give one guided velocity."""

import math
import numbers
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lorentzflow._checks import described
from lorentzflow._fields import FieldCaller, time_dtype
from lorentzflow._native import Scalar
from lorentzflow.flow._conditions import Cond, doubled, entries, require_arguments
from lorentzflow.flow.guidance import built_in_guidance, is_guided, students_called

Field: TypeAlias = Callable[..., Tensor]
Guidance: TypeAlias = Scalar | Callable[[float], Scalar]


class Velocity(NamedTuple):
    """Its tensors may be the field's own buffers: use them before the field's next call."""

    cond: Tensor
    uncond: Tensor | None
    guidance: Scalar


class GuidedField:
    """For states shaped like ``z0``, which the fields get in the dtype of ``z0``."""

    def __init__(
        self,
        field: Field,
        z0: Tensor,
        *,
        cond: Cond,
        guidance: Guidance,
        uncond: Field | None,
        null_cond: Cond | None,
    ) -> None:
        require_arguments("sample", "cond", cond)
        if uncond is not None and null_cond is not None:
            raise ValueError("sample: null_cond replaces uncond; give one of them, got both")
        self._shape, self._dtype, self._device = z0.shape, z0.dtype, z0.device
        self._guidance, self._cond = guidance, tuple(entries(cond).values())
        self._field = _caller("field", field, cond)
        self._uncond = None if uncond is None else _caller("uncond", uncond, cond)
        self._both: tuple[Any, ...] = ()
        self._watched = is_compiling()  # a graph cannot watch for a student
        if not callable(guidance) and not is_guided(_checked("guidance", guidance)):
            return
        _require_unguided(built_in_guidance(field), guidance)
        if null_cond is not None:
            self._both = tuple(entries(doubled("sample", cond, null_cond, z0.size(0))).values())
        elif uncond is None:
            raise ValueError(
                f"sample: guidance={guidance} needs uncond, the unconditional field, or "
                "null_cond, the arguments that make field unconditional"
            )

    def times(self, time: float, copies: int = 1) -> Tensor:
        rows, dtype = copies * self._shape[0], time_dtype(self._dtype)
        return torch.full((rows,), time, dtype=dtype, device=self._device)

    def __call__(self, z: Tensor, time: float, t: Tensor | None = None) -> Velocity:
        """``t`` gives the fields a time for each sample, in place of ``time``."""
        z, guidance = cast(z, self._dtype), self._guidance
        if callable(guidance):
            guidance = _checked("guidance(t)", guidance(time))
        if not is_guided(guidance):
            v = self._field(z, self.times(time) if t is None else t, *self._cond)
            return Velocity(_saved(shaped("field", v, self._shape)), None, guidance)
        if self._uncond is None:
            t = self.times(time, 2) if t is None else torch.cat([t, t])
            z = torch.cat([z, z])
            v = _saved(shaped("field", self._guided_call(z, t, self._both, guidance), z.shape))
            v_uncond, v_cond = v.chunk(2)
            return Velocity(v_cond, v_uncond, guidance)
        t = self.times(time) if t is None else t
        # `uncond` may overwrite the buffer that `field` returned, and no check could always tell.
        v = shaped("field", self._guided_call(z, t.clone(), self._cond, guidance), z.shape).clone()
        v_uncond = shaped("uncond", self._uncond(z, t, *self._cond), z.shape)
        return Velocity(v, _saved(v_uncond), guidance)

    def _guided_call(self, z: Tensor, t: Tensor, cond: tuple[Any, ...], guidance: Scalar) -> Tensor:
        if self._watched:
            return self._field(z, t, *cond)
        self._watched = True
        with students_called() as called:
            try:
                v = self._field(z, t, *cond)
            except Exception as error:
                if self._both and sys.version_info >= (3, 11):
                    error.add_note(
                        f"sample: null_cond doubled the batch to {len(z)}. All that field reads "
                        "for each sample must come through cond, with the batch first."
                    )
                raise
            _require_unguided(called(), guidance)
        return v


def cast(z: Tensor, dtype: torch.dtype) -> Tensor:
    """A ``to`` that does nothing still costs a good part of a small step."""
    return z if z.dtype is dtype else z.to(dtype)


def shaped(name: str, result: object, shape: torch.Size) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != shape:
        raise ValueError(
            f"sample: {name} must return a tensor of shape {list(shape)}, got {described(result)}"
        )
    return result


def _caller(name: str, field: Field, cond: Cond) -> FieldCaller:
    if isinstance(cond, Mapping):
        field = partial(_call_by_keyword, field, tuple(cond))
    return FieldCaller("sample", name, field)


def _call_by_keyword(
    field: Field, names: tuple[str, ...], z: Tensor, t: Tensor, *cond: Any
) -> Tensor:
    return field(z, t, **dict(zip(names, cond, strict=True)))


def _checked(name: str, guidance: Any) -> Scalar:
    if isinstance(guidance, Tensor):
        return guidance
    if not isinstance(guidance, (float, int, numbers.Real)):
        raise TypeError(f"sample: {name} must be a float or a tensor, got {described(guidance)}")
    if not -math.inf < float(guidance) < math.inf:
        raise ValueError(f"sample: {name} must be finite, got {guidance}")
    return float(guidance)


def _require_unguided(built_in: float, guidance: Guidance) -> None:
    if built_in != 1:
        raise ValueError(
            f"sample: field is a student of samples drawn at guidance {built_in}, "
            f"so guidance={guidance} would guide it twice; sample it at guidance 1"
        )


def _saved(v: Tensor) -> Tensor:
    """The backward pass reads a velocity after the field may have reused its buffer."""
    return v.clone() if torch.is_grad_enabled() else v
