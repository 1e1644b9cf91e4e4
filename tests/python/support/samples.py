"""Inputs for the tests, made in float64 and then rounded, and ways to compare results."""

import itertools

import torch
import torch.nn.functional as F

import reference as ref

DIMS = [1, 2, 33, 512, 4097]
RADII = [0.0, 1e-3, 0.5, 2.0, 6.0, 10.0]
GAPS = [1e-3, 0.1, 1.0, 5.0]


def directions(*shape):
    return F.normalize(torch.randn(*shape, dtype=torch.float64), dim=-1)


def points(*shape, radius=2.0, curv=1.0, dtype=torch.float32):
    """Points of shape (..., D+1) for a `shape` of (..., D), spread up to `radius`."""
    radii = radius * (0.2 + 0.8 * torch.rand(*shape[:-1], 1, dtype=torch.float64))
    return ref.expmap0(directions(*shape) * radii / curv**0.5, curv).to(dtype)


def unit_tangents(x, curv, radial_share):
    """Tangents of length 1/√κ at x, with the given component along the outward ray."""
    space = x[..., 1:].double()
    norm = space.norm(dim=-1, keepdim=True)
    outward = torch.where(norm > 0, space / norm, directions(*space.shape))
    share = torch.as_tensor(radial_share, dtype=torch.float64)
    across = directions(*space.shape)
    across = F.normalize(across - (across * outward).sum(-1, keepdim=True) * outward, dim=-1)
    if space.size(-1) == 1:
        share, across = torch.where(share < 0, -1.0, 1.0), 0
    v = share * (1 + curv * norm**2).sqrt() * outward + (1 - share**2).sqrt() * across
    return F.pad(v / curv**0.5, (1, 0))


def hard_cases(dim, curv, max_radius=10.0):
    """float32 (x, y, v): each radius with each gap, in five directions, and some unrelated pairs.

    y is the rounded end of the step v from x. Neither point passes `max_radius`.
    """
    radii = [r for r in RADII if r <= max_radius]
    grid = torch.tensor(list(itertools.product(radii, GAPS, [1, -1, 0, 0.6, -0.999]))).double()
    radius, gap, share = grid.unsqueeze(-1).unbind(1)
    radius = torch.where(share > -0.9, radius.minimum(max_radius - gap), radius)
    x = ref.expmap0(directions(len(grid), dim) * radius / curv**0.5, curv).float()
    v = (gap * unit_tangents(x, curv, share)).float()
    y = ref.expmap(x, v, curv).float()

    ends = torch.tensor(list(itertools.product(radii, radii))).double().unsqueeze(-1).unbind(1)
    far_x, far_y = (
        ref.expmap0(directions(len(r), dim) * r / curv**0.5, curv).float() for r in ends
    )
    far_v = unit_tangents(far_x, curv, 0.3).float()
    return torch.cat([x, far_x]), torch.cat([y, far_y]), torch.cat([v, far_v])


def radius_of(x, curv):
    return ref.dist0(x, curv) * curv**0.5


def tangent_norm(x, v, curv):
    return ref.tangent_inner(x, v, v, curv).sqrt()


def assert_within(error, bound):
    """Entry by entry, and NaN fails."""
    error, bound = torch.broadcast_tensors(
        error.detach().abs(), torch.as_tensor(bound, device=error.device).detach()
    )
    bad = ~(error <= bound)
    assert not bad.any(), (
        f"{int(bad.sum())} of {bad.numel()} entries miss; the first is at "
        f"{bad.nonzero()[0].tolist()}: {error[bad][0]:.3g} > {bound[bad][0]:.3g}; "
        f"the worst ratio is {(error / bound)[bad].max():.3g}"
    )


def assert_relative(actual, expected, bound, absolute=0.0):
    assert actual.shape == expected.shape
    assert_within(actual.double() - expected, (bound * expected.abs()).clamp(min=absolute))


def gradients(op, inputs, grad_output=None):
    """(result, gradient of each input) of `op`, for a seeded grad_output."""
    leaves = [value.detach().clone().requires_grad_() for value in inputs]
    result = op(*leaves)
    if grad_output is None:
        grad_output = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    return result.detach(), torch.autograd.grad(result, leaves, grad_output.to(result))


def assert_gradients(actual_op, expected_op, inputs, bound=1e-3, grad_output=None, by_row=False):
    """Each gradient is within `bound` of the reference's norm: as a whole, or row by row."""
    _, actual = gradients(actual_op, inputs, grad_output)
    _, expected = gradients(expected_op, [value.double() for value in inputs], grad_output)
    for value, found, wanted in zip(inputs, actual, expected, strict=True):
        assert (found.shape, found.dtype) == (value.shape, value.dtype)
        dim = -1 if by_row and value.dim() > 1 and value.size(-1) > 1 else None
        assert_within((found.double() - wanted).norm(dim=dim), bound * wanted.norm(dim=dim))


def lift(x):
    return torch.nn.functional.pad(x, (1, 0))
