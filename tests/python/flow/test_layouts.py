"""The flow and motion kernels on 16-bit, strided and transposed tensors."""

from functools import partial

import pytest
import torch

from lorentzflow import flow, motion
from samples import assert_relative

HALVES = [torch.bfloat16, torch.float16]
LAYOUTS = {
    "strided": lambda x: torch.cat([x, x], -1).chunk(2, -1)[0],
    "transposed": lambda x: x.mT.contiguous().mT,
    "every other": lambda x: torch.stack([x, x], -1)[..., 0],
    "second dimension last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
}


def step(z, cond, uncond, rescale=0.0):
    return flow.guided_step(z, cond, uncond, 0.1, 2.5, rescale)


def arcs_and_turns(states):
    stats = flow.path_stats(states)
    return torch.stack([stats.arc, stats.chord, stats.max_turn, stats.max_accel])


def tracked_profile(states):
    tracker = flow.PathTracker()
    for state in states:
        tracker.update(state)
    return tracker.result().profile


# The function, the shape and count of its inputs, and whether it has a gradient.
CASES = {
    "step": (step, (19, 37), 3, True),
    "rescaled step": (partial(step, rescale=0.7), (2, 3, 270), 3, True),
    "distance": (flow.distance, (19, 37), 2, False),
    "path_stats": (arcs_and_turns, (7, 11, 21), 1, False),
    "PathTracker": (tracked_profile, (4, 11, 21), 1, False),
    "mpjpe": (partial(motion.mpjpe, lengths=[7, 2]), (2, 7, 19, 3), 2, True),
    "rms": (motion.rms, (2, 7, 5, 3), 2, True),
    "recover_from_ric": (partial(motion.recover_from_ric, joints_num=7), (2, 19, 29), 1, True),
}


def result_and_gradients(backend, name, inputs):
    function, _, _, has_gradient = CASES[name]
    inputs = [x.detach().requires_grad_(has_gradient) for x in inputs]
    result = backend(function, *inputs)
    if not has_gradient:
        return [result]
    grad_output = (torch.arange(result.numel()) % 7 - 2.5).view_as(result).to(result.dtype)
    return [result, *torch.autograd.grad(result, inputs, grad_output)]


def random_inputs(name, dtype):
    _, shape, count, _ = CASES[name]
    return torch.randn(count, *shape).to(dtype).unbind()


def assert_rounded_once(backend, name, inputs):
    if backend.name == "composite":
        pytest.skip("it rounds from float64")
    found = result_and_gradients(backend, name, inputs)
    wanted = result_and_gradients(backend, name, [x.float() for x in inputs])
    for part, wide in zip(found, wanted, strict=True):
        assert torch.equal(part, wide.to(part.dtype))


@pytest.mark.small
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", CASES)
def test_a_half_result_is_the_float32_one_rounded_once(row_backend, name, dtype):
    assert_rounded_once(row_backend, name, random_inputs(name, dtype))


@pytest.mark.parametrize("dtypes", ["fbb", "bff", "hbb", "bbh"])
def test_a_step_takes_any_mix_of_dtypes(backend, dtypes):
    named = {"f": torch.float32, "b": torch.bfloat16, "h": torch.float16}
    assert_rounded_once(backend, "step", [torch.randn(3, 37).to(named[key]) for key in dtypes])


def test_under_autocast_half_inputs_give_the_float32_step(backend):
    inputs = random_inputs("step", torch.bfloat16)
    wanted = result_and_gradients(backend, "step", [x.float() for x in inputs])
    with torch.autocast(backend.device, torch.bfloat16):
        result, *gradients = result_and_gradients(backend, "step", inputs)
    assert torch.equal(result, wanted[0])
    assert torch.equal(torch.stack(gradients), torch.stack(wanted[1:]).bfloat16())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_the_layout_does_not_change_the_result(row_backend, name, layout):
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        inputs = random_inputs(name, dtype)
        wanted = result_and_gradients(row_backend, name, inputs)
        laid_out = [LAYOUTS[layout](x) for x in inputs]
        for given in (laid_out, [laid_out[0], *inputs[1:]]):
            found = result_and_gradients(row_backend, name, given)
            tolerance = 1e-13 if dtype == torch.float64 else 2e-7
            torch.testing.assert_close(found, wanted, rtol=tolerance, atol=0)


@pytest.mark.parametrize("shape", [(2500, 3), (21, 24), (21, 27), (11, 95), (9, 5000), (2, 70_001)])
def test_many_short_samples_and_a_few_long_ones(backend, shape):
    a, b = torch.randn(2, *shape)
    wanted = (a.double() - b).norm(dim=1)
    for lay_out in (torch.clone, LAYOUTS["transposed"]):
        assert_relative(backend(flow.distance, lay_out(a), lay_out(b)), wanted, 1e-7)
        arc = backend(flow.path_stats, lay_out(torch.stack([a, b, a]))).arc
        assert_relative(arc, 2 * wanted, 1e-7)


def test_a_long_clip_keeps_its_length(backend):
    joints, target = torch.randn(2, 2, 3100, 22, 3).unbind()
    lengths = [3050, 9]
    joints.requires_grad_()
    found = backend(motion.mpjpe, joints, target, lengths)
    gaps = (joints.double() - target).norm(dim=-1)
    wanted = torch.stack([clip[:length].mean() for clip, length in zip(gaps, lengths, strict=True)])
    assert_relative(found, wanted, 1e-7)
    gradients = [torch.autograd.grad(errors.sum(), joints)[0] for errors in (found, wanted)]
    torch.testing.assert_close(*gradients, rtol=2e-7, atol=0)


def test_distance_has_no_gradient():
    a, b = torch.randn(2, 3, 5).unbind()
    assert not flow.distance(a, b.clone().requires_grad_()).requires_grad
    assert not torch.func.jvp(partial(flow.distance, b), (a,), (b,))[1].any()
