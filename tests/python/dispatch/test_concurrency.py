"""Ops from several threads, in DataLoader workers and after a fork."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import lorentzflow as lf
from forking import in_forked_child
from lorentzflow import flow, motion
from op_table import ALL_OPS
from samples import gradients, points


def make_jobs(rows, dim):
    """Functions of no arguments, which between them use every kernel."""
    x, y, clips = points(rows, dim), points(9, dim), torch.randn(3, 2, rows, dim // 3, 3)
    others = [
        (partial(flow.guided_step, dt=0.1, guidance=2.0, rescale=0.5), list(clips)),
        (partial(motion.recover_from_ric, joints_num=2), [clips.flatten(-2)]),
        (motion.mpjpe, list(clips[:2])),
    ]
    calls = [(op.fused, op.inputs((rows,), dim)) for op in ALL_OPS] + others
    return [partial(gradients, op, inputs) for op, inputs in calls] + [
        partial(lf.rollout, torch.mul, x, y, steps=2, radius=0.0),
        partial(flow.path_stats, clips),
    ]


@pytest.fixture
def jobs():
    """The large ones are split between two threads, and use the buffers that are kept."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield make_jobs(5, 9) + make_jobs(300, 900)
    torch.set_num_threads(before)


def run(job):
    return job()


def assert_close(found, wanted):
    """The order of a sum depends on the number of threads."""
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


def test_several_threads_at_once_give_the_same_bits(jobs):
    wanted = list(map(run, jobs))
    order = torch.randperm(3 * len(jobs)).remainder(len(jobs)).tolist()
    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=(2,)) as pool:
        for k, found in zip(order, pool.map(run, [jobs[k] for k in order]), strict=True):
            torch.testing.assert_close(found, wanted[k], rtol=0, atol=0)


def test_an_op_leaves_denormals_switched_on(jobs):
    for job in jobs:
        job()
    assert (torch.full((2**17,), 1e-30) * 1e-10).all()


def test_after_a_fork_of_a_process_that_has_used_threads(jobs):
    wanted = list(map(run, jobs))
    in_forked_child(lambda: assert_close(list(map(run, jobs)), wanted))


def test_after_a_fork_in_the_middle_of_another_threads_op():
    x, done = points(300, 512), threading.Event()
    wanted = lf.logmap0(x)

    def keep_busy():
        while not done.is_set():
            lf.logmap0(x)

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            for _ in range(10):
                in_forked_child(lambda: assert_close(lf.logmap0(x), wanted))
        finally:
            done.set()
    busy.result()


@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_in_dataloader_workers(start, workers):
    """Results come back through shared memory, the large ones out of a buffer that is kept."""
    x = points(600, 512)
    jobs = [partial(lf.logmap0, x), partial(lf.pairwise_dist, x, x), partial(lf.nearest, x, x, 3)]
    wanted = list(map(run, jobs))
    loader = torch.utils.data.DataLoader(
        jobs,
        None,
        collate_fn=run,
        num_workers=workers,
        multiprocessing_context=start,
        timeout=120,
    )
    assert_close(list(loader), wanted)
