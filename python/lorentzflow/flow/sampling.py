"""Guided Euler and Heun sampling that never waits for the device."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from lorentzflow._checks import described, require_batch, require_choice
from lorentzflow._native import Scalar
from lorentzflow._stepping import Replay, run_steps, without_gradients
from lorentzflow.flow.guidance import built_in_guidance, guided_step, is_guided
from lorentzflow.flow.schedules import Grid, checked_grid, scheduled

Field: TypeAlias = Callable[..., Tensor]


class Sample(NamedTuple):
    """The result of :func:`sample`."""

    state: Tensor
    """``(B, ...)``: where each sample ended."""
    steps: Tensor
    """``(B,)``: how many steps each sample took."""
    trajectory: Tensor | None
    """``(steps + 1, B, ...)`` with ``record=True``. A stopped sample repeats its last state."""


class _Progress(NamedTuple):
    z: Tensor
    steps: Tensor
    live: Tensor


def sample(
    field: Field,
    z0: Tensor,
    *,
    steps: int | None = None,
    timesteps: Grid | None = None,
    schedule: str = "linear",
    guidance: Scalar = 1.0,
    uncond: Field | None = None,
    rescale: Scalar = 0.0,
    method: str = "euler",
    cond: Sequence[Any] = (),
    callback: Callable[[Tensor, Tensor], Tensor | None] | None = None,
    stop: Callable[[Tensor, Tensor], Tensor] | None = None,
    record: bool = False,
    enable_grad: bool = False,
) -> Sample:
    """Integrates ``dz/dt = field(z, t)`` from ``z0``, by :func:`guided_step`.

    States are kept in float32 or wider. The fields and the result have the dtype of ``z0``.

    Args:
        field: ``field(z, t, *cond)`` returns a velocity shaped like ``z``. ``t`` is float32 of
            shape ``(B,)``.
        z0: the noise, shape ``(B, ...)``.
        steps: this many steps from 0 to 1, placed by ``schedule``; see :func:`timesteps`.
        timesteps: in place of ``steps``, the grid itself, rising or falling. It is read on the
            host, so keep it on the CPU.
        uncond: the unconditional field, with the same arguments. It is not called at guidance 1.
        method: ``"euler"``, or ``"heun"``, which calls the fields twice a step.
        callback: ``callback(z, t)`` sees each state, the start included, and may return its
            replacement.
        stop: ``stop(z, t)`` returns ``(B,)`` booleans; a sample keeps the first state at which it
            is true. The loop ends early once it learns that all have stopped.
        record: also return every state.
        enable_grad: record gradients through the whole integration.

    >>> sample(lambda z, t: -z, torch.ones(1, 2), steps=2).state
    tensor([[0.2500, 0.2500]])
    """
    times = _times(steps, timesteps, schedule)
    require_batch("sample", "z0", z0)
    require_choice("sample", "method", method, ("euler", "heun"))
    if isinstance(cond, Tensor):
        raise TypeError("sample: cond must be a tuple of the field's extra arguments: cond=(c,)")
    guiding = _guiding_field(field, uncond, guidance)
    count, wide = len(times) - 1, torch.promote_types(z0.dtype, torch.float32)
    shape, dtype, device = z0.shape, z0.dtype, z0.device
    batch = shape[:1]
    visited: list[Tensor] = []

    def time(index: int) -> Tensor:
        return torch.full(batch, times[index], dtype=torch.float32, device=device)

    def velocities(z: Tensor, index: int) -> tuple[Tensor, Tensor | None]:
        arguments = (_cast(z, dtype), time(index), *cond)
        v_cond = _shaped("field", field(*arguments), shape)
        return v_cond, None if guiding is None else _shaped("uncond", guiding(*arguments), shape)

    def move(z: Tensor, v: tuple[Tensor, Tensor | None], dt: float) -> Tensor:
        return _cast(guided_step(z, *v, dt, guidance, rescale), wide)

    def arrive(z: Tensor, index: int, last: _Progress) -> _Progress:
        if callback is not None and (replaced := callback(z, time(index))) is not None:
            z = _shaped("callback", replaced, shape).to(wide)
        taken, live = last.steps, last.live
        if stop is not None:
            if index > 0:
                z = torch.where(live.view(-1, *[1] * (z.dim() - 1)), z, last.z)
                taken = taken + live
            live = live & ~_flags(stop(z, time(index)), z)
        if record:
            visited.append(z)
        return _Progress(z, taken, live)

    def advance(now: _Progress, index: int) -> _Progress:
        dt = times[index + 1] - times[index]
        v = velocities(now.z, index)
        z = move(now.z, v, dt)
        if method == "heun":
            z = move(move(now.z, v, dt / 2), velocities(z, index + 1), dt / 2)
        return arrive(z, index + 1, now)

    with nullcontext() if enable_grad else without_gradients():
        # A copy, so that a callback which works in place leaves the caller's noise alone.
        z = z0.to(wide, copy=callback is not None or stop is not None)
        taken = torch.full(batch, count if stop is None else 0, device=device)
        start = arrive(z, 0, _Progress(z, taken, torch.ones_like(taken, dtype=torch.bool)))
        end = run_steps(advance, start, count, None if stop is None else lambda now: now.live)
        states = visited + [end.z] * (count + 1 - len(visited))
        trajectory = torch.stack(states).to(dtype) if record else None
        return Sample(_cast(end.z, dtype), end.steps, trajectory)


class GraphedSampler:
    """:func:`sample` for fixed shapes, captured once as a CUDA graph; off a GPU, plain calls.

    ``z0`` and ``cond`` are examples, and each call brings new ones. The fields' parameters, and a
    tensor ``guidance`` or ``rescale``, are read in place at each call. A replay repeats the device
    work of ``callback`` and ``stop``, but not their Python side effects.
    """

    def __init__(
        self, field: Field, z0: Tensor, *, cond: Sequence[Tensor] = (), **options: Any
    ) -> None:
        require_batch("GraphedSampler", "z0", z0)
        if options.get("enable_grad"):
            raise ValueError("GraphedSampler: a graph records no gradient, got enable_grad=True")
        times = _times(
            options.pop("steps", None),
            options.pop("timesteps", None),
            options.pop("schedule", "linear"),
        )
        for name in ("guidance", "rescale"):
            if getattr(options.get(name), "device", z0.device) != z0.device:
                raise ValueError(
                    f"GraphedSampler: {name} must be on the device of z0, {z0.device}, for the "
                    f"graph to see it change, got device {options[name].device}"
                )
        self._replay = Replay(
            lambda z, *extra: sample(field, z, timesteps=times, cond=extra, **options), z0, *cond
        )

    def __call__(self, z0: Tensor, cond: Sequence[Tensor] = ()) -> Sample:
        """The sample from ``z0``."""
        return self._replay(z0, *cond)


def _times(steps: int | None, timesteps: Grid | None, schedule: str) -> list[float]:
    if timesteps is None:
        if steps is None:
            raise ValueError("sample: give steps or timesteps; there is no default step count")
        return scheduled("sample", steps, schedule)
    if steps is not None or schedule != "linear":
        raise ValueError(
            f"sample: timesteps replaces steps and schedule, got steps={steps!r} and "
            f"schedule={schedule!r} too"
        )
    return checked_grid("sample", "timesteps", timesteps)


def _guiding_field(field: Field, uncond: Field | None, guidance: Scalar) -> Field | None:
    if not is_guided(guidance):
        return None
    if isinstance(guidance, float) and not math.isfinite(guidance):
        raise ValueError(f"sample: guidance must be finite, got {guidance}")
    if built_in_guidance(field) != 1:
        raise ValueError(
            f"sample: field is a student of samples drawn at guidance {built_in_guidance(field)}, "
            f"so guidance={guidance} would guide it twice; sample it at guidance 1"
        )
    if uncond is None:
        raise ValueError(f"sample: guidance={guidance} needs uncond, the unconditional field")
    return uncond


def _cast(z: Tensor, dtype: torch.dtype) -> Tensor:
    """A ``to`` that does nothing still costs a good part of a small step."""
    return z if z.dtype is dtype else z.to(dtype)


def _shaped(name: str, result: object, shape: torch.Size) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != shape:
        raise ValueError(
            f"sample: {name} must return a tensor of shape {list(shape)}, got {described(result)}"
        )
    return result


def _flags(result: object, z: Tensor) -> Tensor:
    if not isinstance(result, Tensor) or (result.shape, result.dtype) != (z.shape[:1], torch.bool):
        raise ValueError(
            f"sample: stop must return booleans of shape [{len(z)}], got {described(result)}"
        )
    return result
