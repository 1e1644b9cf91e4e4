"""Runs a check in a forked process, so that a crash or a hang is one failed test."""

import multiprocessing

import torch


def in_forked_child(check, *arguments):
    def child():
        # As a DataLoader's workers do: OpenMP's threads, PyTorch's too, do not survive a fork.
        torch.set_num_threads(1)
        check(*arguments)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(120)
    code = process.exitcode
    process.kill()
    assert code == 0, f"the child {'hangs' if code is None else f'ended with code {code}'}"
