"""Guided sampling, in flat space or on the hyperboloid, that never waits for the device."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorentzflow._checks import described, require_batch, require_choice
from lorentzflow._fields import time_dtype
from lorentzflow._native import Scalar
from lorentzflow._stepping import Replay, run_steps, without_gradients
from lorentzflow.flow._conditions import Cond, entries, require_arguments
from lorentzflow.flow._solvers import METHODS, Solver, where_samples
from lorentzflow.flow._spaces import space_of
from lorentzflow.flow._velocity import Field, Guidance, GuidedField, cast, shaped
from lorentzflow.flow.paths import PathTracker
from lorentzflow.flow.schedules import Grid, Times, checked_grid, lazy_schedule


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
    guidance: Guidance = 1.0,
    null_cond: Cond | None = None,
    uncond: Field | None = None,
    rescale: Scalar = 0.0,
    method: str = "euler",
    curv: Scalar | None = None,
    cond: Cond = (),
    callback: Callable[[Tensor, Tensor], Tensor | None] | None = None,
    stop: Callable[[Tensor, Tensor], Tensor] | None = None,
    record: bool = False,
    enable_grad: bool = False,
) -> Sample:
    """Integrates ``dz/dt = field(z, t)`` from ``z0``, with classifier-free guidance.

    States are kept in float32 or wider. The result has the dtype of ``z0``, and so have the fields'
    inputs unless their weights need another.

    Args:
        field: ``field(z, t, *cond)`` returns a velocity shaped like ``z``. ``t`` has shape
            ``(B,)``, and is float32 unless ``z`` is float64.
        z0: the noise, shape ``(B, ...)``.
        steps: this many steps from 0 to 1, placed by ``schedule``; see :func:`timesteps`.
        timesteps: in place of ``steps``, the grid itself, rising or falling. It is read on the
            host, so keep it on the CPU.
        guidance: w in ``v_u + w * (v_c - v_u)``, or a function that gives it for a time, as a
            Python float. Wherever w is 1, only ``v_c`` is computed.
        null_cond: the counterpart of ``cond`` that makes ``field`` unconditional. One call then
            takes the null samples and the real ones, in that order. An entry broadcasts to its
            counterpart; ``...``, or a key that is left out, keeps that counterpart.
        uncond: in place of ``null_cond``, an unconditional field with the same arguments.
        method: ``"euler"``; ``"heun"`` or ``"midpoint"``, with two evaluations a step; or
            ``"rk4"``, with four. Where the fields have no finite value at the last time, the
            state at which they were asked for it is the result.
        curv: makes the states points ``(B, ..., D+1)`` of the hyperboloid. Velocities are
            projected onto it, and an Euler step is :func:`lorentzflow.euler_step`.
        cond: the fields' extra arguments: a tuple, or a dict for ``field(z, t, **cond)``.
        callback: ``callback(z, t)`` sees each state, the start included, and may return its
            replacement. A stopped sample repeats its last state.
        stop: ``stop(z, t)`` returns ``(B,)`` booleans; a sample keeps the first state at which it
            is true. The loop ends early once it learns that all have stopped.
        record: also return every state.
        enable_grad: record gradients through the whole integration.

    >>> sample(lambda z, t: -z, torch.ones(1, 2), steps=2).state
    tensor([[0.2500, 0.2500]])
    >>> options = {"cond": {"goal": torch.ones(1, 2)}, "null_cond": {"goal": 0.0}, "guidance": 3.0}
    >>> sample(lambda z, t, goal: goal - z, torch.zeros(1, 2), steps=1, **options).state
    tensor([[3., 3.]])
    """
    times = _times(steps, timesteps, schedule)
    require_batch("sample", "z0", z0)
    require_choice("sample", "method", method, METHODS)
    space = space_of(z0, curv, rescale)
    count, wide = times.steps, time_dtype(z0.dtype)
    visited: list[Tensor] = []

    def arrive(z: Tensor, index: int, last: _Progress) -> _Progress:
        taken, live = last.steps, last.live
        freezes = stop is not None and index > 0
        if freezes:
            z = where_samples(live, z, last.z)
            taken = taken + live
        if callback is not None:
            replaced = callback(z, guided.times(times.at(index)))
            if replaced is not None:
                replaced = shaped("callback", replaced, z0.shape)
                z = space.state(replaced.to(wide, copy=replaced is not z))
            if freezes:
                z = where_samples(live, z, last.z)
        if stop is not None:
            live = live & ~_flags(stop(z, guided.times(times.at(index))), z)
        if record:
            visited.append(z)
        return _Progress(z, taken, live)

    def advance(now: _Progress, index: int) -> _Progress:
        start, end = times.at(index), times.at(index + 1)
        if start == end and index > 0:  # a repeated time, at which the field may have no value
            return arrive(now.z.clone(), index + 1, now)
        return arrive(solver.step(now.z, start, end), index + 1, now)

    with nullcontext() if enable_grad else without_gradients():
        guided = GuidedField(
            field, z0, cond=cond, guidance=guidance, uncond=uncond, null_cond=null_cond
        )
        solver = Solver(method, guided, space, times.at(count))
        # A copy, so that a callback which works in place leaves the caller's noise alone.
        z = space.state(z0.to(wide, copy=callback is not None or stop is not None))
        taken = torch.full(z0.shape[:1], count if stop is None else 0, device=z0.device)
        start = arrive(z, 0, _Progress(z, taken, torch.ones_like(taken, dtype=torch.bool)))
        end = run_steps(advance, start, count, None if stop is None else lambda now: now.live)
        trajectory = None
        if record:
            trajectory = torch.stack(visited + [end.z] * (count + 1 - len(visited))).to(z0.dtype)
        return Sample(cast(end.z, z0.dtype), end.steps, trajectory)


class GraphedSampler:
    """:func:`sample` for fixed shapes, captured once as a CUDA graph; off a GPU, plain calls.

    ``z0`` and the tensors of ``cond`` are examples, and each call brings new ones. The fields'
    parameters, and the tensors of ``guidance``, ``null_cond``, ``rescale`` and ``curv``, are read
    in place at each call. A replay repeats the device work of ``callback``, ``stop`` and a
    ``guidance`` function, but not their Python. A deep copy has its own fields, and captures its
    own graph at its first call.
    """

    _keywords: tuple[str, ...] = ()

    def __init__(self, field: Field, z0: Tensor, *, cond: Cond = (), **options: Any) -> None:
        require_batch("GraphedSampler", "z0", z0)
        if options.get("enable_grad"):
            raise ValueError("GraphedSampler: a graph records no gradient, got enable_grad=True")
        if isinstance(getattr(options.get("callback"), "__self__", None), PathTracker):
            raise ValueError(
                "GraphedSampler: a replay would not update a PathTracker; pass record=True, and "
                "give the trajectory to path_stats"
            )
        grid = options.get("timesteps")
        times = _times(options.get("steps"), grid, options.get("schedule", "linear"))
        if grid is not None:  # a capture could not read it from a device
            options["timesteps"] = [times.at(k) for k in range(times.steps + 1)]
        for name in ("guidance", "rescale", "curv"):
            if getattr(options.get(name), "device", z0.device) != z0.device:
                raise ValueError(
                    f"GraphedSampler: {name} must be on the device of z0, {z0.device}, for the "
                    f"graph to see it change, got device {options[name].device}"
                )
        self._keywords = tuple(cond) if isinstance(cond, Mapping) else ()
        inputs = self._inputs(cond)
        if options.get("null_cond") is not None:
            options["null_cond"] = _without_examples(options["null_cond"], cond)
        self._replay = Replay(partial(_run, field, options, keywords=self._keywords), z0, *inputs)

    def __call__(self, z0: Tensor, cond: Cond = ()) -> Sample:
        """The sample from ``z0``."""
        return self._replay(z0, *self._inputs(cond))

    def _inputs(self, cond: Cond) -> list[Tensor]:
        require_arguments("GraphedSampler", "cond", cond)
        given = list(cond) if isinstance(cond, Mapping) else []
        if set(given) != set(self._keywords):
            raise ValueError(
                f"GraphedSampler: cond must have the keywords of the capture, "
                f"{list(self._keywords)}, got {given}"
            )
        values = entries(cond)
        return [values[key] for key in self._keywords or values]


def _run(
    field: Field, options: dict[str, Any], z0: Tensor, *cond: Tensor, keywords: tuple[str, ...] = ()
) -> Sample:
    arguments = dict(zip(keywords, cond, strict=True)) if keywords else cond
    return sample(field, z0, cond=arguments, **options)


def _without_examples(null_cond: Cond, cond: Cond) -> Cond:
    """An entry that both share, such as the lengths, must follow each call's ``cond``."""
    require_arguments("GraphedSampler", "null_cond", null_cond)
    examples = entries(cond)
    own = {k: ... if null is examples.get(k) else null for k, null in entries(null_cond).items()}
    return own if isinstance(null_cond, Mapping) else tuple(own.values())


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


def _flags(result: object, z: Tensor) -> Tensor:
    if not isinstance(result, Tensor) or (result.shape, result.dtype) != (z.shape[:1], torch.bool):
        raise ValueError(
            f"sample: stop must return booleans of shape [{len(z)}], got {described(result)}"
        )
    return result
