"""What the hardware allows: a plain pass over the same bytes, or the bare GEMMs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.cells import Inputs
from benchmarks.harness import Run

_ELEMENTWISE: tuple[Callable[..., Tensor], ...] = (torch.neg, torch.add, torch.addcmul)
_LARGEST_PRODUCT = 2**26


def in_turn(*runs: Run) -> Run:
    return runs[0] if len(runs) == 1 else lambda: [run() for run in runs]


def plain_pass(read: int, written: int, device: torch.device) -> Run:
    """One float32 op that moves as many bytes, in memory that is already there."""
    floats = (read + written) // 4
    if read > 4 * written:
        return torch.ones(floats, device=device).sum
    sources = min(3, max(1, round(read / written)))
    *inputs, out = torch.ones(sources + 1, floats // (sources + 1), device=device)
    return partial(_ELEMENTWISE[sources - 1], *inputs, out=out)


def plain_passes(read: int, written: int, gradients: int, device: torch.device) -> Run:
    """The forward pass and, if there are gradients to write, one that reads both its sides."""
    forward = plain_pass(read, written, device)
    if not gradients:
        return forward
    return in_turn(forward, plain_pass(read + written, gradients, device))


def bare_gemms(make: Inputs, n: int, m: int, dim: int, count: int) -> Run:
    """``count`` products; of three or more, the last two have the backward pass's shapes."""
    dtype = make.wide if make.cell.way == "autocast" else make.dtype
    x, y = make.noise(n, dim).to(dtype), make.noise(m, dim).to(dtype)
    parts = x.split(max(1, _LARGEST_PRODUCT // m))
    products = x.new_empty(len(parts[0]), m)
    panels = [(part, products[: len(part)]) for part in parts]

    def run() -> None:
        for part, out in panels:
            for _ in range(max(1, count - 2)):
                torch.mm(part, y.T, out=out)
            if count > 1:
                torch.mm(out, y)
                torch.mm(out.T, part)

    return run
