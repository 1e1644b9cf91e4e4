"""The numbers quoted for Hyperbolic Flow Matching, from our kernels."""

import math

import pytest
import torch

import lorentzflow as lf

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def polar(backend, radius, angles, dtype):
    angles = torch.as_tensor(angles, dtype=torch.float64)
    return backend(lf.expmap0, (radius * torch.stack([angles.cos(), angles.sin()], -1)).to(dtype))


@pytest.mark.parametrize("curv", [1.0, 0.3])
def test_geodesics_have_constant_speed(backend, dtype, curv):
    x0 = backend(lf.expmap0, torch.randn(19, 16, dtype=dtype) / 2, curv)
    x1 = backend(lf.expmap0, torch.randn(19, 16, dtype=dtype) / 8, curv)
    t = torch.linspace(0.05, 1, 19, dtype=dtype)[:, None]
    as_printed = backend(lf.expmap, x0, t * backend(lf.logmap, x0, x1, curv), curv)
    whole = backend(lf.dist, x0, x1, curv)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-12
    for x_t in (as_printed, backend(lf.geodesic, x0, x1, t, curv)):
        share = backend(lf.dist, x0, x_t, curv) / whole
        torch.testing.assert_close(share, t[:, 0], rtol=0, atol=tolerance)


def test_a_circle_of_radius_8_has_186_times_the_room(backend, dtype):
    # Chords of length 0.01 follow the circle; they are all alike, so a short run of them is enough.
    angle = 0.01 / math.sinh(8)
    points = polar(backend, 8, angle * torch.arange(101, dtype=torch.float64), dtype)
    arc = backend(lf.dist, points[:-1], points[1:]).sum().item()
    assert arc / (8 * 100 * angle) == pytest.approx(186.3, abs=0.05)


@pytest.mark.parametrize(("t", "ratio"), [(0.0, 3.536), (0.5, 1.857), (1.0, 1.015)])
def test_radial_paths_lose_their_extra_separation_near_the_origin(backend, dtype, t, ratio):
    starts, ends = (polar(backend, radius, [0.0, 0.3], dtype) for radius in (4, 0.3))
    points = backend(lf.geodesic, starts, ends, t)
    flat = 2 * backend(lf.dist0, points[0]).item() * math.sin(0.15)
    assert backend(lf.dist, points[0], points[1]).item() / flat == pytest.approx(ratio, abs=5e-4)
