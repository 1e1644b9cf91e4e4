"""However the CPU's threads share a problem, the results are the same."""

import math
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import lorentzflow as lf
import reference as ref
from op_table import ANGLE_OPS, PAIR_OPS
from samples import assert_gradients, assert_relative, gradients, points

# Small problems, with too few tiles to go round.
FEW_TILES = pytest.mark.parametrize(
    ("threads", "n", "m", "dim"),
    [(2, 32, 100, 512), (2, 17, 70, 531), (3, 50, 300, 37), (3, 40, 12, 1700), (2, 210, 70, 3)],
)


@contextmanager
def thread_count(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [1, 3, 6])
def test_any_number_of_threads(threads):
    with thread_count(threads):
        inputs = [points(2, 300, 40), points(2, 300, 40), *torch.tensor([0.7, 0.2, 3.0])]
        for op in (op for op in PAIR_OPS if op.name != "diameter"):
            own = inputs[: len(op.arguments)]
            assert_relative(op.fused(*own), op.reference(*own), 1e-4)
            assert_gradients(op.fused, op.reference, own)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_sum_over_a_million_rows_does_not_drift(threads):
    with thread_count(threads):
        x, y = points(2, 3)
        found = gradients(lf.dist, [x, y.expand(10**6, -1)], torch.ones(10**6))[1][0]
    term = gradients(lf.dist, [x, y], torch.tensor(1.0))[1][0]
    assert_relative(found, 1e6 * term.double(), 1e-7)


@pytest.mark.parametrize(("n", "m", "dim"), [(40, 20, 9000), (20, 40, 9000), (3, 700, 1100)])
def test_gradients_with_more_threads_than_tiles(n, m, dim):
    with thread_count(6):
        x, y = points(n, dim), points(m, dim)
        y[0] = x[-1] * 1.01
        lf.pairwise_dist(x * math.nan, y.clone().requires_grad_()).sum().backward()  # dirty memory
        assert_gradients(lf.pairwise_dist, ref.pairwise_dist, [x, y])


def with_close_pairs(n, m, dim):
    """In the first and last rows: an equal pair, a close one, and one nearly opposite."""
    x, y = points(n, dim), points(m, dim)
    y[0], y[-1], y[1] = x[-1], x[0] + 1e-3 * x[1], 1e-2 * x[2] - x[-2]
    return x, y


@FEW_TILES
@pytest.mark.parametrize("op", [*PAIR_OPS[:3], *ANGLE_OPS], ids=repr)
def test_pair_ops_on_several_threads(host_backend, op, threads, n, m, dim):
    inputs = [*with_close_pairs(n, m, dim), torch.tensor(0.7)]
    inputs[1][0] += 0.05 * inputs[0][3]  # equal points have no gradient to compare
    with thread_count(threads):
        assert_relative(op.fused(*inputs), op.reference(*inputs), 1e-4, 1e-5)
        assert_gradients(op.fused, op.reference, inputs, by_row=True)
        halves = [x.bfloat16() for x in inputs[:2]]
        assert_relative(op.fused(*halves, 0.7), op.reference(*halves, 0.7), 2**-8, 1e-5)


@FEW_TILES
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_info_nce_on_several_threads(host_backend, reduction, dtype, threads, n, m, dim):
    inputs = [x.to(dtype) for x in (*with_close_pairs(n, m, dim), *torch.tensor([0.7, 0.2]))]
    labels = torch.randint(m, (n,)).masked_fill(torch.arange(n) % 7 == 2, -100)
    bound = 1e-4 if dtype == torch.float32 else 1e-9
    for target in [labels, None] if n <= m else [labels]:
        options = {"target": target, "reduction": reduction, "label_smoothing": 0.1}
        fused, reference = (
            lambda x, y, k, t, f=module.info_nce, o=options: f(x, y, curv=k, temperature=t, **o)
            for module in (lf, ref)
        )
        with thread_count(threads):
            assert_relative(fused(*inputs), reference(*inputs), bound)
            assert_gradients(fused, reference, inputs, 10 * bound, by_row=True)


@FEW_TILES
def test_an_ignored_nan_row_spoils_no_other_thread(host_backend, threads, n, m, dim):
    x, y = points(n, dim), points(m, dim)
    target = torch.randint(m, (n,))
    target[[0, -1]] = -100
    loss = partial(lf.info_nce, target=target, temperature=0.3)
    with thread_count(threads):
        wanted = gradients(loss, [x, y])
        x[[0, -1]] = math.nan
        torch.testing.assert_close(gradients(loss, [x, y]), wanted)
        target[:] = -100
        result, found = gradients(loss, [x, y])
    assert result.isnan()
    assert not any(gradient.any() for gradient in found)


@FEW_TILES
def test_hfm_losses_on_several_threads(host_backend, threads, n, m, dim):
    x, y = with_close_pairs(n, m, dim)
    target, scalars = torch.randint(m, (n,)), torch.tensor([0.7, 0.3])

    def flow(module, x, f, x_next, y, step, k, t):
        return torch.stack(
            module.flow_loss(x, f, x_next, y, target, step=step, curv=k, temperature=t)
        )

    def alignment(module, u, v, image, text, k, t):
        options = {"image_scale": image, "text_scale": text, "curv": k, "temperature": t}
        return torch.stack(module.alignment_loss(u, v, target, **options))

    field, steps = torch.randn_like(x) / dim**0.5, 0.1 + 0.1 * torch.rand(n, 1)
    for loss, inputs in (
        (flow, [x, field, points(n, dim), y, steps, *scalars]),
        (alignment, [points(n, dim)[:, 1:], y[:, 1:], *torch.tensor([0.5, 0.2]), *scalars]),
    ):
        with thread_count(threads):
            assert_relative(loss(lf.hfm, *inputs), loss(ref, *inputs), 1e-4)
            assert_gradients(partial(loss, lf.hfm), partial(loss, ref), inputs)
            wanted = gradients(partial(loss, lf.hfm), inputs, torch.ones(3))[1]
            for k, value in enumerate(inputs):
                leaf = value.clone().requires_grad_()
                loss(lf.hfm, *inputs[:k], leaf, *inputs[k + 1 :]).sum().backward()
                torch.testing.assert_close(leaf.grad, wanted[k])


@FEW_TILES
def test_a_rollout_on_several_threads(host_backend, threads, n, m, dim):
    x, y = (z.double() for z in with_close_pairs(n, m, dim))
    options, f = {"steps": 3, "radius": 0.01}, torch.randn_like(x[0]) / dim**0.5
    with thread_count(threads):
        found = lf.rollout(lambda x, t: f.expand_as(x), x, y, **options)
    wanted = ref.rollout(lambda x, t: f.expand_as(x), x, y, **options)
    assert found.steps.unique().numel() > 1
    torch.testing.assert_close(tuple(found), tuple(wanted))


@pytest.mark.parametrize("threads", [1, 2, 5, 6])
@pytest.mark.parametrize("count", [385, 701])
def test_a_large_diameter_finds_its_pair_anywhere(threads, count):
    x, far = points(count, 9, radius=1.0), lf.expmap0(torch.tensor([[2.0], [-2.0]]).expand(2, 9))
    half = count // 2
    for first in (0, 15, 191, 192, half, count - 1):
        for step in (1, half - 1, half, half + 1, count - 1):
            planted = x.index_copy(0, torch.tensor([first, (first + step) % count]), far)
            with thread_count(threads):
                assert_relative(lf.diameter(planted), ref.dist(*far), 1e-5)
    with thread_count(threads):
        assert_gradients(lf.diameter, ref.diameter, [planted])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("lead", "m", "dim"), [((1000,), 2, 40), ((900,), 5, 3), ((2, 270), 19, 33)]
)
def test_many_points_against_a_few(host_backend, threads, lead, m, dim):
    x, y = points(*lead, dim), points(*lead[:-1], m, dim)
    y[..., 0, :] = x[..., -1, :] + 1e-3 * x[..., 0, :]
    for dtype, bound in ((torch.float64, 1e-9), (torch.float32, 1e-4), (torch.bfloat16, 2**-7)):
        rows, curv = [x.to(dtype), y.to(dtype)], torch.tensor(0.7).double()
        dense = torch.rand(*lead, m).to(dtype)
        with thread_count(threads):
            assert_relative(lf.pairwise_dist(*rows, curv), ref.pairwise_dist(*rows, curv), bound)
            for grad_output in (dense, dense[..., :1, :].expand_as(dense)):
                assert_gradients(
                    lf.pairwise_dist, ref.pairwise_dist, [*rows, curv], bound, grad_output
                )
            alone = [partial(f, y=rows[1]) for f in (lf.pairwise_dist, ref.pairwise_dist)]
            assert_gradients(*alone, rows[:1], bound, dense)


def test_tied_pairs_share_the_gradient_of_a_large_diameter():
    x, ends = torch.zeros(1000, 3), [0, 1, 100, 700]
    x[ends, 1:] = torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
    assert_gradients(lf.diameter, ref.diameter, [x])
