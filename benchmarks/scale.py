"""python -m benchmarks.scale: info_nce with backward as the batch grows, with memory and error.

The baselines are eager PyTorch in float32 and, on a GPU, with TF32. They are left out where
their matrices would not fit.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import baselines
from benchmarks.cells import TEMPERATURE, random_points
from benchmarks.harness import OURS, Report, Run, measure
from benchmarks.memory import peak_bytes
from benchmarks.pairs import our_loss

Loss = Callable[[Tensor, Tensor, float, float, bool], Tensor]
CURV = 1.0
# What a baseline holds at its peak, in N×M matrices.
BASELINE_MATRICES = 8
CHECKED_ROWS = 256


def step(loss: Loss, x: Tensor, y: Tensor, precision: str = "highest") -> tuple[Tensor, ...]:
    torch.set_float32_matmul_precision(precision)
    try:
        return torch.autograd.grad(loss(x, y, CURV, TEMPERATURE, False), (x, y))
    finally:
        torch.set_float32_matmul_precision("highest")


def exact_gradient(x: Tensor, y: Tensor) -> Tensor:
    """Of the first rows of x, which depend on no other row of x, in float64."""

    def lifted(space: Tensor) -> Tensor:
        return torch.cat([(1 / CURV + space.square().sum(-1, keepdim=True)).sqrt(), space], -1)

    rows = x[:CHECKED_ROWS, 1:].detach().double().requires_grad_()
    others = lifted(y[:, 1:].detach().double())
    loss = baselines.info_nce(lifted(rows), others, CURV, TEMPERATURE, False)
    return torch.autograd.grad(loss * len(rows) / len(x), rows)[0]


def gradient_error(run: Callable[[], tuple[Tensor, ...]], x: Tensor, exact: Tensor) -> float:
    gradient, rows = run()[0][:CHECKED_ROWS].double(), x[:CHECKED_ROWS].detach().double()
    # A baseline has a gradient for the time column, which follows from the space components.
    found = gradient[:, 1:] + gradient[:, :1] * rows[:, 1:] / rows[:, :1]
    return float((found - exact).norm() / exact.norm())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rows", type=int, nargs="+", default=[4096, 16384, 32768, 131072])
    parser.add_argument("--dim", type=int, default=512)
    parser.add_argument("--out", type=Path, help="a folder for scale.md")
    options = parser.parse_args()
    device = torch.device(options.device)
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 8e9

    report = Report(options.out, "scale.md", device)
    report.add("| size | contender | ms | MB beyond inputs and gradients | gradient's error |")
    report.add("|---|---|--:|--:|--:|")
    for n in options.rows:
        x, y = (random_points(n, options.dim, device, 4.0).requires_grad_() for _ in range(2))
        steps = {OURS: partial(step, our_loss, x, y)}
        if BASELINE_MATRICES * 4 * n * n < room:
            steps["float32"] = partial(step, baselines.info_nce, x, y)
            if device.type == "cuda":
                steps["TF32"] = partial(step, baselines.info_nce, x, y, "high")
        exact = exact_gradient(x, y)
        peaks = {name: peak_bytes(run, device) - x.nbytes - y.nbytes for name, run in steps.items()}
        runs: dict[str, Run] = {**steps}
        for name, time in measure(runs, device, 1.0).items():
            error = gradient_error(steps[name], x, exact)
            cells = f"{time['us'] / 1e3:.2f} | {peaks[name] / 1e6:.0f} | {error:.1e}"
            report.add(f"| {n}×{n}×{options.dim} | {name} | {cells} |")


if __name__ == "__main__":
    main()
