"""Guided Euler and Heun sampling that never waits for the device."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lorentzflow._checks import described, require_batch, require_choice, require_cond
from lorentzflow._fields import FieldCaller, time_dtype
from lorentzflow._native import Scalar
from lorentzflow._stepping import Replay, run_steps, without_gradients
from lorentzflow.flow.guidance import built_in_guidance, guided_step, is_guided, students_called
from lorentzflow.flow.paths import PathTracker
from lorentzflow.flow.schedules import Grid, Times, checked_grid, lazy_schedule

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

    States are kept in float32 or wider. The result has the dtype of ``z0``, and so have the fields'
    inputs unless their weights need another.

    Args:
        field: ``field(z, t, *cond)`` returns a velocity shaped like ``z``. ``t`` has shape
            ``(B,)``, and is float32 unless ``z`` is float64.
        z0: the noise, shape ``(B, ...)``.
        steps: this many steps from 0 to 1, placed by ``schedule``; see :func:`timesteps`.
        timesteps: in place of ``steps``, the grid itself, rising or falling. It is read on the
            host, so keep it on the CPU.
        uncond: the unconditional field, with the same arguments. It is not called at guidance 1.
        method: ``"euler"``, or ``"heun"``, which calls the fields twice a step. Where they have
            no finite value at the last time, the last step is Euler's.
        callback: ``callback(z, t)`` sees each state, the start included, and may return its
            replacement. A stopped sample repeats its last state.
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
    require_cond("sample", cond)
    guiding = _guiding_field(field, uncond, guidance)
    conditional = FieldCaller("sample", "field", field)
    count, wide = times.steps, time_dtype(z0.dtype)
    shape, dtype, device = z0.shape, z0.dtype, z0.device
    batch, per_sample = shape[:1], (-1, *[1] * (z0.dim() - 1))
    visited: list[Tensor] = []

    def time(index: int) -> Tensor:
        return torch.full(batch, times.at(index), dtype=wide, device=device)

    def velocities(z: Tensor, index: int, t: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        z, t = _cast(z, dtype), time(index) if t is None else t
        if guiding is None:
            return _saved(_shaped("field", conditional(z, t, *cond), shape)), None
        if index == 0 and not is_compiling():
            with students_called() as called:
                v_cond = conditional(z, t.clone(), *cond)
                _require_unguided(called(), guidance)
        else:
            v_cond = conditional(z, t.clone(), *cond)
        # `uncond` may overwrite the buffer that `field` returned, and no check could always tell.
        v_cond = _shaped("field", v_cond, shape).clone()
        return v_cond, _saved(_shaped("uncond", guiding(z, t, *cond), shape))

    def move(z: Tensor, v: tuple[Tensor, Tensor | None], dt: float) -> Tensor:
        return _cast(guided_step(z, *v, dt, guidance, rescale), wide)

    def last_correction(euler: Tensor, half: Tensor, index: int, dt: float) -> Tensor:
        """A field such as (goal − z)/(1 − t) has no value at the end: Euler's step then stands."""
        spoilt = ~_finite_samples(euler)  # already, so the field is not to blame
        if not torch.is_grad_enabled():
            heun = move(half, velocities(euler, index), dt / 2)
            return torch.where((spoilt | _finite_samples(heun)).view(per_sample), heun, euler)
        # A NaN that `where` discards still spoils gradients, so the graph must never meet one.
        with torch.no_grad():
            defined = spoilt | _finite_samples(move(half, velocities(euler, index), dt / 2))
        t = torch.where(defined, time(index), time(index - 1))
        heun = move(half, velocities(euler, index, t), dt / 2)
        return torch.where(defined.view(per_sample), heun, euler)

    def arrive(z: Tensor, index: int, last: _Progress) -> _Progress:
        taken, live = last.steps, last.live
        freezes = stop is not None and index > 0
        if freezes:
            z = torch.where(live.view(per_sample), z, last.z)
            taken = taken + live
        if callback is not None:
            replaced = callback(z, time(index))
            if replaced is not None and replaced is not z:
                z = _shaped("callback", replaced, shape).to(wide, copy=True)
            if freezes:
                z = torch.where(live.view(per_sample), z, last.z)
        if stop is not None:
            live = live & ~_flags(stop(z, time(index)), z)
        if record:
            visited.append(z)
        return _Progress(z, taken, live)

    def advance(now: _Progress, index: int) -> _Progress:
        after = times.at(index + 1)
        dt = after - times.at(index)
        if dt == 0 and index > 0:  # a repeated time, at which the field may have no value
            return arrive(now.z.clone(), index + 1, now)
        v = velocities(now.z, index)
        z = move(now.z, v, dt)
        if method == "heun":
            half = move(now.z, v, dt / 2)
            if after == times.at(count):
                z = last_correction(z, half, index + 1, dt)
            else:
                z = move(half, velocities(z, index + 1), dt / 2)
        return arrive(z, index + 1, now)

    with nullcontext() if enable_grad else without_gradients():
        # A copy, so that a callback which works in place leaves the caller's noise alone.
        z = z0.to(wide, copy=callback is not None or stop is not None)
        taken = torch.full(batch, count if stop is None else 0, device=device)
        start = arrive(z, 0, _Progress(z, taken, torch.ones_like(taken, dtype=torch.bool)))
        end = run_steps(advance, start, count, None if stop is None else lambda now: now.live)
        trajectory = None
        if record:
            trajectory = torch.stack(visited + [end.z] * (count + 1 - len(visited))).to(dtype)
        return Sample(_cast(end.z, dtype), end.steps, trajectory)


class GraphedSampler:
    """:func:`sample` for fixed shapes, captured once as a CUDA graph; off a GPU, plain calls.

    ``z0`` and ``cond`` are examples, and each call brings new ones. The fields' parameters, and a
    tensor ``guidance`` or ``rescale``, are read in place at each call. A replay repeats the device
    work of ``callback`` and ``stop``, but not their Python side effects. A deep copy has its own
    fields, and captures its own graph at its first call.
    """

    def __init__(
        self, field: Field, z0: Tensor, *, cond: Sequence[Tensor] = (), **options: Any
    ) -> None:
        require_batch("GraphedSampler", "z0", z0)
        if options.get("enable_grad"):
            raise ValueError("GraphedSampler: a graph records no gradient, got enable_grad=True")
        require_cond("GraphedSampler", cond)
        if isinstance(getattr(options.get("callback"), "__self__", None), PathTracker):
            raise ValueError(
                "GraphedSampler: a replay would not update a PathTracker; pass record=True, and "
                "give the trajectory to path_stats"
            )
        grid = options.get("timesteps")
        times = _times(options.get("steps"), grid, options.get("schedule", "linear"))
        if grid is not None:  # a capture could not read it from a device
            options["timesteps"] = [times.at(k) for k in range(times.steps + 1)]
        for name in ("guidance", "rescale"):
            if getattr(options.get(name), "device", z0.device) != z0.device:
                raise ValueError(
                    f"GraphedSampler: {name} must be on the device of z0, {z0.device}, for the "
                    f"graph to see it change, got device {options[name].device}"
                )
        self._replay = Replay(partial(_run, field, options), z0, *cond)

    def __call__(self, z0: Tensor, cond: Sequence[Tensor] = ()) -> Sample:
        """The sample from ``z0``."""
        require_cond("GraphedSampler", cond)
        return self._replay(z0, *cond)


def _run(field: Field, options: dict[str, Any], z0: Tensor, *cond: Tensor) -> Sample:
    return sample(field, z0, cond=cond, **options)


def _times(steps: int | None, timesteps: Grid | None, schedule: str) -> Times:
    if timesteps is None:
        if steps is None:
            raise ValueError("sample: give steps or timesteps; there is no default step count")
        return lazy_schedule("sample", steps, schedule)
    if steps is not None or schedule != "linear":
        raise ValueError(
            f"sample: timesteps replaces steps and schedule, got steps={steps!r} and "
            f"schedule={schedule!r} too"
        )
    grid = checked_grid("sample", "timesteps", timesteps)
    return Times(len(grid) - 1, lambda k: grid[k])


def _guiding_field(field: Field, uncond: Field | None, guidance: Scalar) -> Field | None:
    if not is_guided(guidance):
        return None
    if isinstance(guidance, float) and not math.isfinite(guidance):
        raise ValueError(f"sample: guidance must be finite, got {guidance}")
    _require_unguided(built_in_guidance(field), guidance)
    if uncond is None:
        raise ValueError(f"sample: guidance={guidance} needs uncond, the unconditional field")
    return FieldCaller("sample", "uncond", uncond)


def _require_unguided(built_in: float, guidance: Scalar) -> None:
    if built_in != 1:
        raise ValueError(
            f"sample: field is a student of samples drawn at guidance {built_in}, "
            f"so guidance={guidance} would guide it twice; sample it at guidance 1"
        )


def _finite_samples(z: Tensor) -> Tensor:
    return z.isfinite().unsqueeze(-1).flatten(1).all(1)


def _cast(z: Tensor, dtype: torch.dtype) -> Tensor:
    """A ``to`` that does nothing still costs a good part of a small step."""
    return z if z.dtype is dtype else z.to(dtype)


def _saved(v: Tensor) -> Tensor:
    """The backward pass reads a velocity after the field may have reused its buffer."""
    return v.clone() if torch.is_grad_enabled() else v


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
