"""Inputs on which similar libraries have failed their users."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import lorentzflow as lf
import reference as ref
from lorentzflow.compat import meru
from op_table import ALL_OPS
from samples import assert_gradients, assert_relative, assert_within, gradients, lift, points


def test_backward_through_logmap0_of_a_projection(row_backend):
    def chain(module, x):
        return module.logmap0(module.project(x))

    fused = partial(row_backend, partial(chain, lf))
    assert_gradients(fused, partial(chain, ref), [torch.randn(10, 5)], 1e-5, by_row=True)


def test_zero_features_and_equal_points_with_learnable_curvature(pair_backend):
    features = torch.randn(6, 4)
    features[0], features[2] = 0, features[1]

    def loss(module, features, curv):
        x = module.expmap0(features, curv)
        still = module.expmap(x, torch.zeros_like(x), curv)
        return (
            module.info_nce(x, x, curv=curv, temperature=0.5, symmetric=True)
            + module.pairwise_dist(x, x, curv).sum()
            + module.sqdist(x, still, curv).sum()
            + module.logmap(x, x, curv).sum()
        )

    inputs = [features, torch.tensor(1.3)]
    assert_gradients(partial(pair_backend, partial(loss, lf)), partial(loss, ref), inputs)


@pytest.mark.parametrize("op", ALL_OPS, ids=repr)
def test_equal_points_zero_vectors_and_the_origin_keep_every_op_finite(row_backend, op):
    inputs = op.inputs()
    point = points(5, 3)
    point[0] = 0
    for k, kind in enumerate(op.arguments):
        if kind in "pvsb":
            inputs[k] = point if kind == "p" else 0 * inputs[k]
    result, found = gradients(partial(row_backend, op.fused), inputs)
    assert_relative(result, op.reference(*inputs), 1e-4, 1e-6)
    assert all(gradient.isfinite().all() for gradient in found)


@pytest.mark.parametrize("dim", [1, 8])
def test_collinear_points_have_no_angle_gradient(row_backend, dim):
    parent, child = torch.randn(2, 200, 1) * (torch.arange(dim + 1) == 1)
    _, found = gradients(partial(row_backend, lf.exterior_angle), [parent, child])
    assert_within(torch.stack(found), 1e-5)


def test_a_vanishing_row_counts_as_zero(pair_backend):
    x, y = points(2, 40, 5)
    x *= torch.logspace(0, -44, 40)[:, None]
    for sides in ([x, y], [y, x]):
        options = {"temperature": 0.5, "reduction": "none"}
        fused, exact = (
            partial(pair_backend, lf.info_nce, **options),
            partial(ref.info_nce, **options),
        )
        assert_relative(fused(*sides), exact(*sides), 1e-4)
        assert_gradients(fused, exact, sides)
    angles = -pair_backend(meru.oxy_angle_eval, x[:, 1:], y[:, 1:]).T
    assert_within((angles - ref.pairwise_angle(x, y)) * angles.any(-1, True), 1e-4)


def test_close_points_near_the_origin(pair_backend):
    x, y = torch.tensor([[1.0, 1e-5, 2e-5]]), torch.tensor([[1.0, 1e-5 + 6e-5, 2e-5 + 8e-5]])
    for op in (lf.dist, lf.pairwise_dist):
        assert pair_backend(op, x, y).item() == pytest.approx(1e-4, rel=1e-6)


@pytest.mark.parametrize("radius", [22.0, 30.0, 40.0, 64.0, 100.0])
def test_past_the_limit_a_result_is_right_or_not_finite(row_backend, radius):
    u = F.normalize(torch.randn(3, 4096)) * radius
    u[2] = F.one_hot(torch.tensor(5), 4096) * radius
    x = row_backend(lf.expmap0, u)
    others = torch.cat([x.roll(1, 0)[:2], x[2:] / 3])
    for found, wanted in [
        (x, ref.expmap0(u)),
        (row_backend(lf.dist0, x), ref.dist0(x)),
        (row_backend(lf.logmap0, x), ref.logmap0(x)),
        (row_backend(lf.to_poincare, x), ref.to_poincare(x)),
        (row_backend(lf.dist, x, torch.zeros_like(x)), ref.dist0(x)),
        (row_backend(lf.dist, x[:2], others[:2]), ref.dist(x[:2], others[:2])),
        (row_backend(lf.dist, x[2], others[2]), torch.tensor(math.log(3))),
        (row_backend(lf.pairwise_dist, x[2:], others[2:])[0, 0], torch.tensor(math.log(3))),
    ]:
        finite = found.isfinite()
        assert_relative(found[finite], wanted[finite], 1e-3)


def test_a_denormal_gap_has_a_finite_gradient(pair_backend):
    x, y = torch.tensor([[1, 1e-20], [0, 1]]), torch.tensor([[1, 0], [0.5, 1]])
    for op in (lf.pairwise_dist, partial(lf.info_nce, temperature=0.5)):
        _, grads = gradients(partial(pair_backend, op), [lift(x), lift(y)])
        assert torch.cat(grads).isfinite().all()


@pytest.mark.parametrize("name", ["info_nce", "sigmoid_loss"])
def test_a_distance_that_overflows_is_not_dropped_from_a_loss(pair_backend, name):
    x, y = lift(torch.tensor([[[1.2e19, 0], [0, 1]], [[-1.2e19, 0], [0.5, 1]]]))
    found = pair_backend(getattr(lf, name), x, y, temperature=0.5)
    if found.isfinite():
        assert_relative(found, getattr(ref, name)(x, y, temperature=0.5), 1e-3)


@pytest.mark.parametrize(
    ("name", "options"), [("info_nce", {"label_smoothing": 0.5}), ("sigmoid_loss", {})]
)
def test_a_row_of_ten_million_like_entries(real_backend, name, options):
    x, y = points(1, 1), points(1, 1).repeat(10**7, 1)
    y[0] = 1.1 * x
    found = real_backend(getattr(lf, name), x, y, temperature=0.5, **options)
    wanted = getattr(ref, name)(
        x, y, temperature=0.5, distances=ref.textbook_pairwise_dist, **options
    )
    assert_relative(found, wanted, 1e-4)


def test_a_point_outside_the_ball_gives_nan(row_backend):
    found = row_backend(lf.from_poincare, torch.tensor([[0.4, 0.0], [0.5, 0.0], [0.4, 0.4]]), 4.0)
    assert found.isnan().all(-1).tolist() == [False, True, True]


def test_many_bfloat16_rows_against_few_classes(backend):
    """Each class sums thousands of small terms, which bfloat16 would drop."""
    x, y, target = (
        points(8192, 128).bfloat16(),
        points(32, 128).bfloat16(),
        torch.randint(32, (8192,)),
    )
    options = {"target": target, "temperature": 0.1}
    _, (found,) = gradients(partial(backend, lf.info_nce, x, **options), [y], torch.tensor(1.0))
    wanted_loss = partial(ref.info_nce, x, distances=ref.textbook_pairwise_dist, **options)
    _, (wanted,) = gradients(wanted_loss, [y.double()], torch.tensor(1.0))
    assert_relative(found, wanted, 2**-8, 1e-5 * wanted.abs().max().item())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("op", ["sqdist", "pairwise_dist", "nearest", "flow_loss"])
def test_a_half_gradient_that_many_rows_share_is_summed_in_float32(real_backend, op, dtype):
    x, y, target = points(8192, 128), points(32, 128), torch.randint(32, (8192,))
    options = {"step": 0.1, "temperature": 0.1}
    loss = {
        "sqdist": lambda x, y: lf.sqdist(x.view(256, 32, -1), y),
        "pairwise_dist": lf.pairwise_dist,
        "nearest": lambda x, y: lf.nearest(x[:2048], y[:4], 4).values,
        "flow_loss": lambda x, y: lf.hfm.flow_loss(x, x, x, y, target.to(x.device), **options)[0],
    }[op]

    def of_classes(x, y):
        return gradients(lambda y: real_backend(loss, x, y).float().sum(), [y], torch.ones(()))[1][
            0
        ]

    x, y = x.to(dtype), y.to(dtype)
    wanted = of_classes(x.double(), y.double())
    bound = torch.finfo(dtype).eps / 2
    assert_relative(of_classes(x, y), wanted, bound, 1e-4 * wanted.abs().max().item())


def test_a_result_of_more_than_two_billion_elements(real_backend):
    if available_bytes(real_backend.device) < 12 * 2**30:
        pytest.skip("needs 12 GB of free memory")
    x, y = real_backend.put(points(2**16 + 3, 2)), real_backend.put(points(2**15, 2))
    last = lf.pairwise_dist(x, y)[-1].clone().cpu()
    assert_relative(last, ref.dist(x[-1].cpu(), y.cpu()), 1e-4)

    rows = real_backend.put(points(2**11 + 1, 1023))
    last = lf.logmap(rows[:, None], rows[:1024])[-1].clone().cpu()
    assert_relative(last, ref.logmap(rows[-1].cpu(), rows[:1024].cpu()), 1e-4, 1e-5)


def available_bytes(device):
    if device == "cuda":
        return torch.cuda.mem_get_info()[0]
    with open("/proc/meminfo") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if "MemAvailable" in line)
