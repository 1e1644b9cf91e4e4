"""No N×M memory, none that grows from step to step, and PyTorch's error for too much."""

import gc
import resource
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch

import lorentzflow as lf
from forking import in_forked_child
from lorentzflow import flow, hfm, motion
from samples import points

ROOT = Path(__file__).parents[2]


def peak_megabytes(op, rows):
    """In a fresh process, whose allocator has nothing to reuse."""
    command = [sys.executable, "-m", "benchmarks.memory", "--device=cpu", f"--op={op}"]
    command += [f"--rows={rows}", "--dim=32"]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    return float(output.splitlines()[-1].split("|")[3])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("op", ["info_nce", "symmetric", "nearest"])
def test_peak_memory_is_linear(op):
    small, large = peak_megabytes(op, 3277), peak_megabytes(op, 32768)
    assert large <= 128
    assert large <= 10 * (small + 1)  # workspace comes in chunks of a megabyte, reused unseen


def test_buffers_that_are_kept_are_not_shared_with_live_results():
    x = points(600, 512)
    first = lf.logmap0(x)
    wanted = first.clone()
    del first
    second, third = lf.logmap0(x), lf.logmap0(2 * x)
    assert torch.equal(second, wanted)
    assert second.data_ptr() != third.data_ptr()
    assert torch.equal(second.resize_(1200, 512)[:600], wanted)


def test_buffers_that_the_system_may_reclaim_are_reused_whole():
    x = points(512).expand(40_000, -1)
    wanted = lf.logmap0(x[0])
    for _ in range(2):
        results = [lf.logmap0(x) for _ in range(5)]  # 410 MB
        assert all(torch.equal(result, wanted.expand_as(result)) for result in results)
        del results


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def growth_in_training(steps):
    """In megabytes, after a warm-up."""
    torch.set_num_threads(1)
    weights = [torch.randn(8, 9) / 4, torch.randn(5, 9) / 4, torch.zeros(())]
    weights = features, classes, log_curv = [x.requires_grad_() for x in weights]
    target = torch.arange(8) % 5

    def train(count):
        for step in range(count):
            rows, curv = 1 + step % 8, log_curv.exp()
            x, y = lf.expmap0(features[:rows], curv), lf.expmap0(classes, curv)
            options = {"curv": curv, "temperature": 0.5}
            loss = hfm.flow_loss(x, x, x, y, target[:rows], step=0.1, **options).total
            loss = loss + lf.info_nce(x, x, symmetric=True, reduction="none", **options).mean()
            joints = motion.recover_from_ric(flow.guided_step(x, x, x, 0.1, 2.0), 3)
            loss = loss + motion.rms(joints, 0 * joints) + lf.nearest(x, y, 2, curv).values.mean()
            loss.backward()
            lf.rollout(lambda x, t: x, x, y, steps=1, radius=0.0)
            for x in weights:
                x.data -= 1e-4 * x.grad
                x.grad = None
        assert loss.isfinite()
        return resident_megabytes()

    before = train(500)
    return train(steps) - before


def growth_over_new_sizes():
    x, before = points(1, 1023), resident_megabytes()
    for rows in range(256, 1024, 4):  # 1 to 4 MB each, 480 MB in all
        lf.project(x.expand(rows, -1))
    return resident_megabytes() - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_neither_10000_training_steps_nor_ever_new_sizes_grow_memory():
    """In a fresh process, where a leak has no freed memory to hide in."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert pool.submit(growth_in_training, 10_000).result() * 2**20 < 10_000 * 50
        assert pool.submit(growth_over_new_sizes).result() < 128


def loss(x, y, target=None, **options):
    return lf.info_nce(x, y, target, temperature=0.1, **options)


def labels(x):
    return torch.tensor(0).expand(len(x))


# Of one row, and of the same row repeated by a stride of 0.
TOO_LARGE = {
    "dist": lambda one, many: lf.dist(one, many),
    "dist, broadcast": lambda one, many: lf.dist(many[:, None], many),
    "dist0, one long row": lambda one, many: lf.dist0(many[:, 1]),
    "pairwise_dist": lambda one, many: lf.pairwise_dist(many, many),
    "nearest": lambda one, many: lf.nearest(one, many),
    "diameter": lambda one, many: lf.diameter(many),
    "info_nce, many columns": lambda one, many: loss(one, many),
    "info_nce, many labels": lambda one, many: loss(many, one, labels(many)),
    "info_nce, symmetric": lambda one, many: loss(many, many, symmetric=True),
    "info_nce, batched": lambda one, many: loss(many[:, None], many[:, None]),
    "info_nce, broadcast": lambda one, many: loss(many[:, None, None], many[:, None]),
    "flow_loss": lambda one, many: hfm.flow_loss(
        one, one, one, many, labels(one), step=0.1, temperature=0.1
    ),
    "rollout": lambda one, many: lf.rollout(lambda x, t: x, one, many, radius=0.0),
    "guided_step": lambda one, many: flow.guided_step(many, many, many, 0.1, 2.0),
    "path_stats": lambda one, many: flow.path_stats(many[None, None]),
    "recover_from_ric": lambda one, many: motion.recover_from_ric(
        many[: 2**60, :1].expand(-1, 4), 1
    ),
}


def ask_for_too_much(name):
    """The larger counts make a careless product of sizes wrap round to a small number."""
    for dtype in (torch.float32, torch.float64):
        one = points(1, 1, dtype=dtype)
        for count in (2**44, 2**61, 2**61 + 1, 2**62 - 1):
            with pytest.raises(RuntimeError, match=r"can't allocate memory|overflow"):
                TOO_LARGE[name](one, one.expand(count, -1))


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_request_too_large_for_memory_fails_at_once(name):
    in_forked_child(ask_for_too_much, name)
