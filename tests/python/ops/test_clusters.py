"""Batches that get several centres: they keep the contract, and cost about what others do."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import lorentzflow as lf
import reference as ref
from op_table import ANGLE_OPS
from samples import assert_gradients, assert_relative, directions, gradients, points


def clusters(rows, dim, count, cosine, radius=3.0, ordered=False):
    """x and y, whose rows with the same index are in the same cluster."""
    labels = torch.arange(rows) * count // rows if ordered else torch.randint(count, (rows,))
    u = directions(count, dim)[labels] + (1 / cosine - 1) ** 0.5 * directions(2, rows, dim)
    return ref.expmap0(radius * F.normalize(u, dim=-1)).float()


def with_outliers(rows, dim):
    both = clusters(rows, dim, 1, 0.999)
    both[:, ::64] = points(2, len(range(0, rows, 64)), dim, radius=0.01)
    return both


def between_centres(rows, dim):
    """Close pairs halfway between two clusters, whose two rows take different centres."""
    both = clusters(rows, dim, 2, 0.999, ordered=True)
    halfway = ref.geodesic(both[1, :1], both[1, -1:], 0.5)[:, 1:]
    spread = torch.logspace(-5, -0.5, rows // 2).unsqueeze(-1)
    u = F.normalize(F.normalize(halfway) + spread * directions(rows // 2, dim))
    both[0, ::2] = ref.expmap0(3 * u).float()
    both[1, 1:40:20] = both[0, 0:40:20] * 1.001
    return both


def duplicates(rows, dim):
    return points(6, dim, radius=6.0)[torch.randint(6, (2, rows))]


BATCHES = {
    "three at 0.99": partial(clusters, count=3, cosine=0.99),
    "ten sorted at 0.99": partial(clusters, count=10, cosine=0.99, ordered=True),
    "four collapsed": partial(clusters, count=4, cosine=1 - 1e-8, radius=6.0),
    "outliers": with_outliers,
    "duplicates": duplicates,
    "more than there are centres": partial(clusters, count=24, cosine=0.995),
    "between centres": between_centres,
}


def symmetric_loss(op):
    return lambda x, y, k, t: op(x, y, curv=k, temperature=t, symmetric=True)


@pytest.mark.parametrize("dim", [3, pytest.param(40, marks=pytest.mark.small), 300])
@pytest.mark.parametrize("kind", BATCHES)
def test_the_contract_holds(pair_backend, kind, dim):
    x, y = BATCHES[kind](140, dim)
    wanted = ref.pairwise_dist(x, y)
    assert_relative(pair_backend(lf.pairwise_dist, x, y), wanted, 1e-4, 1e-9)
    distances = partial(pair_backend, lf.pairwise_dist)
    assert_gradients(distances, ref.pairwise_dist, [x, y], by_row=True)

    inputs = [x, y, *torch.tensor([1.0, 0.07])]
    fused, dense = symmetric_loss(partial(pair_backend, lf.info_nce)), symmetric_loss(ref.info_nce)
    assert_relative(fused(*inputs), dense(*inputs), 1e-4)
    assert_gradients(fused, dense, inputs, grad_output=torch.tensor(65536.0))


def test_each_batch_entry_has_centres_of_its_own(pair_backend):
    batches = [points(2, 130, 9), clusters(130, 9, 5, 0.999), clusters(130, 9, 2, 0.99)]
    x, y = torch.stack(batches, 1)
    x[1, 7] = y[2, 9] = 0
    for inputs, bound in (([x, y], 1e-4), ([x.double(), y.double()], 1e-10)):
        found = pair_backend(lf.pairwise_dist, *inputs)
        assert_relative(found, ref.pairwise_dist(*inputs), bound)
        distances = partial(pair_backend, lf.pairwise_dist)
        assert_gradients(distances, ref.pairwise_dist, inputs, 10 * bound)


def test_a_nan_row_spoils_only_its_own_entries(pair_backend):
    x, y = clusters(130, 20, 3, 0.99)
    wanted = ref.pairwise_dist(x, y)
    x[5, 3] = y[::2, 1] = wanted[5] = wanted[:, ::2] = torch.nan
    found = pair_backend(lf.pairwise_dist, x, y)
    torch.testing.assert_close(found.double(), wanted, rtol=1e-4, atol=0, equal_nan=True)


def test_angles(pair_backend):
    op, inputs = ANGLE_OPS[0], [*clusters(130, 20, 3, 0.99), torch.tensor(1.0)]
    assert_relative(pair_backend(op.fused, *inputs), op.reference(*inputs), 1e-4, 1e-5)
    assert_gradients(partial(pair_backend, op.fused), op.reference, inputs)


@pytest.mark.parametrize("kind", BATCHES)
def test_the_instructions_against_a_random_batch(simulated_gpu, kind):
    def instructions(x, y):
        with simulated_gpu.on() as counts:
            gradients(partial(lf.info_nce, temperature=0.07), [x, y])
        return counts.instructions

    allowed = 4 if kind in ("more than there are centres", "between centres") else 1.5
    assert instructions(*BATCHES[kind](1024, 64)) <= allowed * instructions(*points(2, 1024, 64))
