"""For every op, a function from a Draw to a valid call and its float64 reference."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import lorentzflow as lf
import reference as ref
from flow_reference import expected_joints, expected_stats, expected_step, tracked
from lorentzflow import compat, flow, hfm, motion
from op_table import ROW_OPS
from samples import lift


@dataclass
class Call:
    """Both functions take `inputs`, and return a tensor or a tuple of them."""

    fused: Callable
    reference: Callable
    inputs: list
    at_least_float32: bool = False
    differentiable: bool = True
    # Results are compared while a row is at most this many times its usual size.
    largest: float = 1e7
    # If so, the second result is (rows, ...), and each row of the others may jump with it.
    takes_decisions: bool = False
    # Unless set, a half result or gradient must be the float32 one, rounded once.
    rounds_on_the_way: bool = False


def row_call(fused, reference, kinds, draw, **traits):
    batch = draw.batch()
    rows, dim = draw.sizes(0, 1)
    lead = [*batch, rows]
    draw.shuffle(lead)

    def argument(kind):
        if kind == "k":
            return draw.scalar(draw.curv)
        return draw.per_row(lead) if kind == "t" else draw.rows(kind, draw.part_of(lead), dim)

    return Call(fused, reference, [argument(kind) for kind in kinds], **traits)


def table_call(op, draw):
    call = row_call(op.fused, op.reference, op.arguments, draw, at_least_float32="loss" in op.name)
    if op.name in ("expmap", "euler_step"):
        call.largest = 8  # the contract's bound grows with cosh of the step's length
    return call


def pair_inputs(draw, kind="p", fewest=0, square=False):
    batch = draw.batch()
    n, m, dim = draw.sizes(0, fewest, 1)
    sides = [min(n, m)] * 2 if square else [n, m]
    x, y = (draw.rows(kind, [*draw.part_of(batch), rows], dim) for rows in sides)
    return [x, y, draw.scalar(draw.curv)]


def pair_call(fused, reference, kind, draw):
    return Call(fused, reference, pair_inputs(draw, kind))


def nearest(draw):
    inputs = pair_inputs(draw)
    rows = inputs[1].size(-2)
    k = min(rows, draw.choice([0, 1, 1, 2, 5, 33, rows]))

    def reference(x, y, curv):
        return ref.pairwise_dist(x, y, curv).sort(stable=True).values[..., :k]

    return Call(lambda x, y, curv: lf.nearest(x, y, k, curv).values, reference, inputs)


def nearest_indices(draw):
    """As the distances of the rows that they name, so that a near tie may go either way."""
    call = nearest(draw)
    k = call.reference(*call.inputs).size(-1)

    def fused(x, y, curv):
        values, indices = lf.nearest(x, y, k, curv)
        return ref.pairwise_dist(x, y, curv).gather(-1, indices).to(values.dtype)

    return Call(fused, call.reference, call.inputs, differentiable=False)


def diameter(draw):
    batch = draw.batch()
    *rows, dim = draw.sizes(1, 1, 1)
    inputs = [draw.rows("p", [*batch, min(rows)], dim, len(batch)), draw.scalar(draw.curv)]
    # Distances that round to one half value tie, and share the gradient.
    return Call(lf.diameter, ref.diameter, inputs, differentiable=inputs[0].itemsize >= 4)


def info_nce(draw):
    form = draw.choice(["labels", "labels", "diagonal", "symmetric"])
    x, y, curv = pair_inputs(draw, fewest=1, square=form == "symmetric")
    options = {
        "reduction": draw.choice(["mean", "sum", "none"]),
        "label_smoothing": draw.choice([0.0, 0.0, 0.2]),
        "symmetric": form == "symmetric",
    }
    if y.size(-2) == 0:
        options["label_smoothing"] = 0.0  # cross_entropy divides it by the number of classes
    target = None
    if form == "diagonal":
        x = x[..., : y.size(-2), :]
    elif form == "labels":
        options["ignore_index"] = draw.choice([-1, -100, 0])
        target = draw.integers(-(options["ignore_index"] == -1), y.size(-2), x.shape[:-1])

    def loss(module, x, y, curv, temperature, target=None):
        if module is ref and target is not None:
            target = target.long()
        return module.info_nce(x, y, target, curv=curv, temperature=temperature, **options)

    inputs = [x, y, curv, draw.scalar(draw.uniform(0.07, 1)), target]
    return Call(partial(loss, lf), partial(loss, ref), inputs, at_least_float32=True)


def matching_loss(name, draw):
    x, y, curv = pair_inputs(draw, fewest=1)
    lead = list(torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]))
    scalars = {"curv": curv, "temperature": draw.scalar(draw.uniform(0.07, 1))}
    if name == "sigmoid_loss":
        scalars["bias"] = draw.scalar(draw.uniform(-5, 5))
        id_names, options = draw.choice([[], ["positives"]]), {}
    else:
        id_names = draw.choice([["positives"], ["exclude"], ["positives", "exclude"]])
        options = {"label_smoothing": draw.choice([0.0, 0.0, 0.2]), "symmetric": draw.chance(0.5)}
        unreduced = [] if options["symmetric"] and "positives" in id_names else ["none"]
        options["reduction"] = draw.choice(["mean", "sum", *unreduced])
    if "positives" not in id_names:
        x = x[..., : y.size(-2), :]
    ids = []
    for _ in id_names:
        count = draw.choice([2, 5, 50])
        ids += [draw.integers(-1, count, [*draw.part_of(lead), side.size(-2)]) for side in (x, y)]

    def loss(module, x, y, *values):
        named, given = dict(zip(scalars, values, strict=False)), values[len(scalars) :]
        pairs = {key: given[2 * k : 2 * k + 2] for k, key in enumerate(id_names)}
        return getattr(module, name)(x, y, **named, **pairs, **options)

    inputs = [x, y, *scalars.values(), *ids]
    return Call(partial(loss, lf), partial(loss, ref), inputs, at_least_float32=True)


def hfm_call(draw, name, inputs, names, rows, classes):
    weight = draw.choice([0.0, 0.1, 2.0])
    inputs += [draw.scalar(draw.curv), draw.scalar(draw.uniform(0.07, 1))]
    inputs += [draw.integers(0, classes, [rows])]

    def losses(module, *values):
        options = dict(zip([*names, "curv", "temperature", "target"], values, strict=True))
        if module is ref:
            options["target"] = options["target"].long()
        return tuple(getattr(module, name)(**options, weight=weight))

    return Call(
        partial(losses, hfm), partial(losses, ref), inputs, at_least_float32=True, largest=8
    )


def flow_loss(draw):
    rows, classes, dim = draw.sizes(0, 1, 1)
    inputs = [draw.rows(kind, [rows], dim) for kind in "pvp"]
    inputs += [draw.rows("p", [classes], dim), draw.per_row([rows], 0.5)]
    names = ["x", "f", "x_next", "prototypes", "step"]
    return hfm_call(draw, "flow_loss", inputs, names, rows, classes)


def alignment_loss(draw):
    rows, classes, dim = draw.sizes(0, 1, 1)
    inputs = [draw.rows("s", [count], dim) for count in (rows, classes)]
    inputs += [draw.scalar(draw.uniform(0.5, 4)) for _ in range(2)]
    names = ["features", "prototypes", "image_scale", "text_scale"]
    return hfm_call(draw, "alignment_loss", inputs, names, rows, classes)


def rollout(draw):
    rows, own = draw.choice([1, 2, 3, 5, 9, 17]), draw.chance(0.25)
    draw.work /= rows
    classes, dim = draw.sizes(1, 1)
    options = {"steps": draw.randint(0, 3), "step": draw.uniform(0.05, 0.2)}
    options["radius"] = draw.choice([0.0, draw.uniform(0.2, 1.5) / draw.curv**0.5])
    if classes**2 * dim < draw.work and draw.chance(0.5):
        options["radius"] = None
    compact, pull = draw.chance(0.3), draw.rows("v", [], dim)
    pull = pull.float() if pull.itemsize > 4 else pull  # so that it promotes nothing

    def field(x, t):
        return torch.where(t > 0, pull.to(x.device), -pull.to(x.device))

    def fused(x0, prototypes, curv):
        found = lf.rollout(field, x0, prototypes, curv=curv, compact=compact, **options)
        chosen = found.scores.gather(-1, found.prediction.clamp(min=0)[:, None])
        return found.state, found.scores, chosen, found.steps[:, None], found.diverged[:, None]

    def reference(x0, prototypes, curv):
        groups = zip(x0[:, None], prototypes, strict=True) if own else [(x0, prototypes)]
        parts = [ref.rollout(field, x, y, curv=curv, **options) for x, y in groups]
        state, _, steps, scores, diverged = map(torch.cat, zip(*parts, strict=True))
        return state, scores, scores.amin(-1, True), steps[:, None], diverged[:, None]

    inputs = [draw.rows("p", [rows], dim), draw.rows("p", [rows] * own + [classes], dim, int(own))]
    return Call(
        fused,
        reference,
        [*inputs, draw.scalar(draw.curv)],
        differentiable=False,
        takes_decisions=True,
    )


def meru_contrastive_loss(draw):
    def reference(x, y, curv, scale):
        return ref.info_nce(lift(x), lift(y), curv=curv, temperature=1 / scale, symmetric=True)

    inputs = [*pair_inputs(draw, "x", 1, square=True), draw.choice([3.0, torch.tensor(8.0)])]
    return Call(compat.meru.contrastive_loss, reference, inputs, at_least_float32=True)


def lifted(reference):
    """For MERU's layout."""
    return lambda *inputs: reference(*map(lift, inputs[:-1]), inputs[-1])


def all_products(x, y, curv):
    return ref.inner(ref.project(x, curv).unsqueeze(-2), ref.project(y, curv).unsqueeze(-3))


def clamped_expmap0(u, curv):
    radius = curv**0.5 * u.norm(dim=-1, keepdim=True)
    return ref.expmap0(u / (radius / math.asinh(2**15)).clamp(min=1), curv)[..., 1:]


def geoopt_call(method, reference, kinds, draw, before=(), **traits):
    pytest.importorskip("lorentzflow.compat.geoopt", exc_type=ImportError)

    def fused(*rows):
        manifold = compat.geoopt.Lorentz(torch.tensor(1 / draw.curv, dtype=torch.float64))
        return getattr(manifold.to(rows[0].device), method)(*before, *rows)

    return row_call(fused, partial(reference, curv=draw.curv), kinds, draw, **traits)


def geodesic_path(draw):
    schedulers = pytest.importorskip("flow_matching.path.scheduler")

    def fused(x, y, t, curv):
        manifold = compat.flow_matching.Lorentz(curv)
        path = compat.flow_matching.GeodesicProbPath(schedulers.CondOTScheduler(), manifold)
        found = path.sample(x, y, t)
        return found.x_t, found.dx_t

    def reference(x, y, t, curv):
        now = ref.geodesic(x, y, t[:, None], curv)
        return now, ref.logmap(now, y, curv) - ref.logmap(now, x, curv)

    rows, dim = draw.sizes(0, 1)
    inputs = [draw.rows("p", [rows], dim) for _ in range(2)]
    inputs += [draw.tensor(torch.rand(rows)), draw.scalar(draw.curv)]
    return Call(fused, reference, inputs, rounds_on_the_way=True)


def guided_step(draw):
    rescale = draw.choice([0.0, draw.scalar(draw.random())])
    inner = [max(n, 1) for n in draw.batch()]
    batch, size = draw.sizes(1, 1 if isinstance(rescale, float) and rescale == 0 else 7)
    inputs = [draw.normal(batch, *inner, size, repeatable=1) for _ in range(3)]
    inputs += [draw.per_row([batch]), draw.per_row([batch], 4), rescale]
    return Call(flow.guided_step, expected_step, inputs)


def sample(draw):
    """Velocities that grow with time alone, which Heun's method integrates exactly."""
    batch, size = draw.sizes(0, 1)
    steps, schedule = draw.randint(1, 4), draw.choice(flow.SCHEDULES)

    def fused(z, cond, uncond, guidance):
        def field(velocity):
            return lambda z, t: velocity * (1 + t[:, None])

        options = {"steps": steps, "schedule": schedule, "method": "heun", "enable_grad": True}
        return flow.sample(field(cond), z, uncond=field(uncond), guidance=guidance, **options).state

    def reference(z, cond, uncond, guidance):
        return z + 1.5 * (uncond + guidance * (cond - uncond))

    draw.dtypes = [draw.choice([torch.float16, torch.bfloat16, torch.float32])]  # t is float32
    inputs = [draw.normal(batch, size, repeatable=2) for _ in range(3)]
    return Call(fused, reference, [*inputs, draw.per_row([batch], 4)], rounds_on_the_way=True)


def lengths_of(draw, batch, frames):
    return draw.integers(1, frames + 1, batch) if draw.chance(0.5) else None


def path_stats(measure, draw):
    count, batch, width = draw.randint(3, 10), draw.randint(1, 4), draw.choice([3, 4])
    draw.work /= count * batch * width
    frames, joints = draw.sizes(1, 1)
    norm = draw.choice(["euclidean", "rms"])

    def reference(states, lengths):
        clips = []
        for k, n in enumerate([frames] * batch if lengths is None else lengths.tolist()):
            scale = (n * joints) ** 0.5 if norm == "rms" else 1
            clips.append(torch.cat(expected_stats(states[:, k : k + 1, :n] / scale)[:5]))
        return torch.stack(clips)

    def fused(states, lengths):
        return torch.stack(measure(states, lengths, norm=norm)[:5], -1)

    inputs = [draw.normal(count, batch, frames, joints, width), lengths_of(draw, [batch], frames)]
    return Call(fused, reference, inputs, at_least_float32=True, differentiable=False)


def recover_from_ric(draw):
    batch, joints = draw.batch(), draw.choice([1, 2, 3, 5, 6, 7, 11, 12, 22, 52])
    features = 1 + 3 * joints + draw.choice([0, 0, 1, 17])
    draw.work /= features
    inputs = [draw.normal(*batch, *draw.sizes(0), features, scale=0.1, repeatable=len(batch) + 1)]
    if draw.chance(0.5):
        inputs += [draw.normal(features, scale=0.1), draw.normal(features)]

    def fused(data, mean=None, std=None):
        return motion.recover_from_ric(data, joints, mean=mean, std=std).flatten(-2)

    def reference(data, mean=0, std=1):
        return expected_joints(data * std + mean, joints).flatten(-2)

    return Call(fused, reference, inputs)


def joint_error(error, power, draw):
    batch = draw.batch()
    draw.work /= 3
    frames, joints = draw.sizes(1, 1)

    def reference(a, b, lengths):
        lengths = torch.tensor(frames) if lengths is None else lengths
        valid = (torch.arange(frames) < lengths[..., None])[..., None, None]
        distances = torch.where(valid, a - b, 0).norm(dim=-1)
        return ((distances**power).mean(-1).sum(-1) / lengths) ** (1 / power)

    inputs = [draw.normal(*batch, frames, joints, 3, repeatable=len(batch) + 2) for _ in range(2)]
    inputs += [lengths_of(draw, batch, frames)]
    return Call(error, reference, inputs, at_least_float32=True)


def from_origin(reference):
    return lambda x, *rest, curv: reference(torch.zeros_like(x), x, *rest, curv)


def transport0_with_time(y, u, curv):
    time = torch.cat([u[..., :1], torch.zeros_like(u[..., 1:])], -1)
    return ref.transport(torch.zeros_like(y), y, u, curv) + time


def product_of_vectors(u, v, curv):
    return (u[..., 1:] * v[..., 1:]).sum(-1) - u[..., 0] * v[..., 0]


meru = compat.meru
ROW_CALLS = {
    **{op.name: partial(table_call, op) for op in ROW_OPS},
    "meru.exp_map0": partial(row_call, meru.exp_map0, clamped_expmap0, "sk"),
    "meru.log_map0": partial(row_call, meru.log_map0, lifted(ref.logmap0), "xk"),
    "meru.half_aperture": partial(row_call, meru.half_aperture, lifted(ref.half_aperture), "xk"),
    "meru.oxy_angle": partial(row_call, meru.oxy_angle, lifted(ref.exterior_angle), "xxk"),
    "geoopt.dist2": partial(geoopt_call, "dist2", ref.sqdist, "pp"),
    "geoopt.inner": partial(geoopt_call, "inner", product_of_vectors, "vv", before=[None]),
    "geoopt.logmap0": partial(geoopt_call, "logmap0", from_origin(ref.logmap), "p"),
    "geoopt.transp0": partial(
        geoopt_call, "transp0", transport0_with_time, "pv", rounds_on_the_way=True
    ),
    "geoopt.proju": partial(
        geoopt_call, "proju", ref.project_tangent, "pv", rounds_on_the_way=True
    ),
    "flow_matching.path": geodesic_path,
    "guided_step": guided_step,
    "sample": sample,
    "path_stats": partial(path_stats, flow.path_stats),
    "PathTracker": partial(path_stats, tracked),
    "recover_from_ric": recover_from_ric,
    "mpjpe": partial(joint_error, motion.mpjpe, 1),
    "rms": partial(joint_error, motion.rms, 2),
}
PAIR_CALLS = {
    "pairwise_dist": partial(pair_call, lf.pairwise_dist, ref.pairwise_dist, "p"),
    "nearest": nearest,
    "nearest.indices": nearest_indices,
    "diameter": diameter,
    "info_nce": info_nce,
    "info_nce with ids": partial(matching_loss, "info_nce"),
    "sigmoid_loss": partial(matching_loss, "sigmoid_loss"),
    "flow_loss": flow_loss,
    "alignment_loss": alignment_loss,
    "rollout": rollout,
    "meru.pairwise_dist": partial(pair_call, meru.pairwise_dist, lifted(ref.pairwise_dist), "x"),
    "meru.pairwise_inner": partial(pair_call, meru.pairwise_inner, lifted(all_products), "x"),
    "meru.oxy_angle_eval": partial(
        pair_call, meru.oxy_angle_eval, lifted(lambda *x: -ref.pairwise_angle(*x).mT), "x"
    ),
    "meru.contrastive_loss": meru_contrastive_loss,
}
CALLS = ROW_CALLS | PAIR_CALLS
