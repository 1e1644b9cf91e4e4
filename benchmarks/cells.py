"""What is measured: a cell names an op and how to call it, and a builder makes its work."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import lorentzflow as lf
from benchmarks.harness import Run

Function = Callable[..., Any]
Scalar = float | Tensor
TEMPERATURE = 0.07

DIRECT = ("lf", "compile", "autocast")
WAYS = (*DIRECT, "meru", "geoopt", "flow_matching", "nn")
DTYPES = ("float32", "bfloat16", "float64")
# Strided rows are the left half of a wider tensor. Transposed ones are stored column by column.
UNBROADCAST = ("contiguous", "strided", "transposed")
LAYOUTS = (*UNBROADCAST, "broadcast")


@dataclass(frozen=True)
class Cell:
    op: str
    shape: tuple[int, ...]
    backward: bool = False
    way: str = "lf"
    dtype: str = "float32"
    layout: str = "contiguous"
    learnt: bool = False
    """Whether the curvature, and a loss's temperature, are tensors that take a gradient."""
    curv: float = 1.0

    @property
    def name(self) -> str:
        notes = [
            self.op + " + backward" * self.backward,
            {"compile": "in torch.compile", "autocast": "under autocast"}.get(self.way),
            self.dtype != "float32" and self.dtype,
            self.layout != "contiguous" and self.layout,
            self.learnt and "learnt curvature",
        ]
        return ", ".join(note for note in notes if note)

    @property
    def size(self) -> str:
        return "×".join(map(str, self.shape))


@dataclass
class Work:
    """Functions of ``inputs`` that all return the same tensor, or tuple of tensors."""

    ours: Function
    plain: Function
    inputs: list[Any]
    limit: Run | None = None
    """By default, a plain pass over the inputs, the results and their gradients."""
    peers: dict[str, Function] = field(default_factory=dict)
    compile_whole: bool = True
    """False where a peer compiles the body of a loop, or there is nothing to fuse."""


def random_points(rows: int, dim: int, device: torch.device, radius: float = 2.0) -> Tensor:
    return lf.expmap0(torch.randn(rows, dim, device=device) * (radius / dim**0.5))


class Inputs:
    """Makes a cell's tensors, in its dtype and layout."""

    def __init__(self, cell: Cell, device: torch.device) -> None:
        self.cell, self.device = cell, device
        self.dtype: torch.dtype = getattr(torch, cell.dtype)
        self.wide = torch.promote_types(self.dtype, torch.float32)
        self.curv = self.scalar(cell.curv)

    def scalar(self, value: float) -> Scalar:
        return self.parameter(value) if self.cell.learnt else value

    def parameter(self, value: float) -> Tensor:
        tensor = torch.tensor(value, dtype=self.wide, device=self.device)
        return tensor.requires_grad_(self.cell.backward)

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.wide, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, dtype=self.wide, device=self.device)

    def labels(self, classes: int, *shape: int) -> Tensor:
        return torch.randint(classes, shape, device=self.device)

    def points(self, rows: int, dim: int) -> Tensor:
        return lf.expmap0(self.noise(rows, dim) * (2 / dim**0.5), self.cell.curv)

    def given(self, tensor: Tensor) -> Tensor:
        """``tensor`` as an op receives it."""
        tensor = tensor.to(self.dtype).contiguous()
        if self.cell.layout == "strided":
            tensor = torch.cat([tensor, tensor], -1).chunk(2, -1)[0]
        elif self.cell.layout == "transposed":
            tensor = tensor.mT.contiguous().mT
        return tensor.detach().requires_grad_(self.cell.backward)


@dataclass(frozen=True)
class Op:
    """A builder, and the cells that it can build."""

    build: Callable[[Inputs], Work]
    family: str
    """How its shape is read, and drawn: see ``sweep.SHAPES``."""
    ways: tuple[str, ...] = DIRECT
    layouts: tuple[str, ...] = UNBROADCAST
    has_backward: bool = True
    has_curvature: bool = True
