"""The simulator under PyTorch: its counts, its bounds, and the main job on real features."""

import re
import sys
from itertools import chain

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import lorentzflow as lf
from lorentzflow import _C
from lorentzflow.hfm.settings import Settings
from lorentzflow.hfm.training import train
from samples import assert_relative, points


def test_counts_nest_and_stop_and_the_cpu_comes_back(simulated_gpu):
    x, y = points(2, 256, 64)
    level = _C.cpu_isa()
    with simulated_gpu.on(arch=80) as outer:
        lf.dist(x, y)
        with simulated_gpu.on(arch=90) as inner:
            lf.pairwise_dist(x, y)
        assert _C.cpu_isa() == "simulated"
    lf.dist(x, y)
    assert _C.cpu_isa() == level
    assert (outer.launches, inner.launches) == (4, 3)
    assert outer.tensor_macs == inner.tensor_macs == 3 * 256 * 256 * 64
    assert 0 < inner.instructions < outer.instructions
    assert (
        x.nbytes + y.nbytes <= outer.global_bytes - inner.global_bytes <= 2 * (x.nbytes + y.nbytes)
    )
    with pytest.raises(ValueError, match="arch must be 80 or 90, got 75"), simulated_gpu.on(75):
        pass


def test_a_kernel_may_read_a_tensors_storage_and_no_further(simulated_gpu):
    values = points(4, 7).numpy()
    whole = torch.from_numpy(values)
    with simulated_gpu.on():
        torch.testing.assert_close(lf.project(whole[1:]), whole[1:])
        # The rows stay as they are, over a storage that has lost its last element.
        x = whole.clone()
        x.untyped_storage().resize_(x.nbytes - 4)
        with pytest.raises(RuntimeError, match=r"out-of-bounds .* 112 of 124, at `ld.*row_forward"):
            lf.project(x)


@pytest.fixture(scope="module")
def caltech(real_data):
    with np.load(real_data / "caltech101-clip.npz") as file:
        return {name: torch.from_numpy(file[name]) for name in file}


def trained(data, monkeypatch, follow=None):
    """Each update's loss and gradients, and the model.

    Adam magnifies a gradient's rounding a hundredfold, so to stay on another run's weights, this
    one steps by the gradients in `follow`.
    """
    losses, grads, backward = [], [], torch.Tensor.backward

    def before_step(optimizer, *_):
        own = [p.grad for group in optimizer.param_groups for p in group["params"]]
        grads.append([grad.clone() for grad in own])
        for grad, other in zip(own, follow[len(grads) - 1] if follow else own, strict=True):
            grad.copy_(other)

    settings = Settings(alignment_updates=3, flow_updates=3, steps=2, stop_factor=0.5)
    options = {"seed": 0, "device": torch.device("cpu"), "progress": lambda: None}
    with monkeypatch.context() as patch, register_optimizer_step_pre_hook(before_step):
        patch.setattr(torch.Tensor, "backward", lambda x: (losses.append(x.detach()), backward(x)))
        model = train(settings, data["features"].double(), data["labels"].long(), None, **options)
    return torch.stack(losses), grads, model


def roll_out(model, data):
    layout = model.layout()
    directions = model.directions(data["test_features"].double())
    return model.rollout(layout, directions, model.stop_radius(layout))


@pytest.mark.parametrize("arch", [80, 90])
def test_hfm_on_clip_features_gives_the_cpus_losses_and_predictions(
    simulated_gpu, caltech, monkeypatch, arch
):
    wanted_losses, wanted_grads, cpu_model = trained(caltech, monkeypatch)
    wanted = roll_out(cpu_model, caltech)
    with simulated_gpu.on(arch) as counts:
        losses, grads, model = trained(caltech, monkeypatch, follow=wanted_grads)
        found = roll_out(model, caltech)
    assert counts.tensor_macs > 0
    assert len(losses) == 6
    assert_relative(losses, wanted_losses, 1e-4)
    for ours, theirs in zip(chain(*grads), chain(*wanted_grads), strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm()
    assert torch.equal(found.prediction, wanted.prediction)
    assert torch.equal(found.steps, wanted.steps)
    assert found.steps.float().mean() > 1
    assert_relative(found.scores, wanted.scores, 1e-4)
    assert (found.prediction == caltech["test_labels"]).float().mean() > 0.85


def test_the_counts_report(simulated_gpu, tmp_path, monkeypatch):
    from benchmarks import counts

    arguments = ["--side=128", "--only=^(pairwise_dist|logmap) .*×64$|^dist ", f"--out={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["counts", *arguments])
    counts.main()
    table = (tmp_path / "counts.md").read_text(encoding="utf-8")
    assert re.search(r"\| dist \+ backward \| 128×512 \| 2 \(2\) \| byte \|", table)
    assert re.search(r"\| pairwise_dist \| 128×128×64 \| 3 \(1\) \|.* \| 192 \(64\) \|", table)
    assert re.search(r"\| `run_tile<float, StoreEpilogue<0>, 0>` \| 1\d\d \| 74 \| 16 \|", table)
    assert counts.resident_warps(256, 129, 0, 90) == 8
    assert counts.resident_warps(128, 32, 60 << 10, 80) == 8
