"""The adapters and modules, through the names that their users call."""

import importlib.util
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import lorentzflow as lf
from benchmarks import baselines, meru_baselines, pairs, rows
from benchmarks.cells import LAYOUTS, TEMPERATURE, Function, Inputs, Op, Work
from benchmarks.limits import bare_gemms, plain_pass
from lorentzflow.compat import meru

MERU_ROWS = {"exp_map0": "p", "log_map0": "p", "half_aperture": "p", "oxy_angle": "pp"}
MERU_PAIRS = ("pairwise_inner", "pairwise_dist", "oxy_angle_eval")
# Each method's arguments, as in rows.ARGUMENTS, and its formula.
GEOOPT_ROWS: dict[str, tuple[str, Function]] = {
    **{
        method: (rows.ARGUMENTS[name], getattr(baselines, name))
        for name, method in rows.GEOOPT_NAMES.items()
    },
    # Of these two, geoopt's own ignore the point, and read only the time.
    "inner": ("pvv", baselines.tangent_inner),
    "dist0": ("p", baselines.dist0),
    "expmap0": ("o", lambda u, curv: baselines.expmap0(u[..., 1:], curv)),
    "logmap0": ("p", lambda x, curv: F.pad(baselines.logmap0(x, curv), (1, 0))),
    "transp0": ("po", baselines.transport0),
}
FLOW_MATCHING_ROWS = {
    "expmap": "expmap",
    "logmap": "logmap",
    "projx": "project",
    "proju": "project_tangent",
}


def _meru(name: str, make: Inputs) -> Work:
    on_rows = name in MERU_ROWS
    points = rows.arguments(MERU_ROWS[name], make) if on_rows else pairs.sides(make)
    spaces = [x.detach()[..., 1:] for x in points]
    if name == "exp_map0":
        spaces = [lf.logmap0(points[0].detach())]
    inputs = [*map(make.given, spaces), make.curv]
    symmetric = name == "contrastive_loss"
    if symmetric:
        inputs.append(make.scalar(1 / TEMPERATURE))
    limit = None if on_rows else pairs.gemms(make, 3 + symmetric)
    return Work(getattr(meru, name), getattr(meru_baselines, name), inputs, limit)


def _manifolds(make: Inputs) -> tuple[Any, Any]:
    """Ours and geoopt's, which share one ``k``."""
    import geoopt

    ours, theirs = lf.compat.geoopt.Lorentz(), geoopt.Lorentz()
    k = torch.tensor(1 / make.cell.curv, dtype=make.wide, device=make.device)
    ours.k = theirs.k = torch.nn.Parameter(k, make.cell.learnt)
    return ours, theirs


def _geoopt(name: str, make: Inputs) -> Work:
    ours, theirs = _manifolds(make)
    if name == "cdist":
        plain: Function = baselines.pairwise_dist
        tensors, limit = [*pairs.sides(make)], pairs.gemms(make)
    else:
        letters, plain = GEOOPT_ROWS[name]
        tensors, limit = rows.arguments(letters, make), None

    def method(manifold: Any) -> Function:
        bound = getattr(manifold, name)
        return lambda *inputs: bound(*inputs[:-1])

    def formula(*inputs: Tensor) -> Any:
        return plain(*inputs[:-1], 1 / inputs[-1] if make.cell.learnt else make.cell.curv)

    peers = {"geoopt": method(theirs)} if hasattr(theirs, name) else {}
    return Work(method(ours), formula, [*tensors, ours.k], limit, peers)


def _adam_step(make: Inputs) -> Work:
    import geoopt

    x, v = rows.arguments("pv", make)

    def stepper(manifold: Any) -> Function:
        parameter = geoopt.ManifoldParameter(x.clone(), manifold=manifold)
        parameter.grad = v.clone()
        optimizer = geoopt.optim.RiemannianAdam([parameter], lr=1e-4)

        def step() -> Any:
            optimizer.step()
            return parameter.detach()

        return step

    ours, theirs = map(stepper, _manifolds(make))
    # The point, its gradient and two moments are read, and all but the gradient written.
    limit = plain_pass(4 * x.nbytes, 3 * x.nbytes, make.device)
    return Work(ours, theirs, [], limit, compile_whole=False)


def _flow_matching(method: str, make: Inputs) -> Work:
    name = FLOW_MATCHING_ROWS[method]
    bound = getattr(lf.compat.flow_matching.Lorentz(make.curv), method)
    inputs = [*rows.arguments(rows.ARGUMENTS[name], make), make.curv]
    return Work(lambda *inputs: bound(*inputs[:-1]), getattr(baselines, name), inputs)


def _geodesic_path(make: Inputs) -> Work:
    from flow_matching.path.scheduler import CondOTScheduler

    adapter = lf.compat.flow_matching
    path = adapter.GeodesicProbPath(CondOTScheduler(), adapter.Lorentz(make.curv))

    def ours(x: Tensor, y: Tensor, t: Tensor, curv: Any) -> tuple[Tensor, Tensor]:
        drawn = path.sample(x, y, t)
        return drawn.x_t, drawn.dx_t

    x, y, t = rows.arguments("ppt", make)
    return Work(ours, baselines.geodesic_with_velocity, [x, y, t.detach()[:, 0], make.curv])


def _head(make: Inputs) -> Work:
    """The shape is batch×features×D."""
    batch, width, dim = make.cell.shape
    head = lf.nn.LorentzHead(width, dim).to(make.device, make.dtype)
    head.requires_grad_(make.cell.backward)

    def plain(features: Tensor, curv: Any, weight: Tensor, log_scale: Tensor) -> Tensor:
        return baselines.expmap0(F.linear(features, weight) * log_scale.exp(), curv)

    inputs = [make.given(make.noise(batch, width)), make.curv, *head.parameters()]
    limit = bare_gemms(make, batch, dim, width, 3 if make.cell.backward else 1)
    return Work(lambda features, curv, *_: head(features, curv), plain, inputs, limit)


def _info_nce_module(make: Inputs) -> Work:
    loss = lf.nn.InfoNCELoss(TEMPERATURE, learnable=make.cell.learnt).to(make.device, make.wide)
    x, y = pairs.sides(make)
    target = make.labels(len(y), len(x))
    return Work(
        lambda x, y, curv, _: loss(x, y, target, curv=curv),
        lambda x, y, curv, log: baselines.info_nce(x, y, curv, log.exp(), False, target),
        [x, y, make.curv, loss.temperature.log_value],
        pairs.gemms(make),
    )


def _entailment_module(make: Inputs) -> Work:
    inputs = [*rows.arguments("pp", make), make.curv]
    return Work(
        lf.nn.EntailmentLoss(), lambda *inputs: baselines.entailment_loss(*inputs).mean(), inputs
    )


def _ops() -> dict[str, Op]:
    listed: list[tuple[str, str, Function, str, tuple[str, ...]]] = []
    unbroadcast = rows.layouts("p")
    for name, letters in MERU_ROWS.items():
        listed.append(("meru", name, partial(_meru, name), "rows", rows.layouts(letters)))
    listed += [("meru", name, partial(_meru, name), "pairs", LAYOUTS) for name in MERU_PAIRS]
    listed += [
        ("meru", "contrastive_loss", partial(_meru, "contrastive_loss"), "square", unbroadcast),
        ("nn", "LorentzHead", _head, "pairs", unbroadcast),
        ("nn", "InfoNCELoss", _info_nce_module, "pairs", unbroadcast),
        ("nn", "EntailmentLoss", _entailment_module, "rows", LAYOUTS),
    ]
    if rows.HAS_GEOOPT:
        for name, (letters, _) in GEOOPT_ROWS.items():
            listed.append(("geoopt", name, partial(_geoopt, name), "rows", rows.layouts(letters)))
        listed += [
            ("geoopt", "cdist", partial(_geoopt, "cdist"), "pairs", LAYOUTS),
            ("geoopt", "RiemannianAdam.step", _adam_step, "fixed", unbroadcast),
        ]
    if importlib.util.find_spec("flow_matching"):
        for method, name in FLOW_MATCHING_ROWS.items():
            layouts = rows.layouts(rows.ARGUMENTS[name])
            listed.append(
                ("flow_matching", method, partial(_flow_matching, method), "rows", layouts)
            )
        listed.append(("flow_matching", "path.sample", _geodesic_path, "rows", unbroadcast))
    return {
        f"{way}.{name}": Op(build, family, (way,), layouts)
        for way, name, build, family, layouts in listed
    }


OPS = _ops()
