import copy

import pytest
import torch

import lorentzflow as lf
import reference as ref
from samples import assert_relative, points


def test_curvature_stays_positive_and_loads_into_a_fixed_one():
    curvature = lf.nn.Curvature(0.5)
    optimiser = torch.optim.SGD(curvature.parameters(), lr=10)
    curvature().backward()
    optimiser.step()
    assert 0 < curvature() < 0.01
    fixed = lf.nn.Curvature(learnable=False)
    fixed.load_state_dict(curvature.state_dict())
    assert fixed() == curvature()
    assert not list(fixed.parameters())
    assert copy.deepcopy(curvature).bfloat16()().dtype == torch.float32


def test_the_head_is_expmap0_of_a_scaled_linear_map(backend):
    head, features = (
        lf.nn.LorentzHead(300, 200).to(backend.device),
        backend.put(torch.randn(50, 300)),
    )
    found = head(features, 0.5)
    wanted = ref.expmap0(head.linear(features).double() * head.scale().double(), 0.5)
    assert_relative(found, wanted, 1e-5)
    assert lf.dist0(found, 0.5).mean().item() == pytest.approx(1, abs=0.05)
    parameters = list(head.parameters())
    gradients = [
        torch.autograd.grad(y.sum(), parameters, retain_graph=True) for y in (found, wanted)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_loss_modules_pass_their_options_on(backend):
    x, y = backend.put(points(2, 6, 4))
    target = backend.put(torch.tensor([0, 1, 2, 3, 1, 1]))
    options = {"reduction": "sum", "label_smoothing": 0.1, "ignore_index": 1}
    loss = lf.nn.InfoNCELoss(0.2, learnable=True, **options).to(backend.device)
    found = loss(x, y, target, curv=2.0)
    torch.testing.assert_close(
        found, lf.info_nce(x, y, target, curv=2.0, temperature=0.2, **options)
    )
    found.backward()
    assert loss.temperature.log_value.grad != 0

    wanted = lf.entailment_loss(x, y, 2.0, 0.3)
    for reduction, reduced in (("none", wanted), ("mean", wanted.mean()), ("sum", wanted.sum())):
        assert torch.equal(lf.nn.EntailmentLoss(0.3, reduction)(x, y, 2.0), reduced)


def test_loss_modules_pass_ids_on(backend):
    x, y = backend.put(points(2, 6, 4))
    rows = torch.arange(6, device=backend.device)
    ids = {"positives": (rows % 2, rows % 3), "exclude": (rows, rows)}
    found = lf.nn.InfoNCELoss(0.2, symmetric=True).to(backend.device)(x, y, **ids)
    torch.testing.assert_close(found, lf.info_nce(x, y, temperature=0.2, symmetric=True, **ids))

    options = {"curv": 2.0, "positives": ids["positives"]}
    found = lf.nn.SigmoidLoss(0.2, -1.5).to(backend.device)(x, y, **options)
    torch.testing.assert_close(found, lf.sigmoid_loss(x, y, temperature=0.2, bias=-1.5, **options))


def test_sigmoid_loss_learns_its_temperature_and_bias_in_a_bfloat16_model():
    x = points(12, 4)
    loss = lf.nn.SigmoidLoss(0.5, 1.001).bfloat16()
    optimiser = torch.optim.Adam(loss.parameters(), lr=1e-4)
    before = loss(x, x)
    before.backward()
    optimiser.step()
    assert loss(x, x) < before
    assert abs(loss.bias().item() - 1.001) == pytest.approx(1e-4, rel=0.01)
    assert loss.temperature() < 0.5

    fixed = lf.nn.SigmoidLoss(learnable=False)
    fixed.load_state_dict(loss.state_dict())
    assert fixed(x, x) == loss(x, x)
    assert not list(fixed.parameters())
    fixed.load_state_dict({k: v.half() for k, v in loss.state_dict().items()}, assign=True)
    assert fixed.bias().dtype == torch.float32
