"""The pair ops and the rollout. A shape is N×M×D."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import lorentzflow as lf
from benchmarks import baselines, keops
from benchmarks.cells import LAYOUTS, TEMPERATURE, Function, Inputs, Op, Scalar, Work
from benchmarks.harness import Run, compiled
from benchmarks.limits import bare_gemms, in_turn

NEIGHBOURS = 10
MOVES = 10
ROWS_AN_ID = 5  # as COCO has captions for an image
# Random points are 3.3 apart, so a negative's logit is near -10, where SigLIP starts it.
BIAS = 37.0
# How many, and the cosine between two rows of one.
CLUSTERS = {"classes": (10, 0.85), "tight clusters": (3, 0.98), "many tight clusters": (30, 0.99)}


def sides(make: Inputs) -> tuple[Tensor, Tensor]:
    """The broadcast layout splits ``x`` into batches, which share ``y``."""
    n, m, dim = make.cell.shape
    x = make.points(n, dim)
    if make.cell.layout == "broadcast":
        x = x.unflatten(0, (max(count for count in range(1, 9) if n % count == 0), -1))
    return make.given(x), make.given(make.points(m, dim))


def gemms(make: Inputs, with_backward: int = 3) -> Run:
    n, m, dim = make.cell.shape
    return bare_gemms(make, n, m, dim, with_backward if make.cell.backward else 1)


def our_loss(
    x: Tensor,
    y: Tensor,
    curv: Scalar,
    temperature: Scalar,
    symmetric: bool,
    target: Tensor | None = None,
    **options: Any,
) -> Tensor:
    return lf.info_nce(
        x, y, target, curv=curv, temperature=temperature, symmetric=symmetric, **options
    )


def _pairwise(name: str, make: Inputs) -> Work:
    return Work(getattr(lf, name), getattr(baselines, name), [*sides(make), make.curv], gemms(make))


def _info_nce(make: Inputs, symmetric: bool = False, **options: Any) -> Work:
    x, y = sides(make)
    target = None if x.shape == y.shape else make.labels(len(y), *x.shape[:-1])
    return Work(
        partial(our_loss, **options),
        partial(baselines.info_nce, **options),
        [x, y, make.curv, make.scalar(TEMPERATURE), symmetric, target],
        gemms(make, 4 if symmetric or options else 3),
        {} if options else keops.peer(keops.info_nce, make),
    )


def _awkward(kind: str, make: Inputs) -> Work:
    """The limit here is our own time on a random batch."""
    n, _, dim = make.cell.shape
    if kind == "duplicates":
        points = make.points(8, dim)[make.labels(8, 2 * n)]
    elif kind in CLUSTERS:
        count, cosine = CLUSTERS[kind]
        centres = F.normalize(make.noise(count, dim))[make.labels(count, n).repeat(2)]
        noise = (1 / cosine - 1) ** 0.5 * F.normalize(make.noise(2 * n, dim))
        points = lf.expmap0(2 * F.normalize(centres + noise), make.cell.curv)
    else:
        noise = 5e-4 * F.normalize(make.noise(2 * n, dim))
        direction = F.normalize(F.normalize(make.noise(1, dim)) + noise)
        points = lf.expmap0(direction * (1 + make.uniform(2 * n, 1)), make.cell.curv)
    ordinary = _info_nce(make, symmetric=True)

    def limit() -> object:
        return torch.autograd.grad(our_loss(*ordinary.inputs), ordinary.inputs[:2])

    inputs = [*map(make.given, points.chunk(2)), *ordinary.inputs[2:]]
    return replace(ordinary, inputs=inputs, limit=limit, peers={})


def _plain_loss(make: Inputs, inputs: list[Any], symmetric: bool) -> Run:
    """A limit: our own ``info_nce`` of the same points and scalars, with no ids."""
    learnt = [value for value in inputs[:4] if isinstance(value, Tensor) and value.requires_grad]

    def run() -> object:
        x, y, curv, temperature = inputs[:4]
        loss = our_loss(x, y, curv, temperature, symmetric)
        return torch.autograd.grad(loss, learnt) if make.cell.backward else loss

    return run


def _with_ids(name: str, plain: Function, make: Inputs, symmetric: bool) -> Work:
    """The ids are in no order, as in a shuffled batch."""
    ids = torch.randperm(make.cell.shape[0], device=make.device) // ROWS_AN_ID
    inputs = [*sides(make), make.curv, make.scalar(TEMPERATURE), ids, ids]

    def ours(x: Tensor, y: Tensor, curv: Scalar, temperature: Scalar, *ids: Tensor) -> Tensor:
        options: dict[str, Any] = {name: ids}
        return our_loss(x, y, curv, temperature, symmetric, **options)

    return Work(ours, plain, inputs, _plain_loss(make, inputs, symmetric))


def _sigmoid_loss(make: Inputs) -> Work:
    def ours(x: Tensor, y: Tensor, curv: Scalar, temperature: Scalar, bias: Scalar) -> Tensor:
        return lf.sigmoid_loss(x, y, curv=curv, temperature=temperature, bias=bias)

    inputs = [*sides(make), make.curv, make.scalar(TEMPERATURE), make.scalar(BIAS)]
    return Work(ours, baselines.sigmoid_loss, inputs, _plain_loss(make, inputs, False))


def _nearest(make: Inputs) -> Work:
    n, m, _ = make.cell.shape
    # The best chunk depends on the caches and the allocator, so two compete.
    entries = (2**27, 2**29) if make.device.type == "cuda" else (2**22, 2**25)
    small, large = (min(n, max(64, count // m)) for count in entries)
    peers = keops.peer(keops.nearest, make)
    if large > small:
        peers[f"chunks of {large}"] = partial(baselines.nearest, chunk=large)
    return Work(
        lambda *inputs: lf.nearest(*inputs).values,
        partial(baselines.nearest, chunk=small),
        [*sides(make), min(NEIGHBOURS, m), make.curv],
        gemms(make, 1),
        peers,
        compile_whole=False,
    )


def _diameter(make: Inputs) -> Work:
    inputs, peers = [sides(make)[0], make.curv], keops.peer(keops.diameter, make)
    return Work(lf.diameter, baselines.diameter, inputs, gemms(make, 1), peers)


def _rollout(make: Inputs) -> Work:
    """A field that costs nothing, with a radius that stops no row."""
    x0, prototypes = sides(make)
    f = make.given(make.noise(*x0.shape) * 0.02 / x0.size(-1) ** 0.5)

    def ours(x0: Tensor, f: Tensor, prototypes: Tensor, curv: float) -> Tensor:
        return lf.rollout(lambda x, t: f, x0, prototypes, steps=MOVES, curv=curv, radius=0.0).scores

    def plain(x0: Tensor, f: Tensor, prototypes: Tensor, curv: float, **step: Any) -> Tensor:
        return baselines.rollout(lambda x, t: f, x0, prototypes, MOVES, 0.0, curv, **step).scores

    return Work(
        ours,
        plain,
        [x0, f, prototypes, make.curv],
        in_turn(*[gemms(make)] * (MOVES + 1)),
        {"compiled": partial(plain, advance=compiled(baselines.rollout_step))},
        compile_whole=False,
    )


OPS = {
    **{
        name: Op(partial(_pairwise, name), "pairs", layouts=LAYOUTS)
        for name in ("pairwise_dist", "pairwise_lorentzian_sqdist")
    },
    "info_nce": Op(_info_nce, "pairs", layouts=LAYOUTS),
    "symmetric info_nce": Op(partial(_info_nce, symmetric=True), "square"),
    "unreduced, smoothed info_nce": Op(
        partial(_info_nce, reduction="none", label_smoothing=0.1), "pairs", layouts=LAYOUTS
    ),
    "info_nce with positives": Op(
        partial(_with_ids, "positives", baselines.info_nce_with_positives, symmetric=True), "square"
    ),
    "info_nce with exclude": Op(
        partial(_with_ids, "exclude", baselines.info_nce_with_exclude, symmetric=False), "square"
    ),
    "sigmoid_loss": Op(_sigmoid_loss, "square"),
    "info_nce on duplicates": Op(partial(_awkward, "duplicates"), "fixed"),
    "info_nce on a collapsed batch": Op(partial(_awkward, "collapsed"), "fixed"),
    **{f"info_nce on {kind}": Op(partial(_awkward, kind), "fixed") for kind in CLUSTERS},
    "nearest": Op(_nearest, "pairs", layouts=LAYOUTS),
    "diameter": Op(_diameter, "square"),
    "rollout": Op(_rollout, "pairs", has_backward=False),
}
