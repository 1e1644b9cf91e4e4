"""info_nce across processes, against one process on the whole batch."""

import datetime
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as distributed
from torch.nn.parallel import DistributedDataParallel

import lorentzflow as lf
from lorentzflow import _contrastive
from lorentzflow.compat import meru

ROOT = Path(__file__).parents[2]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = lf.nn.LorentzHead(6, 4), lf.nn.LorentzHead(6, 4)
        self.curv, self.temperature = lf.nn.Curvature(0.7), lf.nn.Positive(0.3)

    def forward(self, images, texts, target, options, group):
        curv, temperature = self.curv(), self.temperature()
        x, y = self.image(images, curv), self.text(texts, curv)
        if options == "meru":
            return meru.contrastive_loss(x[:, 1:], y[:, 1:], curv, 1 / temperature, group)
        return lf.info_nce(x, y, target, curv=curv, temperature=temperature, group=group, **options)


def compare(rank, rows, columns, options, labelled=False):
    torch.manual_seed(0)
    model, group = Model().double(), distributed.group.WORLD
    images, texts = (torch.randn(sum(n), 6, dtype=torch.float64) for n in (rows, columns))
    offsets = [sum(columns[:k]) for k in range(len(rows))]
    local = [
        torch.randint(max(m, 1), (n,)) if labelled else torch.arange(n)
        for n, m in zip(rows, columns, strict=True)
    ]
    ignored = options.get("ignore_index") if labelled else None
    whole = torch.cat(
        [
            torch.where(t == (-1 if ignored is None else ignored), -100, t + o)
            for t, o in zip(local, offsets, strict=True)
        ]
    )

    alone = (
        options if options == "meru" else {k: v for k, v in options.items() if k != "ignore_index"}
    )
    paired = options == "meru" or options.get("symmetric")
    wanted = model(images, texts, None if paired else whole, alone, None)
    wanted_gradients = torch.autograd.grad(wanted.sum(), list(model.parameters()))

    inputs = images.split(rows)[rank], texts.split(columns)[rank], local[rank] if labelled else None
    parallel = DistributedDataParallel(model)
    found = parallel(*inputs, options, group)
    if found.dim() == 0:
        found.backward()
    else:
        wanted = wanted.split(rows)[rank]
        (found.sum() * len(rows)).backward()
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(tuple(p.grad for p in model.parameters()), wanted_gradients)


def worker(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{store}", rank=rank, world_size=2, timeout=datetime.timedelta(seconds=60)
    )
    for reduction in ("mean", "sum", "none"):
        options = {"reduction": reduction, "label_smoothing": 0.1}
        compare(rank, [5, 3], [5, 3], {**options, "symmetric": True})
        compare(rank, [4, 0], [4, 0], {**options, "symmetric": True})
        compare(rank, [2, 6], [5, 7], options)
        compare(rank, [9, 6], [3, 4], {**options, "ignore_index": 1}, labelled=True)
    compare(rank, [3, 5], [3, 5], "meru")

    # One rank's bad label raises on both, so that neither waits for the other.
    x = lf.expmap0(torch.randn(3, 4))
    with pytest.raises(ValueError, match="on rank 1, target has the label 3, but y has 3 rows"):
        lf.info_nce(x, x, torch.arange(3) + rank, temperature=0.1, group=distributed.group.WORLD)
    for y in (
        x.double() if rank else x,
        x.half() if rank else x.bfloat16(),
        x.expand(1 + rank, -1, -1),
        x.expand(1 + rank, 2 - rank, -1, -1),
    ):
        with pytest.raises(ValueError, match="on rank 1, x or y has another dtype or shape"):
            lf.info_nce(x, y, temperature=0.1, group=distributed.group.WORLD)
    distributed.barrier()
    gc.collect()
    distributed.destroy_process_group()


def test_two_processes_match_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)


def test_the_collectives_run_on_one_nccl_rank(gpu_backend, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        x, y = lf.expmap0(torch.randn(2, 70, 9, device="cuda")).requires_grad_()
        target = torch.randint(70, (70,), device="cuda")
        for options in ({"symmetric": True}, {"target": target, "ignore_index": 3}):
            wanted = lf.info_nce(x, y, temperature=0.3, **options)
            # A group of one would otherwise skip the exchange.
            with monkeypatch.context() as patch:
                patch.setattr(_contrastive, "is_alone", lambda group: False)
                found = lf.info_nce(x, y, temperature=0.3, group=distributed.group.WORLD, **options)
            torch.testing.assert_close(found, wanted)
            gradients = (torch.autograd.grad(loss, (x, y)) for loss in (found, wanted))
            torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    finally:
        distributed.destroy_process_group()


def test_the_torchrun_example():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += [
        "--local-addr=127.0.0.1",
        ROOT / "examples/distributed_contrastive.py",
        "--steps=30",
    ]
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": ROOT / "python",
    }
    output = subprocess.check_output(command, env={**os.environ, **environment}, text=True)
    losses = [float(line.split()[3]) for line in output.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0] / 2
