"""Runs lorentzflow's CUDA kernels on CPU tensors, by interpreting the PTX that nvcc compiled.

with simulated_gpu.on(arch=90) as counts:
    lf.info_nce(x, y, temperature=0.07).backward()
print(counts.launches, counts.instructions)

Whatever a GPU would refuse, or CUDA leaves undefined, raises a RuntimeError that names the cause,
the instruction and the kernel.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from lorentzflow import _C, build_info

if not find_spec("_simulated_gpu"):
    cause = build_info()["cpu_only_reason"] or "`make build-tests` has not been run"
    raise ModuleNotFoundError(f"the GPU simulator is not built, because {cause}")

import _simulated_gpu
from _simulated_gpu import Launch, backend, demangled, kernel_names, last_workspace_bytes, ptx_of

__all__ = ["Counts", "backend", "demangled", "kernel_names", "last_workspace_bytes", "on", "ptx_of"]


class Counts:
    """The work done so far within one ``on``. These are facts about the code, not times."""

    def __init__(self, arch: int, contract: bool) -> None:
        self.arch, self.contract = arch, contract
        self._log: list[Launch] = []

    @property
    def log(self) -> list[Launch]:
        """Each launch's own counts, with its ``name``, ``threads`` and ``shared_bytes``."""
        _collect()
        return self._log

    @property
    def launches(self) -> int:
        """Kernels, memsets and cuBLAS calls."""
        return len(self.log)

    @property
    def instructions(self) -> int:
        """32 for each instruction that a warp issues; mov, cvta and ld.param are free."""
        return sum(launch.instructions for launch in self.log)

    @property
    def tensor_macs(self) -> int:
        """Multiply-adds in mma and cuBLAS."""
        return sum(launch.tensor_macs for launch in self.log)

    @property
    def global_bytes(self) -> int:
        """The 32-byte sectors of each request of a warp, and each cuBLAS operand once."""
        return sum(launch.global_bytes for launch in self.log)

    @property
    def bank_conflicts(self) -> int:
        """Passes through shared memory beyond the fewest that each request's size needs."""
        return sum(launch.bank_conflicts for launch in self.log)


_counting: list[Counts] = []


def _collect() -> None:
    launches = _simulated_gpu.take_launches()
    for counts in _counting:
        counts._log += launches


@contextmanager
def on(arch: int = 90, *, contract: bool = True) -> Iterator[Counts]:
    """Sends every lorentzflow op on CPU tensors, in any thread, to an A100 (80) or an H100 (90).

    With ``contract``, every multiply and add that ptxas may fuse is fused; without, none is.
    """
    before = _C.cpu_levels().get(_C.cpu_isa(), backend)
    _simulated_gpu.choose_gpu(arch, contract)
    _collect()
    _counting.append(Counts(arch, contract))
    _simulated_gpu.watch_tensors(True)
    _C.set_cpu_backend(backend)
    try:
        yield _counting[-1]
    finally:
        _collect()
        _counting.pop()
        _C.set_cpu_backend(before)
        _simulated_gpu.watch_tensors(bool(_counting))
        if _counting:
            _simulated_gpu.choose_gpu(_counting[-1].arch, _counting[-1].contract)
