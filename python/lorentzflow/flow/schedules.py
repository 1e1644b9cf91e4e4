"""Time grids."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from lorentzflow._checks import require_choice, require_count

Grid: TypeAlias = Tensor | Sequence[float]

_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda u: u,
    "cosine": lambda u: 2 * math.sin(math.pi * u / 4) ** 2,  # 1 − cos(πu/2), with no cancellation
    "power": lambda u: u * (2 - u),
    "quadratic": lambda u: u * u,
}
SCHEDULES = tuple(_SHAPES)


class Times(NamedTuple):
    """A grid of ``steps + 1`` times, of which none need be stored."""

    steps: int
    at: Callable[[int], float]


def lazy_schedule(op: str, steps: int, schedule: str, start: float = 0, end: float = 1) -> Times:
    """Each time comes from its own index, so no error adds up and the ends are exact."""
    require_count(op, "steps", steps)
    require_choice(op, "schedule", schedule, SCHEDULES)
    shape = _SHAPES[schedule]
    return Times(
        steps, lambda k: float(end if k == steps else start + (end - start) * shape(k / steps))
    )


def scheduled(op: str, steps: int, schedule: str, start: float = 0, end: float = 1) -> list[float]:
    time = lazy_schedule(op, steps, schedule, start, end).at
    return [time(k) for k in range(steps + 1)]


def checked_grid(op: str, name: str, grid: Grid) -> list[float]:
    wide = torch.as_tensor(grid, dtype=torch.float64, device="cpu")
    if wide.dim() != 1 or len(wide) < 2:
        raise ValueError(f"{op}: {name} must list at least two times, got shape {list(wide.shape)}")
    times: list[float] = wide.tolist()
    direction = times[-1] - times[0]
    if direction == 0 or not math.isfinite(direction):
        raise ValueError(
            f"{op}: {name} must run between two different finite times, "
            f"got {times[0]} and {times[-1]}"
        )
    for k in range(1, len(times)):
        if not (times[k] - times[k - 1]) * direction >= 0:
            raise ValueError(
                f"{op}: {name} must run in one direction, got {times[k]} after {times[k - 1]} "
                f"at index {k}"
            )
    return times


def timesteps(
    steps: int,
    schedule: str = "linear",
    *,
    start: float = 0.0,
    end: float = 1.0,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """``steps + 1`` times on the CPU, from exactly ``start`` to exactly ``end``.

    For u uniform on [0, 1], ``"linear"`` is u, ``"cosine"`` is 1 − cos(πu/2), ``"power"`` is
    1 − (1 − u)² and ``"quadratic"`` is u².

    >>> timesteps(4, "quadratic")
    tensor([0.0000, 0.0625, 0.2500, 0.5625, 1.0000])
    """
    checked_grid("timesteps", "start and end", [start, end])
    times = scheduled("timesteps", steps, schedule, start, end)
    return torch.tensor(times, dtype=dtype, device="cpu")


def arc_length_timesteps(profile: Grid, steps: int, *, times: Grid | None = None) -> Tensor:
    """``steps + 1`` float32 times on the CPU that cut a reference path into equal arc lengths.

    Args:
        profile: the arc length up to each of the reference's T states, so starting at 0: ``(T,)``,
            or ``(T, B)`` as in :attr:`PathStats.profile`, where each clip that moves counts alike.
        times: the times of those states; by default uniform on [0, 1].

    >>> arc_length_timesteps([0.0, 1.0, 5.0], 2)
    tensor([0.0000, 0.6875, 1.0000])
    """
    op = "arc_length_timesteps"
    require_count(op, "steps", steps)
    arcs = torch.as_tensor(profile, dtype=torch.float64, device="cpu").detach()
    if arcs.dim() not in (1, 2) or len(arcs) < 2:
        raise ValueError(
            f"{op}: profile must have shape (T,) or (T, B) with T >= 2, "
            f"got shape {list(arcs.shape)}"
        )
    arcs = arcs.reshape(len(arcs), -1)
    sound = arcs.isfinite() & torch.cat([arcs[:1] == 0, arcs.diff(dim=0) >= 0])
    if not sound.all():
        state, clip = (~sound).nonzero()[0].tolist()
        raise ValueError(
            f"{op}: profile must be a cumulative arc length, which starts at 0, is finite and "
            f"never falls, got {arcs[state, clip].item()} at state {state}"
        )
    given = scheduled(op, len(arcs) - 1, "linear") if times is None else times
    known = arcs.new_tensor(checked_grid(op, "times", given))
    if len(known) != len(arcs):
        raise ValueError(
            f"{op}: times must have the profile's {len(arcs)} entries, got {len(known)}"
        )
    moving = arcs[:, arcs[-1] > 0]
    if moving.numel() == 0:
        raise ValueError(f"{op}: profile must end above 0, got a path that never moves")

    share = (moving / moving[-1]).mean(1)
    wanted = arcs.new_tensor(scheduled(op, steps, "linear")[1:-1])
    after = torch.searchsorted(share, wanted)
    part = (wanted - share[after - 1]) / (share[after] - share[after - 1])
    return torch.cat([known[:1], known[after - 1].lerp(known[after], part), known[-1:]]).float()
