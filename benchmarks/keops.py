"""KeOps's reductions, which hold no N×M matrix either. They compete if pykeops is installed."""

import importlib.util
from typing import Any

import torch
from torch import Tensor

from benchmarks import baselines
from benchmarks.cells import Function, Inputs, Scalar

# KeOps forms each product on its own, with no GEMM, which pays only for narrow points.
WIDEST = 64


def peer(function: Function, make: Inputs) -> dict[str, Function]:
    cell = make.cell
    suits = cell.shape[-1] <= WIDEST and cell.dtype != "bfloat16" and cell.layout != "broadcast"
    return {"KeOps": function} if suits and importlib.util.find_spec("pykeops") else {}


def _cosh(x: Tensor, y: Tensor, curv: Scalar) -> Any:
    from pykeops.torch import LazyTensor

    rows = baselines.folded(x, curv).contiguous()
    return LazyTensor(rows[:, None]) | LazyTensor(y.contiguous()[None])


def nearest(x: Tensor, y: Tensor, k: int, curv: Scalar) -> Tensor:
    indices = _cosh(x.detach(), y.detach(), curv).argKmin(k, dim=1)
    return baselines.dist(x[:, None], y[indices], curv)


def diameter(x: Tensor, curv: Scalar) -> Tensor:
    with torch.no_grad():
        largest, partners = _cosh(x, x, curv).max_argmax(dim=1)
    row = largest.argmax()
    return baselines.dist(x[row], x[partners[row, 0]], curv)


def info_nce(
    x: Tensor, y: Tensor, curv: Scalar, temperature: Scalar, symmetric: bool, target: Tensor | None
) -> Tensor:
    cosh = (_cosh(x, y, curv) - 1).relu() + (1 + 2 * baselines.EPS)
    scale = torch.as_tensor(-1 / (curv**0.5 * temperature), dtype=x.dtype, device=x.device)
    logits = (cosh + (cosh * cosh - 1).sqrt()).log() * scale.reshape(1)
    total: Tensor = logits.logsumexp(dim=1).mean()
    if symmetric:
        total = (total + logits.logsumexp(dim=0).mean()) / 2
    return total + baselines.dist(x, y if target is None else y[target], curv).mean() / temperature
