"""python -m benchmarks.scale: the two main pair ops as the batch grows, with memory and error.

The baseline is the compiled formula in float32. On a GPU it also runs with TF32 and with bfloat16
products, which give up accuracy. Baselines are left out where their matrices would not fit.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

import lorentzflow as lf
from benchmarks import baselines
from benchmarks.cells import TEMPERATURE, Function, random_points
from benchmarks.harness import OURS, Report, compiled, measure
from benchmarks.memory import peak_bytes
from benchmarks.pairs import our_loss

CURV = 1.0
# What a baseline may hold at its peak, in N×M matrices, and the most rows that it is compiled for.
BASELINE_MATRICES, BASELINE_ROWS = 8, 16_384
CHECKED_ROWS = 256
Step = Callable[[], Tensor]


@contextmanager
def precision(name: str, device: torch.device) -> Iterator[None]:
    torch.set_float32_matmul_precision("high" if name == "TF32" else "highest")
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=name == "bfloat16"):
            yield
    finally:
        torch.set_float32_matmul_precision("highest")


def distances(function: Function, name: str, x: Tensor, y: Tensor) -> Tensor:
    with precision(name, x.device), torch.no_grad():
        found: Tensor = function(x, y, CURV)
    return found


def gradient(function: Function, name: str, x: Tensor, y: Tensor) -> Tensor:
    """Takes both gradients, and returns that of x."""
    with precision(name, x.device):
        return torch.autograd.grad(function(x, y, CURV, TEMPERATURE, False), (x, y))[0]


def lifted(space: Tensor) -> Tensor:
    return torch.cat([(1 / CURV + space.square().sum(-1, keepdim=True)).sqrt(), space], -1)


def distance_error(found: Tensor, x: Tensor, y: Tensor) -> float:
    """The worst relative error in the first rows, against float64."""
    rows, others = (lifted(side[:, 1:].detach().double()) for side in (x[:CHECKED_ROWS], y))
    return float(
        (found[:CHECKED_ROWS] / baselines.pairwise_dist(rows, others, CURV) - 1).abs().max()
    )


def gradient_error(found: Tensor, x: Tensor, y: Tensor) -> float:
    """Relative to its norm, in the first rows of x, which depend on no other row of x."""
    points = x[:CHECKED_ROWS].detach().double()
    rows = points[:, 1:].requires_grad_()
    loss = baselines.info_nce(
        lifted(rows), lifted(y[:, 1:].detach().double()), CURV, TEMPERATURE, False
    )
    exact = torch.autograd.grad(loss * len(rows) / len(x), rows)[0]
    # A baseline has a gradient for the time column, which follows from the space components.
    found = found[:CHECKED_ROWS].double()
    found = found[:, 1:] + found[:, :1] * points[:, 1:] / points[:, :1]
    return float((found - exact).norm() / exact.norm())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rows", type=int, nargs="+", default=[4096, 16_384, 131_072])
    parser.add_argument("--dims", type=int, nargs="+", default=[64, 512])
    parser.add_argument("--out", type=Path, help="a folder for scale.md")
    options = parser.parse_args()
    device = torch.device(options.device)
    on_gpu = device.type == "cuda"
    room = torch.cuda.mem_get_info(device)[0] if on_gpu else 8e9
    precisions = ("float32", "TF32", "bfloat16") if on_gpu else ("float32",)

    report = Report(options.out, "scale.md", device)
    report.add("| work | size | contender | ms | MB beyond inputs and results | error |")
    report.add("|---|---|---|--:|--:|--:|")
    ops: dict[str, tuple[Function, Function, Function, Function]] = {
        "pairwise_dist": (distances, lf.pairwise_dist, baselines.pairwise_dist, distance_error),
        "info_nce + backward": (gradient, our_loss, baselines.info_nce, gradient_error),
    }
    for work, dim, n in product(ops, options.dims, options.rows):
        call, ours, plain, error_of = ops[work]
        matrices_fit = n <= BASELINE_ROWS and BASELINE_MATRICES * 4 * n * n < room
        if call is distances and not matrices_fit:
            continue
        torch.compiler.reset()
        x, y = (random_points(n, dim, device, 4.0).requires_grad_() for _ in range(2))
        steps: dict[str, Step] = {OURS: partial(call, ours, "float32", x, y)}
        for name in precisions if matrices_fit else ():
            steps[f"compiled {name}"] = partial(call, compiled(plain), name, x, y)
        for name, time in measure({**steps}, device, 0.5).items():
            found = steps[name]()
            results = found.nbytes * (1 if call is distances else 2)
            extra = (peak_bytes(steps[name], device) - results) / 1e6
            cells = f"{time['us'] / 1e3:.3f} | {extra:.0f} | {error_of(found, x, y):.1e}"
            report.add(f"| {work} | {n}×{n}×{dim} | {name} | {cells} |")


if __name__ == "__main__":
    main()
