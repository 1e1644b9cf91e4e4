"""Euler rollouts that stop, score and classify on the device."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from lorentzflow._native import INTEGERS, Scalar, call, under_autocast
from lorentzflow._stepping import Replay, run_steps, without_gradients
from lorentzflow.pairs import diameter

# The planes of the status tensor; see RolloutPlane in kernels/backend.h.
_STEPS, _PREDICTION, _LIVE, _DIVERGED = range(4)


class Rollout(NamedTuple):
    """The result of :func:`rollout`, for ``x0`` of shape ``(B, D+1)`` and C prototypes."""

    state: Tensor
    """``(B, D+1)``: where each row stopped."""
    prediction: Tensor
    """``(B,)``: the prototype with the lowest score, or -1 for a start that is not finite."""
    steps: Tensor
    """``(B,)``: how many times each row moved."""
    scores: Tensor
    """``(B, C)``: distances to the prototypes, summed over the row's states."""
    diverged: Tensor
    """``(B,)``: whether the row met a state that is not finite, and kept the one before."""


class RecordedRollout(NamedTuple):
    """A :class:`Rollout`, and its states: ``(steps + 1, B, D+1)``. A stopped row repeats."""

    state: Tensor
    prediction: Tensor
    steps: Tensor
    scores: Tensor
    diverged: Tensor
    trajectory: Tensor


@overload
def rollout(
    field: Callable[..., Tensor],
    x0: Tensor,
    prototypes: Tensor,
    *,
    record: Literal[True],
    **options: Any,
) -> RecordedRollout: ...
@overload
def rollout(
    field: Callable[..., Tensor],
    x0: Tensor,
    prototypes: Tensor,
    *,
    steps: int = ...,
    step: Scalar | None = ...,
    curv: Scalar = ...,
    radius: Scalar | None = ...,
    cond: Sequence[Any] = ...,
    compact: bool = ...,
    record: Literal[False] = ...,
) -> Rollout: ...
def rollout(  # type: ignore[misc]
    field: Callable[..., Tensor],
    x0: Tensor,
    prototypes: Tensor,
    *,
    steps: int = 10,
    step: Scalar | None = None,
    curv: Scalar = 1.0,
    radius: Scalar | None = None,
    cond: Sequence[Any] = (),
    compact: bool = False,
    record: bool = False,
) -> Rollout | RecordedRollout:
    """Moves each row by :func:`euler_step` until it is within ``radius`` of a prototype.

    No gradient is recorded, and unless ``compact`` is set the host never waits for the device.

    Args:
        field: ``field(x, t, *cond)`` returns an ambient vector shaped like ``x``. ``t`` is float32
            of shape ``(B, 1)``, and is ``i * step`` at move ``i``.
        x0: the starts, shape ``(B, D+1)``, or with more leading dimensions.
        prototypes: ``(C, D+1)``; or ``(B, C, D+1)``, one dimension more than ``x0``, to give each
            row its own; or batched as in :func:`pairwise_dist`.
        steps: the most moves that a row makes.
        step: the step size; by default ``1 / steps``.
        radius: by default ``0.5 * log10(C) * diameter(prototypes)``.
        compact: call the field on the live rows alone, and on those rows of each tensor in ``cond``
            that has one entry per row.
        record: also return every state, as ``trajectory``.
    """
    if not isinstance(steps, INTEGERS) or steps < 0:
        raise ValueError(f"rollout: steps must be an integer of at least 0, got {steps!r}")
    if isinstance(cond, Tensor):
        raise TypeError("rollout: cond must be a tuple of the field's extra arguments: cond=(c,)")
    if isinstance(radius, float) and math.isnan(radius):
        raise ValueError("rollout: radius must be a number, got nan")
    if step is None:
        step = 1 / max(steps, 1)

    visited: list[Tensor] = []

    def advance(now: Sequence[Tensor], move: int) -> Sequence[Tensor]:
        state, scores, status = now
        if record:
            visited.append(state)
        x = state if state.dtype == x0.dtype else state.to(x0.dtype)
        t = times[move]
        if compact:
            live = status[_LIVE].nonzero(as_tuple=True)
            if live[0].numel() == 0:
                return now
            f = _on_rows(field, live, x, t, cond)
        else:
            f = field(x, t, *cond)
        tensors = (state, classes, f, scores, status)
        return call("rollout step", tensors, (curv, stop_radius, step), ())

    with without_gradients():
        stop_radius = _default_radius(x0, prototypes, curv) if radius is None else radius
        start = call("rollout", (x0, prototypes), (curv, stop_radius, step), ())
        # Any copy that the kernels need is made once.
        classes = prototypes if prototypes.stride(-1) == 1 else prototypes.contiguous()
        classes = classes.to(start[0].dtype)
        times = _times(x0, steps, step)
        state, scores, status = run_steps(advance, start, steps, lambda now: now[2][_LIVE])

    # States are kept in float32 or wider, whatever the field is given.
    dtype = under_autocast(torch.promote_types(x0.dtype, prototypes.dtype), x0)
    outcome = (status[_PREDICTION], status[_STEPS], scores, status[_DIVERGED] != 0)
    if not record:
        return Rollout(state.to(dtype), *outcome)
    trajectory = torch.stack(visited + [state] * (steps + 1 - len(visited)))
    return RecordedRollout(state.to(dtype), *outcome, trajectory.to(dtype))


class GraphedRollout:
    """:func:`rollout` for fixed shapes, captured once as a CUDA graph; off a GPU, plain calls.

    ``x0``, ``prototypes`` and ``cond`` are examples, and each call brings new ones. The field's
    parameters, and options given as tensors, are read in place at each call.
    """

    def __init__(
        self,
        field: Callable[..., Tensor],
        x0: Tensor,
        prototypes: Tensor,
        *,
        cond: Sequence[Tensor] = (),
        **options: Any,
    ) -> None:
        if options.get("compact"):
            raise ValueError("GraphedRollout: compact=True changes shapes, which a graph cannot do")
        for name, value in options.items():
            if isinstance(value, Tensor) and value.device != x0.device:
                raise ValueError(
                    f"GraphedRollout: {name} is on device {value.device} but x0 is on device "
                    f"{x0.device}, so the graph would not see it change"
                )
        self._replay: Replay[Any] = Replay(
            lambda x, y, *extra: rollout(field, x, y, cond=extra, **options), x0, prototypes, *cond
        )

    def __call__(
        self, x0: Tensor, prototypes: Tensor, cond: Sequence[Tensor] = ()
    ) -> Rollout | RecordedRollout:
        """The rollout of ``x0``."""
        result: Rollout | RecordedRollout = self._replay(x0, prototypes, *cond)
        return result


def _default_radius(x0: Tensor, prototypes: Tensor, curv: Scalar) -> Scalar:
    tensors = isinstance(x0, Tensor) and isinstance(prototypes, Tensor)
    if not tensors or prototypes.dim() < 2 or prototypes.size(-2) < 2:
        return 0.0  # one prototype has no diameter, and the op names any other fault
    wide = prototypes.to(torch.promote_types(prototypes.dtype, torch.float32))
    radius = 0.5 * math.log10(prototypes.size(-2)) * diameter(wide, curv)
    if radius.dim() == 0:
        return radius
    return radius[..., None] if prototypes.dim() > x0.dim() else radius[..., None, None]


def _times(x0: Tensor, steps: int, step: Scalar) -> Sequence[Tensor]:
    """Every move's ``t``, made at once so that no move spends a launch on it."""
    moves = torch.arange(steps, dtype=torch.float64, device=x0.device).view(-1, *[1] * x0.dim())
    return (moves * step).float().expand(-1, *x0.shape[:-1], 1).contiguous().unbind()


def _on_rows(
    field: Callable[..., Tensor],
    rows: tuple[Tensor, ...],
    x: Tensor,
    t: Tensor,
    cond: Sequence[Any],
) -> Tensor:
    """The field on ``rows``, and zeros on the others."""
    lead = x.shape[:-1]
    sliced = [
        c[rows] if isinstance(c, Tensor) and c.shape[: len(lead)] == lead else c for c in cond
    ]
    live = x[rows]
    f = field(live, t[rows], *sliced)
    if not isinstance(f, Tensor) or f.shape != live.shape:
        got = f"shape {list(f.shape)}" if isinstance(f, Tensor) else type(f).__name__
        raise ValueError(
            f"rollout: the result of field must have shape {list(live.shape)}, got {got}"
        )
    return f.new_zeros(x.shape).index_put_(rows, f)
