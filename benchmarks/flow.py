"""The sampler's ops, on samples×values, and the motion ops, on clips×frames×features."""

from functools import partial
from typing import Any

from torch import Tensor

from benchmarks import flow_baselines as plain
from benchmarks.cells import LAYOUTS, Function, Inputs, Op, Work
from benchmarks.harness import compiled
from benchmarks.limits import in_turn, plain_pass, plain_passes
from lorentzflow import flow, motion

JOINTS, FEATURES = 22, 263
GUIDANCE, STEPS = 2.5, 10


def _noises(make: Inputs, count: int, *shape: int) -> list[Tensor]:
    return [make.given(make.noise(*shape)) for _ in range(count)]


def _guided_step(rescale: float, make: Inputs) -> Work:
    """The broadcast layout gives each sample its own step and guidance."""
    scalars: list[Any] = [0.02, GUIDANCE]
    if make.cell.layout == "broadcast":
        scalars = [make.given(value * make.uniform(make.cell.shape[0], 1)) for value in scalars]
    inputs = [*_noises(make, 3, *make.cell.shape), *scalars, rescale]
    return Work(flow.guided_step, plain.guided_step, inputs)


def _sample(make: Inputs) -> Work:
    """Fields that cost nothing."""

    def run(sample: Function, z: Tensor, cond: Tensor, uncond: Tensor) -> Any:
        return sample(
            lambda z, t: cond, z, steps=STEPS, guidance=GUIDANCE, uncond=lambda z, t: uncond
        )

    inputs = _noises(make, 3, *make.cell.shape)
    size = inputs[0].nbytes
    return Work(
        lambda *inputs: run(flow.sample, *inputs).state,
        partial(run, plain.sample),
        inputs,
        in_turn(*[plain_pass(3 * size, size, make.device)] * STEPS),
        {"compiled": partial(run, partial(plain.sample, advance=compiled(plain.guided_step)))},
        compile_whole=False,
    )


def _walk(make: Inputs) -> Tensor:
    return make.given(make.noise(*make.cell.shape).cumsum(0))


def _path_stats(make: Inputs) -> Work:
    return Work(flow.path_stats, plain.path_stats, [_walk(make)])


def _path_tracker(make: Inputs) -> Work:
    def track(new_tracker: Function, states: Tensor) -> Any:
        tracker = new_tracker()
        for state in states:
            tracker.update(state)
        return tracker.result()

    fused = partial(plain.PathTracker, compiled(plain.measure_step))
    return Work(
        partial(track, flow.PathTracker),
        partial(track, plain.PathTracker),
        [_walk(make)],
        peers={"compiled": partial(track, fused)},
        compile_whole=False,
    )


def _distance(make: Inputs) -> Work:
    return Work(flow.distance, plain.distance, _noises(make, 2, *make.cell.shape))


def _our_recover(
    data: Tensor, joints_num: int, mean: Tensor | None = None, std: Tensor | None = None
) -> Tensor:
    return motion.recover_from_ric(data, joints_num, mean=mean, std=std)


def _recover(normalised: bool, make: Inputs) -> Work:
    data = make.given(0.1 * make.noise(*make.cell.shape))
    statistics = list(make.uniform(2, FEATURES).to(make.dtype)) if normalised else []
    used = data[..., : 3 * JOINTS].nbytes
    limit = plain_passes(used, used, data.nbytes * make.cell.backward, make.device)
    return Work(_our_recover, plain.recover_from_ric, [data, JOINTS, *statistics], limit)


def _joint_error(name: str, masked: bool, make: Inputs) -> Work:
    clips, frames, _ = make.cell.shape
    lengths = [frames - make.labels(frames // 2, clips)] if masked else []
    inputs = [*_noises(make, 2, clips, frames, JOINTS, 3), *lengths]
    return Work(getattr(motion, name), getattr(plain, name), inputs)


_flat = partial(Op, has_curvature=False)
OPS = {
    "flow.guided_step": _flat(partial(_guided_step, 0.0), "samples", layouts=LAYOUTS),
    "rescaled flow.guided_step": _flat(partial(_guided_step, 0.7), "samples", layouts=LAYOUTS),
    "flow.sample": _flat(_sample, "samples", has_backward=False),
    "flow.distance": _flat(_distance, "samples", has_backward=False),
    "flow.path_stats": _flat(_path_stats, "paths", has_backward=False),
    "flow.PathTracker": _flat(_path_tracker, "paths", ways=("lf", "autocast"), has_backward=False),
    "motion.recover_from_ric": _flat(partial(_recover, False), "clips"),
    "motion.recover_from_ric with mean and std": _flat(partial(_recover, True), "clips"),
    "motion.mpjpe": _flat(partial(_joint_error, "mpjpe", False), "joints"),
    "motion.mpjpe with lengths": _flat(partial(_joint_error, "mpjpe", True), "joints"),
    "motion.rms": _flat(partial(_joint_error, "rms", False), "joints"),
}
