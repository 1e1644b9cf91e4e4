"""Interleaved timing: every contender runs in every round, so drift hits all alike."""

import ctypes
import platform
import re
import statistics
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import lorentzflow as lf

Run = Callable[[], object]
OURS = "lorentzflow"
LIMIT = "limit"
# Ours, the baselines, and perhaps the limit: a plain pass over the same bytes, or the bare GEMMs.
Comparison = dict[str, Run]


def keep_pages() -> None:
    """Tells glibc to keep freed memory, or large cases would measure page faults."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(mmap_max, 0)
    ctypes.CDLL(None).mallopt(trim_threshold, -1)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.machine()
    return f"{name} at {lf.build_info()['cpu_isa']}, {torch.get_num_threads()} threads"


class Report:
    """Prints lines, and saves after each, so that a run which is cut short keeps what it has."""

    def __init__(self, folder: Path | None, name: str, device: torch.device) -> None:
        self._path = folder / name if folder else None
        self._text = ""
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        self.add(f"{hardware(device)}, torch {torch.__version__}, float32\n")

    def add(self, line: str) -> None:
        print(line, flush=True)
        self._text += line + "\n"
        if self._path:
            self._path.write_text(self._text, encoding="utf-8")


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False)


@cache
def _larger_than_l2(device: torch.device) -> Tensor:
    size = torch.cuda.get_device_properties(device).L2_cache_size
    return torch.empty(2 * size, dtype=torch.int8, device=device)


def _seconds_per_call(run: Run, calls: int, device: torch.device) -> float:
    if device.type != "cuda":
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls
    # The flush is waited for: behind it, a small op's launch cost would be hidden.
    _larger_than_l2(device).zero_()
    torch.cuda.synchronize(device)
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # A training step wakes autograd's thread once, not once for each op.
    with torch.autograd.set_multithreading_enabled(False):
        begin.record()
        run()
        end.record()
    end.synchronize()
    return float(begin.elapsed_time(end)) / 1e3


def _probe(run: Run, device: torch.device) -> list[float]:
    """Two times after a warm-up."""
    run()
    return [_seconds_per_call(run, 1, device) for _ in range(2)]


def _not_worth_repeating(probes: dict[str, list[float]]) -> set[str]:
    once = {name: min(times) for name, times in probes.items()}
    baselines = once.keys() - {OURS, LIMIT}
    outclassed = max(3 * min(once[name] for name in baselines), 0.01)
    return {name for name in once if once[name] > (outclassed if name in baselines else 5)}


def measure(
    comparison: Comparison, device: torch.device, seconds: float, prune: bool = False
) -> dict[str, dict[str, float]]:
    """Each contender's median time in µs, and its interquartile range as a share of that.

    With ``prune``, two calls are all that is timed of a baseline that takes three times as long as
    another, and of any other contender that takes over five seconds.
    """
    probes = {name: _probe(run, device) for name, run in comparison.items()}
    dropped = _not_worth_repeating(probes) if prune else set()
    once = {name: min(times) for name, times in probes.items() if name not in dropped}
    calls = {name: max(1, int(2e-3 / once[name])) if device.type == "cpu" else 1 for name in once}
    # An untimed call first, or a short run would depend on what the one before it left in cache.
    primed = {name for name in once if device.type == "cpu" and once[name] < 0.02}
    round_seconds = sum(max(once[name] * (calls[name] + (name in primed)), 2e-4) for name in once)
    samples = {name: probes[name] if name in dropped else [] for name in comparison}
    for _ in range(min(200, max(5 if round_seconds < 2 else 3, int(seconds / round_seconds)))):
        for name in once:
            if name in primed:
                comparison[name]()
            samples[name].append(_seconds_per_call(comparison[name], calls[name], device))
    quartiles = {name: statistics.quantiles(times, n=4) for name, times in samples.items()}
    return {
        name: {"us": median * 1e6, "spread": (high - low) / median}
        for name, (low, median, high) in quartiles.items()
    }
