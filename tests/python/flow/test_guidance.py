import pytest
import torch

from flow_reference import expected_step
from lorentzflow import flow
from samples import assert_gradients, assert_within


@pytest.mark.small
@pytest.mark.parametrize("rescale", [0.0, 0.7])
@pytest.mark.parametrize("shape", [(3, 5), (2, 7, 19), (2, 16_411)])
def test_step_matches_the_formula(row_backend, shape, rescale):
    z, cond, uncond = torch.randn(3, *shape)
    for dt, guidance in [(0.1, 2.5), (torch.randn(len(z)), 3 * torch.rand(len(z), 1, 1))]:
        found = row_backend(flow.guided_step, z, cond, uncond, dt, guidance, rescale)
        assert found.dtype == torch.float32
        assert_within(found - expected_step(z, cond, uncond, dt, guidance, rescale), 4e-6)


@pytest.mark.small
@pytest.mark.parametrize("rescale", [None, 0.0, 0.6])
def test_every_argument_has_its_gradient(row_backend, rescale):
    inputs = [*(torch.randn(3, 2, 2111) + 0.5), torch.rand(2), torch.tensor(2.5)]
    inputs += [] if rescale is None else [torch.tensor(rescale)]
    assert_gradients(lambda *x: row_backend(flow.guided_step, *x), expected_step, inputs, 1e-5)


@pytest.mark.small
def test_gradients_with_float_settings(row_backend):
    assert_gradients(
        lambda *x: row_backend(flow.guided_step, *x, 0.1, 2.5),
        lambda *x: expected_step(*x, 0.1, 2.5),
        list(torch.randn(3, 2, 16_411)),
        1e-6,
    )


def test_gradcheck_to_second_order_and_forward_mode():
    inputs = [*torch.randn(3, 2, 5), torch.rand(2), torch.rand(2) + 1, torch.tensor(0.5)]
    inputs = [x.double().requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(flow.guided_step, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(flow.guided_step, inputs)


def test_guidance_one_is_exactly_the_conditional_step(backend):
    z, cond, uncond = torch.randn(3, 2, 37)
    assert torch.equal(backend(flow.guided_step, z, cond, 1e6 * uncond, 0.5, 1.0), z + cond / 2)
    assert torch.equal(backend(flow.guided_step, z, cond, None, 0.5, 1.0), z + cond / 2)


@pytest.mark.parametrize("value", [0.0, 0.3])
def test_a_constant_velocity_is_not_rescaled(row_backend, value):
    z, cond = torch.randn(2, 37), torch.full((2, 37), value, requires_grad=True)
    found = row_backend(flow.guided_step, z, cond, cond / 3, 0.1, 2.5, 1.0)
    assert_within(found - (z + 0.2 * value), 3e-7)
    assert_within(torch.autograd.grad(found.sum(), cond)[0] - 0.2, 1e-7)


def test_rescale_survives_a_large_mean(row_backend):
    z, cond, uncond = torch.randn(3, 2, 999, dtype=torch.float64)
    arguments = (z, cond + 1e7, uncond + 1e7, 1e-7, 2.5, 1.0)
    assert_within(row_backend(flow.guided_step, *arguments) - expected_step(*arguments), 1e-8)


def test_nan_stays_in_its_sample(backend):
    z, cond, uncond = torch.randn(3, 3, 40)
    cond[1, 7] = torch.nan
    found = backend(flow.guided_step, z, cond, uncond, 0.1, 2.0, 0.5)
    assert found[1].isnan().all()
    assert found[[0, 2]].isfinite().all()


def test_half_strided_and_empty_inputs(backend):
    z, cond, uncond = torch.randn(3, 9, 4).bfloat16().mT
    found = backend(flow.guided_step, z, cond, uncond, 0.25, 2.0)
    assert torch.equal(found, expected_step(z, cond, uncond, 0.25, 2.0).bfloat16())
    assert backend(flow.guided_step, z[:0], cond[:0], None, 0.1, 1.0).shape == (0, 9)


def test_one_launch_each_way(simulated_gpu):
    inputs = [x.requires_grad_() for x in torch.randn(3, 2, 50).unbind()]
    with simulated_gpu.on() as counts:
        flow.guided_step(*inputs, 0.1, 2.0, 0.5).sum().backward()
    assert counts.launches == 2


def test_a_device_turns_a_bad_rescale_into_nan(device_backend):
    z = torch.randn(2, 5)
    assert device_backend(flow.guided_step, z, z, z, 0.1, 2.0, torch.tensor(1.5)).isnan().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v_cond": torch.zeros(2, 4)}, r"v_cond must have the shape of z.*\[2, 4\]"),
        ({"v_uncond": None}, "guidance must be 1, got 2.0"),
        ({"dt": torch.zeros(3)}, "dt must be .* 2 samples, got 3"),
        ({"guidance": torch.zeros(2, 5)}, r"guidance must be .*\[2, 5\]"),
        ({"rescale": 1.5}, "rescale must be from 0 to 1, got 1.5"),
        ({"rescale": -0.5}, "rescale must be non-negative.*-0.5"),
    ],
)
def test_bad_arguments_are_named(change, message):
    z = torch.zeros(2, 5)
    with pytest.raises(ValueError, match=message):
        flow.guided_step(**{"z": z, "v_cond": z, "v_uncond": z, "dt": 1, "guidance": 2.0} | change)
