"""Geometric identities, on inputs that Hypothesis chooses from a fixed seed."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import lorentzflow as lf

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@st.composite
def scenes(draw):
    """(x, y, z, u, v, curv) in float64: three points, and two tangents at the first."""
    dim, curv = draw(st.integers(1, 20)), draw(st.floats(0.05, 10))
    values = st.lists(st.floats(-1, 1, width=16), min_size=5 * dim, max_size=5 * dim)
    rows = torch.tensor(draw(values), dtype=torch.float64).view(5, dim) / math.sqrt(dim * curv)
    x, y, z = lf.expmap0(rows[:3] * draw(st.floats(0, 5, width=16)), curv)
    u, v = lf.transport(torch.zeros_like(x), x, torch.nn.functional.pad(rows[3:], (1, 0)), curv)
    return x, y, z, u, v, curv


def assert_same_point(a, b, curv):
    assert lf.dist(a, b, curv) < 1e-8


@seeded
@given(scenes())
def test_distance_is_a_metric(scene):
    x, y, z, _, _, curv = scene
    assert_close(lf.dist(x, y, curv), lf.dist(y, x, curv))
    assert lf.dist(x, z, curv) <= lf.dist(x, y, curv) + lf.dist(y, z, curv) + 1e-9
    assert lf.dist(x, x, curv) == 0
    assert_close(lf.dist0(x, curv), lf.dist(torch.zeros_like(x), x, curv))
    rows = torch.stack([x, y, z])
    assert_close(lf.pairwise_dist(rows, rows, curv), lf.dist(rows[:, None], rows, curv))


@seeded
@given(scenes())
def test_exp_and_log_are_inverses(scene):
    x, y, _, v, _, curv = scene
    assert_same_point(lf.expmap(x, lf.logmap(x, y, curv), curv), y, curv)
    assert_close(lf.logmap(x, lf.expmap(x, v, curv), curv), v)
    assert_close(lf.expmap0(lf.logmap0(x, curv), curv), x)
    assert_close(lf.from_poincare(lf.to_poincare(x, curv), curv), x)
    assert_close(lf.sqdist(x, lf.expmap(x, v, curv), curv), lf.tangent_inner(x, v, v, curv))


@seeded
@given(scenes(), st.floats(-0.5, 1.5))
def test_geodesics_have_constant_speed(scene, t):
    x, y, _, _, _, curv = scene
    along = lf.geodesic(x, y, t, curv)
    assert_close(lf.dist(x, along, curv), abs(t) * lf.dist(x, y, curv))
    assert_close(lf.dist(along, y, curv), abs(1 - t) * lf.dist(x, y, curv))


@seeded
@given(scenes())
def test_transport_is_an_isometry(scene):
    x, y, _, u, v, curv = scene
    moved_u, moved_v = lf.transport(x, y, torch.stack([u, v]), curv)
    assert_close(lf.tangent_inner(y, moved_u, moved_v, curv), lf.tangent_inner(x, u, v, curv))
    assert_close(lf.transport(y, x, moved_u, curv), u)
    assert_close(lf.transport(x, y, lf.logmap(x, y, curv), curv), -lf.logmap(y, x, curv))


@seeded
@given(scenes())
def test_results_satisfy_their_constraints(scene):
    x, y, z, _, _, curv = scene
    assert_close(curv * lf.inner(x, x), torch.tensor(-1.0, dtype=x.dtype))
    f = z / (curv * x[0] * z[0])
    tangent = lf.project_tangent(x, f, curv)
    for v in (tangent, lf.logmap(x, y, curv)):
        assert lf.inner(x, v).abs() < 1e-8
    assert_close(lf.project_tangent(x, tangent, curv), tangent)
    assert_close(lf.euler_step(x, f, 0.3, curv), lf.expmap(x, 0.3 * tangent, curv))


@seeded
@given(scenes())
def test_the_law_of_cosines(scene):
    x, y, _, _, _, curv = scene
    a, b, c = (
        math.sqrt(curv) * d for d in (lf.dist0(x, curv), lf.dist(x, y, curv), lf.dist0(y, curv))
    )
    spread = a.sinh() * b.sinh() * lf.exterior_angle(x, y, curv).cos()
    assert_close(c.cosh(), a.cosh() * b.cosh() + spread)


@seeded
@given(scenes())
def test_curvature_is_a_change_of_scale(scene):
    x, y, _, _, _, curv = scene
    root = math.sqrt(curv)
    assert_close(root * lf.dist(x, y, curv), lf.dist(root * x, root * y))
    assert_close(lf.half_aperture(x, curv), lf.half_aperture(root * x))
