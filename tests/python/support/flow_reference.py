"""The flow and motion ops in plain float64, and a path's statistics one state at a time."""

import torch

from lorentzflow import flow


def expected_stats(states):
    x = states.double().flatten(2)
    steps = x.diff(dim=0)
    lengths = steps.norm(dim=-1)
    units = steps / lengths[..., None]
    turns = 2 * (units.diff(dim=0).norm(dim=-1) / 2).asin()
    arc, chord = lengths.sum(0), (x[-1] - x[0]).norm(dim=-1)
    profile = torch.cat([0 * lengths[:1], lengths.cumsum(0)])
    return arc, chord, arc / chord, turns.amax(0), steps.diff(dim=0).norm(dim=-1).amax(0), profile


def tracked(states, lengths=None, norm="euclidean"):
    tracker, buffer = flow.PathTracker(lengths, norm=norm), torch.empty_like(states[0])
    for state in states:
        tracker.update(buffer.copy_(state))
    return tracker.result()


def expected_step(z, cond, uncond, dt, guidance, rescale=0.0):
    def column(value):
        return torch.as_tensor(value, dtype=torch.float64).reshape(-1, 1)

    c, u = (v.double().reshape(len(z), -1) for v in (cond, uncond))
    v = u + column(guidance) * (c - u)
    if isinstance(rescale, torch.Tensor) or rescale:
        v = rescale * v * c.std(1, keepdim=True) / v.std(1, keepdim=True) + (1 - rescale) * v
    return z.double() + (column(dt) * v).reshape(z.shape)


def expected_joints(data, joints):
    """With (x, z) as the complex number x + iz, which a turn multiplies by e^(iθ)."""
    data = data.double()
    turn = torch.exp(2j * (data[..., 0].cumsum(-1) - data[..., 0]))
    velocity = torch.complex(data[..., 1], data[..., 2])
    moves = torch.cat([0 * velocity[..., :1], velocity[..., :-1]], -1) * turn
    root = torch.stack([0 * data[..., 3], data[..., 3], 0 * data[..., 3]], -1)
    local = torch.cat([root, data[..., 4 : 1 + 3 * joints]], -1).unflatten(-1, (joints, 3))
    ground = torch.complex(local[..., 0], local[..., 2]) * turn[..., None]
    ground = ground + moves.cumsum(-1)[..., None]
    return torch.stack([ground.real, local[..., 1], ground.imag], -1)
