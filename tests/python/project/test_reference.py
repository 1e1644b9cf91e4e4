"""The float64 reference against the textbook formulas in 80-digit arithmetic, entry by entry."""

import mpmath as mp
import pytest
import torch

import reference as ref
from samples import DIMS, assert_relative, assert_within, gradients, hard_cases, points

mp.mp.dps = 80
CURV = 0.75


class Textbook:
    def __init__(self, curv):
        self.curv = mp.mpf(curv)

    def point(self, row):
        return [mp.sqrt(1 / self.curv + mp.fdot(row[1:], row[1:])), *row[1:]]

    def tangent(self, x, row):
        return [mp.fdot(x[1:], row[1:]) / x[0], *row[1:]]

    def inner(self, u, v):
        return mp.fdot(u[1:], v[1:]) - u[0] * v[0]

    def mix(self, a, u, b, v):
        return [a * p + b * q for p, q in zip(u, v, strict=True)]

    def dist(self, x, y):
        if x == y:
            return mp.mpf(0)
        return mp.acosh(-self.curv * self.inner(x, y)) / mp.sqrt(self.curv)

    def project_tangent(self, x, f):
        return self.mix(1, f, self.curv * self.inner(x, f), x)

    def expmap(self, x, v):
        n = mp.sqrt(self.curv * abs(self.inner(v, v)))
        return self.mix(mp.cosh(n), x, mp.sinh(n) / n if n else 1, v)

    def logmap(self, x, y):
        delta = mp.sqrt(self.curv) * self.dist(x, y)
        factor = delta / mp.sinh(delta) if delta else 1
        return self.mix(factor, y, -factor * mp.cosh(delta), x)

    def scaled(self, scale, v):
        return [scale * value for value in v]

    def results(self, x, y, v):
        """Every row op on stored rows, by name."""
        ambient, x, y = v, self.point(x), self.point(y)
        v, origin = self.tangent(x, v), self.point([mp.mpf(0)] * len(x))
        log, log0 = self.logmap(x, y), self.logmap(origin, x)
        turn = self.curv * self.inner(y, v) / (1 - self.curv * self.inner(x, y))
        norm = mp.sqrt(self.curv * mp.fdot(x[1:], x[1:]))
        inward = self.logmap(x, origin)
        lengths = mp.sqrt(self.inner(log, log) * self.inner(inward, inward))
        cosine = -self.inner(log, inward) / lengths if lengths else 1
        short = self.scaled(mp.mpf(2) ** -40, self.project_tangent(x, ambient))
        return {
            "project": x,
            "dist": self.dist(x, y),
            "dist0": self.dist(origin, x),
            "tangent_inner": self.inner(v, v),
            "project_tangent": self.project_tangent(x, ambient),
            "expmap": self.expmap(x, v),
            "expmap0": self.expmap(origin, [0, *self.scaled(mp.mpf(2) ** -20, ambient[1:])]),
            "logmap": log,
            "logmap0": log0[1:],
            "geodesic": self.expmap(x, self.scaled(0.25, log)),
            "euler_step": self.expmap(x, short),
            "transport": self.mix(1, v, turn, self.mix(1, x, 1, y)),
            "to_poincare": self.scaled(1 / (1 + mp.sqrt(self.curv) * x[0]), x[1:]),
            "half_aperture": mp.asin(min(1, mp.mpf(0.2) / norm)) if norm else mp.pi / 2,
            "exterior_angle": mp.acos(max(-1, min(1, cosine))),
        }


def exact(row):
    return [mp.mpf(value) for value in row.tolist()]


def to_tensor(rows):
    as_floats = [[float(v) for v in r] if isinstance(r, list) else float(r) for r in rows]
    return torch.tensor(as_floats, dtype=torch.float64)


@pytest.mark.parametrize("dim", DIMS)
def test_row_ops(dim):
    every = {512: 5, 4097: 23}.get(dim, 1)
    x, y, v = (rows[every - 1 :: every] for rows in hard_cases(dim, CURV))
    rows = [Textbook(CURV).results(*map(exact, row)) for row in zip(x, y, v, strict=True)]
    arguments = {
        **dict.fromkeys(["project", "dist0", "logmap0", "to_poincare", "half_aperture"], (x,)),
        **dict.fromkeys(["dist", "logmap", "exterior_angle"], (x, y)),
        **dict.fromkeys(["expmap", "project_tangent"], (x, v)),
        "expmap0": (v[:, 1:] * 2**-20,),
        "tangent_inner": (x, v, v),
        "geodesic": (x, y, 0.25),
        "euler_step": (x, v, 2**-40),
        "transport": (x, y, v),
    }
    assert arguments.keys() == rows[0].keys()
    for name, inputs in arguments.items():
        found, wanted = getattr(ref, name)(*inputs, CURV), to_tensor([row[name] for row in rows])
        if name == "exterior_angle":
            assert_within((found - wanted)[x[:, 1:].any(-1)], 1e-8)
        elif wanted.dim() == 1:
            assert_relative(found, wanted, 1e-8)
        else:
            assert_within(found - wanted, 1e-8 * wanted.norm(dim=-1, keepdim=True))


def test_clip_distances(clip_features):
    x, y = (ref.expmap0(4 * part[:12], CURV).float() for part in clip_features)
    book = Textbook(CURV)
    xs, ys = ([book.point(exact(row)) for row in part] for part in (x, y))
    wanted = to_tensor([[book.dist(p, q) for q in ys] for p in xs])
    assert_relative(ref.pairwise_dist(x, y, CURV), wanted, 1e-12)
    assert_relative(ref.textbook_pairwise_dist(x, y, CURV), wanted, 1e-12)


def test_loss_and_its_gradients():
    x, y = points(3, 2, radius=6.0), points(3, 2, radius=6.0)
    y[0] = x[0] * (1 + 1e-3)
    inputs = [x.double(), y.double(), *torch.tensor([CURV, 0.5], dtype=torch.float64)]

    def loss(values):
        book, temperature = Textbook(values[18]), values[19]
        rows = [book.point(values[k : k + 3]) for k in range(0, 18, 3)]
        logits = [[-book.dist(p, q) / temperature for q in rows[3:]] for p in rows[:3]]
        return sum(mp.log(sum(map(mp.exp, row))) - row[i] for i, row in enumerate(logits)) / 3

    values, step = exact(torch.cat([value.flatten() for value in inputs])), mp.mpf(10) ** -30
    slopes = [
        (loss([v + step * (i == k) for i, v in enumerate(values)]) - loss(values)) / step
        for k in range(len(values))
    ]
    value, found = gradients(
        lambda x, y, k, t: ref.info_nce(x, y, curv=k, temperature=t), inputs, torch.tensor(1.0)
    )
    assert_relative(value, to_tensor([loss(values)])[0], 1e-10)
    assert_relative(torch.cat([g.flatten() for g in found]), to_tensor(slopes), 1e-6, 1e-30)


def test_from_poincare_inverts_to_poincare():
    x = points(9, 5, radius=6.0, curv=CURV, dtype=torch.float64)
    assert_relative(ref.from_poincare(ref.to_poincare(x, CURV), CURV), x, 1e-12)
