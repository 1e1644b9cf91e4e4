"""python -m benchmarks.memory: the peak memory of one call, beyond its inputs and gradients.

On the CPU it is the growth of the process's resident set, so each figure needs a fresh process.
"""

import argparse
import ctypes
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import lorentzflow as lf
from benchmarks.cells import random_points

OPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "info_nce": lambda x, y: lf.info_nce(x, y, temperature=0.07),
    "symmetric": lambda x, y: lf.info_nce(x, y, temperature=0.07, symmetric=True),
    "nearest": lambda x, y: lf.nearest(x.detach(), y.detach(), 10).values,
}


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """How far memory rose during ``run``."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident("VmRSS")
    run()
    return _resident("VmHWM") - before


def in_fresh_process(op: str, rows: int, dim: int) -> float:
    """The megabytes that this command reports on the CPU."""
    options = ["--device=cpu", f"--op={op}", f"--rows={rows}", f"--dim={dim}"]
    table = subprocess.check_output([sys.executable, "-m", __name__, *options], text=True)
    return float(table.splitlines()[-1].split("|")[3])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--op", choices=OPS, default="info_nce")
    parser.add_argument("--rows", type=int, default=32768)
    parser.add_argument("--dim", type=int, default=32)
    options = parser.parse_args()
    device = torch.device(options.device)

    def run(x: Tensor, y: Tensor) -> None:
        result = OPS[options.op](x, y)
        if result.requires_grad:
            result.backward()

    def inputs(rows: int) -> list[Tensor]:
        return [random_points(rows, options.dim, device).requires_grad_() for _ in range(2)]

    run(*inputs(16))  # loads the code
    x, y = inputs(options.rows)
    peak = peak_bytes(lambda: run(x, y), device)
    peak -= sum(side.grad.nbytes for side in (x, y) if side.grad is not None)
    print(
        "| op | size | MB beyond inputs and gradients | MB of one N×M matrix |\n|---|---|--:|--:|"
    )
    size = f"{options.rows}×{options.rows}×{options.dim}"
    print(f"| {options.op} | {size} | {peak / 1e6:.1f} | {4 * options.rows**2 / 1e6:.0f} |")


if __name__ == "__main__":
    main()
