"""The accuracy contract of docs/numerics.md for row ops, on every back end and SIMD level."""

import math
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

import lorentzflow as lf
import reference as ref
from op_table import ROW_OPS
from samples import (
    DIMS,
    assert_gradients,
    assert_relative,
    assert_within,
    directions,
    gradients,
    hard_cases,
    points,
    radius_of,
    tangent_norm,
    unit_tangents,
)

every_dim = pytest.mark.parametrize("dim", DIMS)
every_curv = pytest.mark.parametrize("curv", [1.0, 0.1, 4.0])


def along_manifold(found, wanted, curv):
    assert_relative(found[..., 0], ref.project(found, curv)[..., 0], 2e-5)
    return ref.dist(found, wanted, curv) * curv**0.5


def cosh_radius(curv, *ends):
    return torch.stack([radius_of(end, curv) for end in ends]).amax(0).cosh()


@every_dim
@every_curv
def test_distances(row_backend, dim, curv):
    x, y, _ = hard_cases(dim, curv)
    assert_relative(row_backend(lf.dist, x, y, curv), ref.dist(x, y, curv), 1e-5)
    assert_relative(row_backend(lf.sqdist, y, x, curv), ref.sqdist(x, y, curv), 1e-5)
    assert_relative(row_backend(lf.dist0, y, curv), ref.dist0(y, curv), 1e-5)
    assert not row_backend(lf.dist, y, y.clone(), curv).any()
    assert not row_backend(lf.sqdist, y, y.clone(), curv).any()
    found = row_backend(lf.lorentzian_sqdist, x, y, curv)
    assert_relative(found, ref.lorentzian_sqdist(x, y, curv), 2e-5)
    assert not row_backend(lf.lorentzian_sqdist, y, y.clone(), curv).any()


@every_dim
@every_curv
def test_expmap_logmap_and_geodesic(row_backend, dim, curv):
    x, y, v = hard_cases(dim, curv)
    n = tangent_norm(x, v, curv) * curv**0.5
    error = along_manifold(row_backend(lf.expmap, x, v, curv), ref.expmap(x, v, curv), curv)
    assert_within(error, 4e-6 * cosh_radius(curv, x) * n.cosh())

    found, wanted = row_backend(lf.logmap, x, y, curv), ref.logmap(x, y, curv)
    bound = 4e-6 * cosh_radius(curv, x) * tangent_norm(x, wanted, curv)
    assert_within(tangent_norm(x, found - wanted, curv), bound)
    assert_within(ref.inner(ref.project(x, curv), found), 1e-6 * x[:, 0] * found.norm(dim=-1))

    for t in (0.0, 1.0, torch.rand(len(x), 1)):
        found, wanted = row_backend(lf.geodesic, x, y, t, curv), ref.geodesic(x, y, t, curv)
        assert_within(along_manifold(found, wanted, curv), 4e-6 * cosh_radius(curv, x, y))


@every_dim
@every_curv
@pytest.mark.parametrize("limit", [0.0, 0.5, 10.0])
def test_clamped_exp_maps(row_backend, dim, curv, limit):
    x, _, v = hard_cases(dim, curv)
    v[::3] *= 1e4  # these would overflow
    n = (tangent_norm(x, v, curv) * curv**0.5).clamp(max=limit)
    found = row_backend(lf.expmap, x, v, curv, max_length=limit)
    error = along_manifold(found, ref.expmap(x, v, curv, max_length=limit), curv)
    assert_within(error, 4e-6 * cosh_radius(curv, x) * n.cosh())

    u = v[:, 1:]
    found = row_backend(lf.expmap0, u, curv, max_radius=limit)
    assert_relative(found, ref.expmap0(u, curv, max_radius=limit), 4e-6)


@pytest.mark.parametrize("limit", [0.3, 50.0])
def test_a_clamp_gets_a_gradient_and_has_none_along_a_long_vector(row_backend, limit):
    x, v = points(7, 5), 2 * unit_tangents(points(7, 5), 1.0, 0.3).float()

    def clamped(function):
        return lambda x, v, curv, limit: function(x, v, curv, max_length=limit)

    fused = clamped(partial(row_backend, lf.expmap))
    inputs = [x, v, torch.tensor(0.8), torch.tensor(limit)]
    assert_gradients(fused, clamped(ref.expmap), inputs)
    along = (gradients(fused, inputs)[1][1] * v).sum(-1).abs().max()
    assert (along < 1e-5) == (limit < 1)


@pytest.mark.parametrize("scale", [0.0, 0.7, 1.2])
def test_aperture_scale(row_backend, scale):
    x, y = points(50, 3, radius=0.6), points(50, 3)
    fused, exact = (
        partial(f, aperture_scale=scale)
        for f in (partial(row_backend, lf.entailment_loss), ref.entailment_loss)
    )
    assert_relative(fused(x, y), exact(x, y), 1e-4, 1e-6)
    assert_gradients(fused, exact, [x, y, torch.tensor(0.8)])
    x, y = x.bfloat16(), y.bfloat16()
    assert fused(x, y).dtype == torch.float32
    assert_relative(fused(x, y), exact(x, y), 1e-4, 1e-6)


@every_dim
def test_tangent_inner(row_backend, dim):
    x, _, v = hard_cases(dim, 0.5)
    for u in (v, unit_tangents(x, 0.5, -0.5).float()):
        error = row_backend(lf.tangent_inner, x, u, v, 0.5) - ref.tangent_inner(x, u, v, 0.5)
        assert_within(error, 1e-4 * tangent_norm(x, u, 0.5) * tangent_norm(x, v, 0.5))


@every_dim
def test_other_maps(row_backend, dim):
    """The bounds that docs/numerics.md states for them."""
    curv = 2.0
    x, y, v = hard_cases(dim, curv)
    for name in ("project", "logmap0", "to_poincare"):
        assert_relative(row_backend(getattr(lf, name), y, curv), getattr(ref, name)(y, curv), 1e-6)
    assert_relative(row_backend(lf.lift, y[:, 1:], curv), ref.project(y, curv), 1e-6)
    u = ref.logmap0(y, curv).float()
    assert_relative(row_backend(lf.expmap0, u, curv), ref.expmap0(u, curv), 4e-6)
    p = ref.to_poincare(y, curv).float()
    bound = 1e-6 * cosh_radius(curv, y).unsqueeze(-1)
    assert_relative(row_backend(lf.from_poincare, p, curv), ref.from_poincare(p, curv), bound)

    error = row_backend(lf.transport, x, y, v, curv) - ref.transport(x, y, v, curv)
    bound = 4e-6 * cosh_radius(curv, x, y) * tangent_norm(x, v, curv)
    assert_within(tangent_norm(y, error, curv), bound)

    f = torch.randn_like(x)
    size = f.norm(dim=-1) * cosh_radius(curv, x)
    error = row_backend(lf.project_tangent, x, f, curv) - ref.project_tangent(x, f, curv)
    assert_within(error.norm(dim=-1), 1e-6 * size * cosh_radius(curv, x))
    assert_within(row_backend(lf.inner, x, f) - ref.inner(x, f), 1e-6 * size)

    step = (0.5 / size).unsqueeze(-1).float()
    found, wanted = row_backend(lf.euler_step, x, f, step, curv), ref.euler_step(x, f, step, curv)
    assert_within(along_manifold(found, wanted, curv), 4e-6 * cosh_radius(curv, x))


@every_dim
@every_curv
def test_angles(row_backend, dim, curv):
    x, y, _ = hard_cases(dim, curv)
    x, y = (rows[x[:, 1:].any(-1)] for rows in (x, y))
    # Where the child is nearly on the parent's ray, the contract is 1e-5 rad; it holds everywhere.
    assert_within(row_backend(lf.exterior_angle, x, y, curv) - ref.exterior_angle(x, y, curv), 1e-5)
    assert_relative(row_backend(lf.half_aperture, y, curv), ref.half_aperture(y, curv), 1e-5)
    found = row_backend(lf.entailment_loss, x, y, curv)
    assert_relative(found, ref.entailment_loss(x, y, curv), 1e-4, 1e-6)


@pytest.mark.parametrize("dim", [17, 40, 64])
def test_the_contract_holds_for_transposed_rows(host_backend, dim):
    """At these widths, their sums are taken in another order."""

    def by_columns(op, *inputs):
        return op(*(x.mT.contiguous().mT if getattr(x, "ndim", 0) == 2 else x for x in inputs))

    test_expmap_logmap_and_geodesic(by_columns, dim, 1.0)
    test_other_maps(by_columns, dim)
    for name in ("dist", "logmap", "transport"):
        test_gradients_at_hard_cases(by_columns, name, dim)
    for op in ROW_OPS:
        test_values_and_gradients(by_columns, op, dim)


@pytest.mark.parametrize("dim", [2, 33, 512])
@pytest.mark.parametrize(
    "name", ["dist", "sqdist", "lorentzian_sqdist", "expmap", "logmap", "geodesic", "transport"]
)
def test_gradients_at_hard_cases(row_backend, name, dim):
    x, y, v = hard_cases(dim, 1.0, max_radius=6.0)
    middle = {"expmap": [v], "geodesic": [y, torch.rand(len(x), 1)], "transport": [y, v]}
    inputs = [x, *middle.get(name, [y]), torch.tensor(1.0)]
    by_row = name in ("dist", "sqdist", "expmap", "logmap")
    assert_gradients(
        partial(row_backend, getattr(lf, name)), getattr(ref, name), inputs, by_row=by_row
    )


def assert_tangents(backend, fused, reference, inputs, bound):
    """Along every input at once, and along each alone."""
    tangents = [torch.randn_like(value) for value in inputs]

    def jvp(function, values, moved):
        with forward_ad.dual_level():
            duals = [
                forward_ad.make_dual(value, tangents[k].to(value)) if k in moved else value
                for k, value in enumerate(values)
            ]
            return forward_ad.unpack_dual(function(*duals)).tangent

    for moved in (range(len(inputs)), *([k] for k in range(len(inputs)))):
        found = jvp(partial(backend, fused), inputs, moved)
        wanted = jvp(reference, [value.double() for value in inputs], moved)
        assert_within((found - wanted).norm(), bound * wanted.norm())


@pytest.mark.parametrize("dim", [2, 33, 512])
@pytest.mark.parametrize(
    "name", ["dist", "sqdist", "lorentzian_sqdist", "expmap", "logmap", "geodesic", "transport"]
)
def test_tangents_at_hard_cases(row_backend, name, dim):
    x, y, v = hard_cases(dim, 1.0, max_radius=6.0)
    middle = {"expmap": [v], "geodesic": [y, torch.rand(len(x), 1)], "transport": [y, v]}
    inputs = [x, *middle.get(name, [y]), torch.tensor(1.0)]
    assert_tangents(row_backend, getattr(lf, name), getattr(ref, name), inputs, 1e-3)


@pytest.mark.small
@pytest.mark.parametrize("dim", [3, 33, 4097])
@pytest.mark.parametrize("op", ROW_OPS, ids=repr)
def test_tangents(row_backend, op, dim):
    for dtype, bound in ((torch.float32, 1e-3), (torch.float64, 1e-10)):
        assert_tangents(row_backend, op.fused, op.reference, op.inputs((19,), dim, dtype), bound)


@pytest.mark.small
@pytest.mark.parametrize("dim", [1, 3, 33, 600, 4097])
@pytest.mark.parametrize("op", ROW_OPS, ids=repr)
def test_values_and_gradients(row_backend, op, dim):
    dim = max(dim, op.min_dim)
    for dtype, bound in ((torch.float32, 1e-3), (torch.float64, 1e-10)):
        inputs = op.inputs((19,), dim, dtype)
        found, wanted = row_backend(op.fused, *inputs), op.reference(*inputs)
        assert found.dtype == dtype
        assert_relative(found, wanted, bound / 100, bound / 100 * wanted.abs().max().item())
        assert_gradients(partial(row_backend, op.fused), op.reference, inputs, bound)


@pytest.mark.parametrize(("radius", "gap"), [(1e-3, 1e-3), (0.03, 0.01), (6.0, 1e-3), (6.0, 1.0)])
def test_curvature_gradient_where_it_nearly_cancels(row_backend, radius, gap):
    x = ref.expmap0(radius * directions(8, 33)).float()
    y = ref.expmap(x, gap * unit_tangents(x, 1.0, 0.1)).float()
    assert_gradients(
        lambda k: row_backend(lf.dist, x, y, k), lambda k: ref.dist(x, y, k), [torch.tensor(1.0)]
    )


@pytest.mark.parametrize("op", ROW_OPS, ids=repr)
def test_singular_inputs_have_finite_gradients(row_backend, op):
    """The origin, x = y, v = 0, a collinear child and a saturated cone."""
    inputs = op.inputs((6,), 4)
    rows = [value for value in inputs if value.dim() == 2 and value.size(-1) > 1]
    for value in rows:
        value[0] = 0
    rows[0][1] = 0
    rows[-1][2] = 0
    rows[0][3] *= 1e-3
    if op.arguments.startswith("pp"):
        rows[1][4] = rows[0][4]
        rows[1][5] = 2 * rows[0][5]
    result, found = gradients(partial(row_backend, op.fused), inputs)
    assert result.isfinite().all()
    assert all(gradient.isfinite().all() for gradient in found)


def test_smooth_ops_have_the_right_gradient_at_singular_inputs(row_backend):
    x = points(4, 5)
    x[0] = 0
    grad_output = torch.nn.functional.pad(torch.randn(4, 5), (1, 0))
    _, (_, of_v) = gradients(partial(row_backend, lf.expmap), [x, torch.zeros_like(x)], grad_output)
    _, (of_x, of_y) = gradients(partial(row_backend, lf.logmap), [x, x], grad_output)
    for found in (of_v, of_y, -of_x):
        torch.testing.assert_close(found, grad_output)
    assert not any(g.any() for g in gradients(partial(row_backend, lf.dist), [x, x])[1])


def test_angle_is_zero_where_it_has_no_direction(row_backend):
    x = points(3, 5)
    assert not row_backend(lf.exterior_angle, x, x).any()
    assert not row_backend(lf.entailment_loss, torch.zeros(6), x).any()
    assert_within(row_backend(lf.half_aperture, torch.zeros(6)) - math.pi / 2, 1e-6)


@pytest.mark.parametrize("dim", [1, 2, 512])
def test_finite_to_radius_20(row_backend, dim):
    x, y = (ref.expmap0(20 * directions(40, dim)).float() for _ in range(2))
    y[:10] = x[:10] * torch.linspace(0.5, 1, 10).unsqueeze(-1)
    assert_relative(row_backend(lf.dist, x, y), ref.dist(x, y), 1e-3)
    v = row_backend(lf.logmap, x, y)
    for result in (
        v,
        row_backend(lf.geodesic, x, y, 0.5),
        row_backend(lf.transport, x, y, v),
        row_backend(lf.tangent_inner, x, v, v),
        row_backend(lf.entailment_loss, x, y),
        row_backend(lf.logmap0, x),
        row_backend(lf.expmap, x, x * 1e-9),
    ):
        assert result.isfinite().all()


def test_clip_features(row_backend, clip_features):
    for radius in (1.0, 6.0, 10.0):
        image, text = (ref.expmap0(radius * part).float() for part in clip_features[:, :100])
        assert_relative(row_backend(lf.dist, image, text), ref.dist(image, text), 1e-5)
        found, wanted = row_backend(lf.geodesic, image, text, 0.3), ref.geodesic(image, text, 0.3)
        assert_within(along_manifold(found, wanted, 1.0), 4e-6 * math.cosh(radius))
        found, wanted = row_backend(lf.logmap, image, text), ref.logmap(image, text)
        bound = 4e-6 * math.cosh(radius) * tangent_norm(image, wanted, 1.0)
        assert_within(tangent_norm(image, found - wanted, 1.0), bound)


def assert_curvature_gradient(backend, name, *rows, curv=1.0):
    """Row by row, since in a batch the larger terms would hide the others' errors."""
    for row in zip(*rows, strict=True):
        assert_gradients(
            partial(backend, getattr(lf, name), *row),
            partial(getattr(ref, name), *(part.double() for part in row)),
            [torch.tensor(curv)],
        )


@pytest.mark.parametrize("outward", [1.0, -1.0])
@pytest.mark.parametrize("name", ["expmap", "logmap", "geodesic", "transport"])
def test_curvature_gradient_along_a_ray(row_backend, name, outward):
    x = ref.expmap0(6 * directions(10, 512)).float()
    v = (0.5 * unit_tangents(x, 1.0, outward)).float()
    y = ref.expmap(x, v).float()
    others = {"expmap": [v], "geodesic": [y, torch.rand(10, 1)], "transport": [y, v]}
    assert_curvature_gradient(row_backend, name, x, *others.get(name, [y]))


@pytest.mark.parametrize("t", [0.0, 1e-4, 0.02, 0.5, 0.9999, 1.0])
def test_curvature_gradient_of_a_geodesic_across_the_origin(row_backend, t):
    u = directions(10, 512)
    away = torch.nn.functional.normalize(u + torch.linspace(0, 1, 10)[:, None] * u.roll(1, 0))
    x, y = ref.expmap0(6 * u).float(), ref.expmap0(-6 * away).float()
    assert_curvature_gradient(row_backend, "geodesic", x, y, torch.full((10, 1), t))


@pytest.mark.parametrize("name", ["dist", "sqdist", "logmap"])
def test_curvature_gradient_far_out_in_a_nearly_flat_space(row_backend, name):
    x, y = ref.expmap0(19e6 * directions(2, 3, 8), 1e-12).float()
    assert_curvature_gradient(row_backend, name, x, y, curv=1e-12)
