"""The sampler's and the motion ops in plain PyTorch, written for speed."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cells import Function, Scalar


def recover_from_ric(
    data: Tensor, joints_num: int, mean: Tensor | None = None, std: Tensor | None = None
) -> Tensor:
    """One sine and cosine a frame, on the columns in use: far less than the usual quaternions."""
    used = 4 + 3 * (joints_num - 1)
    data = data[..., :used]
    if mean is not None and std is not None:
        data = data * std[:used] + mean[:used]
    rates = F.pad(data[..., :-1, :3], (0, 0, 1, 0))
    yaw = 2 * rates[..., :1].cumsum(-2)
    cos, sin = yaw.cos(), yaw.sin()
    dx, dz = rates[..., 1:2], rates[..., 2:3]
    root_x, root_z = (dx * cos - dz * sin).cumsum(-2), (dx * sin + dz * cos).cumsum(-2)
    x, y, z = data[..., 4:].unflatten(-1, (-1, 3)).unbind(-1)
    others = torch.stack([x * cos - z * sin + root_x, y, x * sin + z * cos + root_z], -1)
    return torch.cat([torch.stack([root_x, data[..., 3:4], root_z], -1), others], -2)


def mpjpe(joints: Tensor, target: Tensor, lengths: Tensor | None = None) -> Tensor:
    errors = torch.linalg.vector_norm(joints - target, dim=-1).mean(-1)
    if lengths is None:
        return errors.mean(-1)
    valid = torch.arange(errors.size(-1), device=errors.device) < lengths[:, None]
    return (errors * valid).sum(-1) / lengths


def distance(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vector_norm((a - b).flatten(1), dim=-1)


def rms(joints: Tensor, target: Tensor) -> Tensor:
    return distance(joints, target) / joints.shape[1:3].numel() ** 0.5


def _summary(lengths: Tensor, accel: Tensor, chord: Tensor) -> tuple[Tensor, ...]:
    """The turn comes from the law of cosines: the cheapest way that resolves a small one."""
    a, b = lengths[:-1], lengths[1:]
    turn = 2 * ((accel**2 - (a - b) ** 2) / (4 * a * b)).clamp(0, 1).sqrt().asin()
    profile = F.pad(lengths, (0, 0, 1, 0)).cumsum(0)
    return profile[-1], chord, profile[-1] / chord, turn.amax(0), accel.amax(0), profile


def path_stats(states: Tensor) -> tuple[Tensor, ...]:
    steps = states.diff(dim=0)
    accel = steps.diff(dim=0).norm(dim=-1)
    return _summary(steps.norm(dim=-1), accel, distance(states[-1], states[0]))


def measure_step(state: Tensor, last: Tensor, last_step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    step = state - last
    return step, step.flatten(1).norm(dim=-1), distance(step, last_step)


class PathTracker:
    """It keeps the caller's states without copying them, which ours does not risk."""

    def __init__(self, measure: Function = measure_step) -> None:
        self._measure = measure
        self._lengths: list[Tensor] = []
        self._accels: list[Tensor] = []
        self._held: tuple[Tensor, Tensor, Tensor] | None = None  # first, last, last step

    def update(self, state: Tensor) -> None:
        if self._held is None:
            self._held = state, state, torch.zeros_like(state)
            return
        first, last, step = self._held
        step, length, accel = self._measure(state, last, step)
        self._held = first, state, step
        self._lengths.append(length)
        self._accels.append(accel)

    def result(self) -> tuple[Tensor, ...]:
        assert self._held is not None
        chord = distance(*self._held[:2])
        return _summary(torch.stack(self._lengths), torch.stack(self._accels[1:]), chord)


def guided_step(
    z: Tensor, cond: Tensor, uncond: Tensor, dt: Scalar, guidance: Scalar, rescale: float = 0.0
) -> Tensor:
    v = uncond.lerp(cond, guidance)
    if rescale:
        v = v * (1 + rescale * (cond.std(1, keepdim=True) / v.std(1, keepdim=True) - 1))
    return z.addcmul(v, dt) if isinstance(dt, Tensor) else z.add(v, alpha=dt)


def sample(
    field: Function,
    z: Tensor,
    *,
    steps: int,
    guidance: float,
    uncond: Function,
    callback: Callable[[Tensor, Tensor], None] = lambda z, t: None,
    advance: Function = guided_step,
) -> Tensor:
    for index in range(steps + 1):
        t = torch.full(z.shape[:1], index / steps, device=z.device)
        callback(z, t)
        if index < steps:
            z = advance(z, field(z, t), uncond(z, t), 1 / steps, guidance)
    return z
