"""The accuracy contract of docs/numerics.md for pair ops, on every back end and path."""

from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F

import lorentzflow as lf
import reference as ref
from op_table import ANGLE_OPS, PAIR_OPS
from samples import (
    DIMS,
    assert_gradients,
    assert_relative,
    assert_within,
    directions,
    gradients,
    hard_cases,
    points,
)


def loss_of(op, target=None, **options):
    return lambda x, y, k, t: op(x, y, target, curv=k, temperature=t, **options)


def assert_loss(backend, x, y, temperature, target=None, distances=ref.pairwise_dist, **options):
    inputs = [x, y, torch.tensor(1.0), torch.tensor(temperature)]
    fused = loss_of(partial(backend, lf.info_nce), target, **options)
    wanted = loss_of(ref.info_nce, target, distances=distances, **options)
    losses = wanted(*inputs)
    assert_relative(fused(*inputs), losses, 1e-4, 1e-6)
    # With both signs, the rows' terms of a scalar's gradient may cancel by chance.
    grad_output = torch.rand(losses.shape, generator=torch.Generator().manual_seed(1))
    assert_gradients(fused, wanted, inputs, grad_output=grad_output)


@cache
def hard_matrix(dim, curv):
    torch.manual_seed(dim)
    x, y, _ = (rows[:: 3 if dim > 1000 else 1] for rows in hard_cases(dim, curv))
    y = torch.cat([y, x[::5]])
    return x, y, ref.pairwise_dist(x, y, curv)


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("curv", [1.0, 0.3])
def test_every_entry_at_hard_cases(pair_backend, dim, curv):
    x, y, wanted = hard_matrix(dim, curv)
    found = pair_backend(lf.pairwise_dist, x, y, curv)
    # The contract starts at gaps of 1e-3, but equal points must give exactly 0.
    assert_relative(found, wanted, 1e-4, 1e-9)
    assert not found[wanted == 0].any()

    squares = pair_backend(lf.pairwise_lorentzian_sqdist, x, y, curv)
    assert_relative(squares, 4 / curv * (wanted * curv**0.5 / 2).sinh() ** 2, 2e-4, 1e-15)
    assert not squares[wanted == 0].any()

    values, indices = pair_backend(lf.nearest, x, y, 7, curv)
    assert (
        torch.equal(indices, found.argsort(stable=True)[:, :7]) or pair_backend.name == "composite"
    )
    assert_relative(values, wanted.gather(1, indices), 1e-4, 1e-9)
    assert_relative(values, wanted.topk(7, largest=False).values, 1e-4, 1e-9)


@pytest.mark.small
@pytest.mark.parametrize(("rows", "dim"), [(2, 1), (19, 2), (70, 33), (9, 1100)])
@pytest.mark.parametrize("op", PAIR_OPS, ids=repr)
def test_values_and_gradients(pair_backend, op, rows, dim):
    for dtype, bound in ((torch.float32, 1e-3), (torch.float64, 1e-9)):
        inputs = op.inputs((rows,), dim, dtype)
        found = pair_backend(op.fused, *inputs)
        assert found.dtype == dtype
        assert_relative(found, op.reference(*inputs), bound / 10)
        assert_gradients(partial(pair_backend, op.fused), op.reference, inputs, bound)


@pytest.mark.parametrize(("n", "m"), [(1, 1), (1, 700), (700, 1), (65, 129), (401, 530)])
def test_sizes_across_tiles(pair_backend, n, m):
    x, y = points(n, 20, radius=4.0), points(m, 20, radius=4.0)
    y[: min(n, m) : 3] = x[: min(n, m) : 3] * 1.01
    inputs = [x, y, torch.tensor(0.5)]
    wanted = ref.pairwise_dist(*inputs)
    assert_relative(pair_backend(lf.pairwise_dist, *inputs), wanted, 1e-4)
    fused = partial(pair_backend, lf.pairwise_dist)
    assert_gradients(fused, ref.textbook_pairwise_dist, inputs, by_row=True)
    k = min(m, 40)
    values, _ = pair_backend(lf.nearest, x, y, k, 0.5)
    assert_relative(values, wanted.topk(k, largest=False).values, 1e-4)
    assert_relative(pair_backend(lf.diameter, y), ref.diameter(y), 1e-4)
    if m > 1:
        target = torch.randint(m, (n,))
        assert_loss(pair_backend, x, y, 0.2, target, ref.textbook_pairwise_dist, reduction="none")


@pytest.mark.parametrize("dim", [1, 2, pytest.param(33, marks=pytest.mark.small), 512])
def test_gradients_at_hard_cases(pair_backend, dim):
    x, y, _ = (rows[::2] for rows in hard_cases(dim, 1.0, max_radius=6.0))
    inputs = [x, y, torch.tensor(1.0)]
    assert_gradients(partial(pair_backend, lf.pairwise_dist), ref.pairwise_dist, inputs)
    assert_loss(pair_backend, x, y, 0.1, symmetric=True)


@pytest.mark.parametrize("radius", [1e-3, 0.05])
def test_near_the_origin(pair_backend, radius):
    assert_loss(pair_backend, points(30, 8, radius=radius), points(30, 8, radius=radius), radius)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_loss_options(pair_backend, reduction, smoothing):
    x, y = points(75, 9, radius=3.0), points(75, 9, radius=3.0)
    options = {"reduction": reduction, "label_smoothing": smoothing}
    assert_loss(pair_backend, x, y, 0.1, symmetric=True, **options)
    assert_loss(pair_backend, x[:20], y, 0.1, **options)
    target = torch.randint(7, (75,))
    assert_loss(pair_backend, x, y[:7], 0.1, target, ignore_index=3, **options)
    assert_loss(pair_backend, x, y[:7], 0.1, target.masked_fill(target == 2, -100), **options)


@pytest.mark.parametrize("temperature", [0.01, 0.07, 0.5])
def test_a_small_loss_is_not_rounding_noise(pair_backend, temperature):
    x = points(40, 16, radius=6.0)
    y = ref.geodesic(x, x.roll(1, 0), 0.3).float()
    options = {"temperature": temperature, "reduction": "none", "symmetric": True}
    found = pair_backend(lf.info_nce, x, y, **options)
    assert_relative(found, ref.info_nce(x, y, **options), 1e-4, 1e-6)
    if temperature == 0.5:
        assert_loss(pair_backend, x, y, temperature)


def awkward_batch(kind, rows, dim, radius):
    if kind == "duplicates":
        return points(5, dim, radius=radius)[torch.randint(5, (rows,))]
    common = torch.linspace(-1, 1, dim, dtype=torch.float64)
    if kind == "constant rows":  # every rounding of a long sum then errs the same way
        common = torch.ones(dim, dtype=torch.float64)
        spread = torch.linspace(0, 0.9, rows, dtype=torch.float64).unsqueeze(-1)
        u = F.normalize(common + spread * common.cumsum(0).remainder(2).mul(2).sub(1), dim=-1)
        return ref.expmap0(u * radius * torch.randn(rows, 1).sign()).float()
    u = F.normalize(F.normalize(common, dim=0) + 5e-4 * directions(rows, dim), dim=-1)
    radii = radius * (1 if kind == "collapsed" else 0.5 + 0.5 * torch.rand(rows, 1))
    return ref.expmap0(u * radii).float()


@pytest.mark.parametrize("radius", [1.0, 6.0, 10.0])
@pytest.mark.parametrize("kind", ["duplicates", "collapsed", "collapsed ray", "constant rows"])
@pytest.mark.parametrize("rows", [24, 128], ids=["too few to centre", "centred"])
def test_awkward_batches(pair_backend, kind, radius, rows):
    x, y = awkward_batch(kind, 2 * rows, 128, radius).view(rows, 2, -1).unbind(1)
    assert_relative(pair_backend(lf.pairwise_dist, x, y), ref.pairwise_dist(x, y), 1e-4)
    if radius <= 6:
        assert_gradients(partial(pair_backend, lf.pairwise_dist), ref.pairwise_dist, [x, y])
        assert_loss(pair_backend, x, y, 0.07, symmetric=True)


@pytest.mark.parametrize("spread", [0.01, 1.0, 1.5, 100.0])
@pytest.mark.parametrize(("n", "m"), [(60, 300), (300, 60)])
def test_a_short_side_on_either_side_of_bunching_up(pair_backend, spread, n, m):
    centre = directions(48)
    x, y = (ref.expmap0(5 * F.normalize(centre + spread * directions(k, 48))) for k in (n, m))
    y[:5] = x[:5]
    x, y = x.float(), y.float()
    assert_relative(pair_backend(lf.pairwise_dist, x, y), ref.pairwise_dist(x, y), 1e-4)
    assert_loss(pair_backend, x, y, 0.3, torch.arange(n) % m // 2)


@pytest.mark.parametrize("dim", [1024, 2500])
def test_long_constant_rows(pair_backend, dim):
    x = awkward_batch("constant rows", 64, dim, 3.0)
    assert_relative(pair_backend(lf.pairwise_dist, x, x), ref.pairwise_dist(x, x), 1e-4)


@pytest.mark.parametrize(("radius", "temperature"), [(1.0, 0.01), (6.0, 0.07)])
def test_clip_features(pair_backend, clip_features, radius, temperature):
    rows = 200 if pair_backend.simulated else 500
    image, text = (ref.expmap0(radius * part[:rows]).float() for part in clip_features)
    textbook = ref.textbook_pairwise_dist
    assert_relative(pair_backend(lf.pairwise_dist, image, text), textbook(image, text), 1e-4)
    found = pair_backend(lf.pairwise_dist, image, image)
    assert_relative(found, textbook(image, image).fill_diagonal_(0), 1e-4)
    assert_loss(pair_backend, image, text, temperature, None, textbook, symmetric=True)
    assert_loss(pair_backend, image, text, temperature, None, textbook, reduction="none")


@pytest.mark.parametrize("factor", [65536.0, 2.0**-30])
def test_gradients_under_loss_scaling(pair_backend, factor):
    inputs = [points(150, 64, radius=6.0), points(150, 64, radius=6.0), *torch.tensor([1.0, 0.07])]
    wanted = loss_of(ref.info_nce, symmetric=True, distances=ref.textbook_pairwise_dist)
    fused = loss_of(partial(pair_backend, lf.info_nce), symmetric=True)
    assert_gradients(fused, wanted, inputs, grad_output=torch.tensor(factor))


@pytest.mark.parametrize("dim", [1, 2, 512])
def test_finite_to_radius_20(pair_backend, dim):
    x = ref.expmap0(20 * directions(30, dim)).float()
    x[:5] = x[5:10] * 0.5
    assert_relative(pair_backend(lf.pairwise_dist, x, x), ref.pairwise_dist(x, x), 1e-3)
    loss, found = gradients(partial(pair_backend, lf.info_nce, temperature=0.1), [x, x.flip(0)])
    assert loss.isfinite()
    assert all(gradient.isfinite().all() for gradient in found)


@pytest.mark.parametrize("curv", [1e-5, 1e-9])
def test_far_apart_in_a_nearly_flat_space(pair_backend, curv):
    x, y = ref.expmap0(19.7 / curv**0.5 * directions(2, 20, 8), curv).float()
    inputs = [x, y, torch.tensor(curv)]
    assert_relative(pair_backend(lf.pairwise_dist, *inputs), ref.pairwise_dist(*inputs), 1e-4)
    assert_gradients(partial(pair_backend, lf.pairwise_dist), ref.pairwise_dist, inputs)


def test_float64_is_near_its_own_precision(pair_backend):
    x, y, _ = (rows.double() for rows in hard_cases(33, 1.0, max_radius=6.0))
    wanted = ref.pairwise_dist(x, y)
    assert_within(pair_backend(lf.pairwise_dist, x, y) - wanted, 1e-9 * wanted + 1e-13)


@pytest.mark.parametrize("dim", [1, 2, 33, 512])
def test_pairwise_angles(pair_backend, dim):
    angles, scores = (partial(pair_backend, op.fused) for op in ANGLE_OPS)
    x, y, _ = (rows[::2] for rows in hard_cases(dim, 0.5))
    x, y = x[x[:, 1:].any(-1)], torch.cat([y, x[::7], -x[::7]])
    wanted = ref.pairwise_angle(x, y, 0.5)
    contracted = (ref.pairwise_dist(x, y, 0.5) > 5e-4) | (wanted == 0)
    for found in (angles(x, y, 0.5), -scores(x, y, 0.5).mT):
        assert_relative(found[contracted], wanted[contracted], 1e-4, 1e-5)
    assert not angles(torch.zeros_like(x), y, 0.5).any()


@pytest.mark.parametrize("op", ANGLE_OPS, ids=repr)
@pytest.mark.parametrize(("rows", "dim"), [(9, 2), (140, 3), (20, 70), (140, 33)])
@pytest.mark.parametrize("radius", [0.01, 1.0, 6.0])
@pytest.mark.parametrize("kind", ["unrelated", "close", "opposite", "bunched"])
def test_angle_gradients(pair_backend, op, rows, dim, radius, kind):
    x, y = (points(rows, dim, radius=radius, dtype=torch.float64) for _ in "xy")
    noise = 1e-3 * directions(rows, dim + 1) * x[:, 1:].norm(dim=-1, keepdim=True)
    if kind in ("close", "opposite"):
        y = (x + noise) * (1.01 if kind == "close" else -0.7)
    if kind == "bunched":
        x, y = (p[:, 1:].norm(dim=-1, keepdim=True) * (1 + 0.01 * p / p[:, :1]) for p in (x, y))
        x, y = (p / dim**0.5 + 0.01 * noise.roll(k, 0) for k, p in enumerate((x, y)))
    inputs = [x.float(), y.float(), torch.tensor(0.8)]
    # Close pairs would drown the others, so they also get a turn without a weight.
    dense = torch.rand(rows, rows)
    for grad_output in (dense, dense.diag().diag(), dense - dense.diag().diag()):
        assert_gradients(
            partial(pair_backend, op.fused), op.reference, inputs, grad_output=grad_output
        )


@pytest.mark.parametrize("op", ANGLE_OPS, ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_collinear_angles_have_no_gradient(pair_backend, op, dtype):
    x = torch.tensor([0.0, 1, 3, 7, -1, -5], dtype=dtype)[:, None] * torch.tensor([9, 1, 1.25, -3])
    _, found = gradients(partial(pair_backend, op.fused), [x, x, torch.tensor(0.8)])
    for gradient in found:
        assert_within(gradient, 1e-12)


@pytest.mark.parametrize(("n", "m", "symmetric"), [(700, 9000, False), (2100, 2100, True)])
def test_more_entries_than_are_kept_between_sweeps(real_backend, n, m, symmetric):
    x, y = points(n, 64, radius=3.0), points(m, 64, radius=3.0)
    assert_loss(real_backend, x, y, 0.1, None, ref.textbook_pairwise_dist, symmetric=symmetric)


@pytest.mark.parametrize("radius", [6.0, 10.0])
def test_each_rows_loss_far_out_at_a_low_temperature(pair_backend, clip_features, radius):
    """The logits are near 2000, where float32 has steps of 1e-4."""
    rows = 200 if pair_backend.simulated else 500
    image, text = (ref.expmap0(radius * part[:rows]).float() for part in clip_features)
    options = {"temperature": 0.01, "reduction": "none"}
    wanted = ref.info_nce(image, text, distances=ref.textbook_pairwise_dist, **options)
    assert_relative(pair_backend(lf.info_nce, image, text, **options), wanted, 1e-4, 1e-6)
    if radius <= 6:
        assert_loss(pair_backend, image, text, 0.01, None, ref.textbook_pairwise_dist)


def test_tensor_core_gradients_over_full_size_panels(device_backend):
    """A GPU's own tuning, so each truncating sum is as long as it gets there."""
    centres = points(20, 48, radius=5.0)
    x, y = (ref.geodesic(centres[torch.arange(4200) % 20], points(4200, 48), 0.6) for _ in "xy")
    inputs = [x.float(), y.float(), *torch.tensor([1.0, 0.07])]
    wanted = loss_of(ref.info_nce, symmetric=True, distances=ref.textbook_pairwise_dist)
    fused = loss_of(partial(device_backend, lf.info_nce), symmetric=True)
    assert_gradients(fused, wanted, inputs, grad_output=torch.tensor(65536.0))


def against_the_bound(rows, dim, tail, run):
    """Directions whose small components each add less to a sum of products than it can keep.

    Every `run`th pair of components is large, so that each run of a blocked sum loses its own tail.
    Half of the rows are the negatives of the others, so there is no centre to take out. The angles
    put gaps on both sides of any threshold.
    """
    angle = torch.linspace(0, 1.2, rows // 2, dtype=torch.float64).unsqueeze(-1)
    u = torch.full((rows // 2, dim), tail, dtype=torch.float64)
    runs = len(range(0, dim, run))
    u[:, 0::run], u[:, 1::run] = angle.cos(), angle.sin()
    u = torch.cat([u, -u]) / runs**0.5
    return ref.expmap0(0.4 * F.normalize(u)).float()


# Float32 drops a term below 2^-24 of its sum; tensor cores drop one below 2^-24 or 2^-25, or 2^-23.
@pytest.mark.parametrize("tail", [1.5e-4, 2.2e-4, 3.1e-4])
@pytest.mark.parametrize(
    ("dim", "run"),
    [(512, 512), (512, 16), pytest.param(64, 64, marks=pytest.mark.small), (1024, 64)],
)
def test_inputs_built_against_the_error_bound(pair_backend, tail, dim, run):
    x = against_the_bound(600 if dim == run == 512 else 160, dim, tail, run)
    wanted = ref.pairwise_dist(x[:80], x)
    assert_relative(pair_backend(lf.pairwise_dist, x, x)[:80], wanted, 1e-4)
    assert_relative(pair_backend(lf.pairwise_dist, x[:3], x), wanted[:3], 1e-4)  # a thin product
    squares = pair_backend(lf.pairwise_lorentzian_sqdist, x, x)[:80]
    assert_relative(squares, 4 * (wanted / 2).sinh() ** 2, 2e-4)
    assert_loss(pair_backend, x[:40], x[40::3], 0.07)
