"""A graphed rollout or sampler follows the weights of the module that holds it."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import lorentzflow as lf
from lorentzflow import flow
from samples import points


class Net(nn.Linear):
    def forward(self, x, t):
        return super().forward(x) / (8 if self.training else 16)


def through(net, x, t):
    return net(x, t)


def closed_over(net):
    return lambda x, t: net(x, t)


FIELDS = {
    "module": lambda model: model.net,
    "method": lambda model: model.velocity,
    "partial": lambda model: partial(through, model.net),
    "lambda over self": lambda model: lambda x, t: model.net(x, t),
    "lambda over a layer": lambda model: closed_over(model.net),
    "default argument": lambda model: lambda x, t, net=model.net: net(x, t),
}


class Model(nn.Module):
    def __init__(self, kind, field, x):
        super().__init__()
        self.kind, self.net = kind, Net(6, 6, device=x.device)
        self.register_buffer("option", torch.tensor(2.0, device=x.device))
        if kind == "rollout":
            self.graph = lf.GraphedRollout(FIELDS[field](self), x, x, **self.options())
        else:
            self.graph = flow.GraphedSampler(FIELDS[field](self), x, **self.options())

    def options(self):
        if self.kind == "rollout":
            return {"steps": 3, "radius": -1.0, "curv": self.option}
        return {"steps": 3, "guidance": self.option, "uncond": self.unconditional}

    def velocity(self, x, t):
        return self.net(x, t)

    def unconditional(self, x, t):
        return self.net(x, t) / 2

    def forward(self, x):
        return (self.graph(x, x) if self.kind == "rollout" else self.graph(x)).state

    def eager(self, x):
        if self.kind == "rollout":
            return lf.rollout(self.net, x, x, **self.options()).state
        return flow.sample(self.net, x, **self.options()).state


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def averaged(model):
    return AveragedModel(model).module


KINDS = pytest.mark.parametrize("kind", ["rollout", "sampler"])


@KINDS
@pytest.mark.parametrize(
    ("field", "duplicate"),
    [
        *((field, copy.deepcopy) for field in FIELDS),
        *((field, reloaded) for field in ("module", "method", "partial")),
        ("lambda over self", averaged),
    ],
)
def test_a_copy_uses_its_own_weights(real_backend, kind, field, duplicate):
    x = real_backend.put(points(4, 5, radius=1.0))
    model = Model(kind, field, x)
    before = model(x)
    twin = duplicate(duplicate(model))
    for _ in range(2):
        nn.init.normal_(twin.net.weight, std=0.3)
        twin.option += 0.5
        torch.testing.assert_close(twin(x), twin.eager(x))
        assert not torch.allclose(twin(x), before)
    assert torch.equal(model(x), before)


def test_a_copy_of_a_script_s_model_uses_its_own_weights():
    x = points(4, 5)
    script = {"net": Net(6, 6)}
    model = nn.ModuleList([script["net"]])
    model.graph = flow.GraphedSampler(eval("lambda x, t: net(x, t)", script), x, steps=2)
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin[0].weight)
    assert torch.equal(twin.graph(x).state, flow.sample(twin[0], x, steps=2).state)


@KINDS
def test_a_graph_follows_replaced_weights_and_eval_mode(real_backend, kind):
    x = real_backend.put(points(4, 5, radius=1.0))
    model = Model(kind, "method", x)
    model.net.load_state_dict(Net(6, 6, device=x.device).state_dict(), assign=True)
    torch.testing.assert_close(model(x), model.eager(x))
    model.eval()
    torch.testing.assert_close(model(x), model.eager(x))
    model.net = Net(6, 6, device=x.device)
    torch.testing.assert_close(model(x), model.eager(x))


def test_a_model_of_another_dtype_can_be_captured(real_backend):
    x = real_backend.put(points(4, 5))
    net = Net(6, 6, device=x.device, dtype=torch.bfloat16)
    options = {"steps": 3, "method": "heun", "guidance": 2.0, "uncond": net}
    sampler = flow.GraphedSampler(net, x, **options)
    nn.init.eye_(net.weight)
    torch.testing.assert_close(sampler(x).state, flow.sample(net, x, **options).state)


def test_a_graphed_sampler_refuses_a_tracker():
    with pytest.raises(ValueError, match="would not update a PathTracker"):
        flow.GraphedSampler(Net(6, 6), points(4, 5), steps=2, callback=flow.PathTracker().update)


def test_a_capture_refuses_a_tracker_from_outside_it(gpu_backend):
    tracker, z0 = flow.PathTracker(), torch.randn(4, 5, device="cuda")
    with pytest.raises(ValueError, match="replay would not update it"):
        flow.GraphedSampler(lambda z, t: -z, z0, steps=2, callback=lambda z, t: tracker.update(z))
