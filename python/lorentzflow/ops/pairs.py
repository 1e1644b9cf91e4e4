"""Ops on every pair of a row of ``x`` and a row of ``y``. Batch dimensions broadcast."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lorentzflow._native import INTEGERS, Scalar, call_for_all, under_autocast
from lorentzflow.ops._contrastive import contrastive
from lorentzflow.ops._shared_sides import pairwise


class Nearest(NamedTuple):
    """The result of :func:`nearest`; both have shape ``(..., N, k)``."""

    values: Tensor
    indices: Tensor


def pairwise_dist(x: Tensor, y: Tensor, curv: Scalar = 1.0) -> Tensor:
    """All distances: ``(..., N, D+1), (..., M, D+1) -> (..., N, M)``."""
    return pairwise("pairwise_dist", x, y, curv, space_only=False)


def nearest(x: Tensor, y: Tensor, k: int = 1, curv: Scalar = 1.0) -> Nearest:
    """For each row of ``x``, its ``k`` nearest rows of ``y``, nearest first, with no N×M matrix.

    Ties go to the lower index, and NaN comes last.
    """
    if not isinstance(k, INTEGERS):
        raise TypeError(f"nearest: k must be an integer, got {k!r}")
    return Nearest(*call_for_all("nearest", (x, y), (curv,), k=operator.index(k)))


def diameter(x: Tensor, curv: Scalar = 1.0) -> Tensor:
    """The largest distance between two rows, with no N×N matrix: ``(..., N, D+1) -> (...)``."""
    if isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16):
        # Rounding first would make ties, which would share the farthest pair's gradient.
        wide = diameter(x.float(), curv)
        dtype = torch.result_type(x, curv) if isinstance(curv, Tensor) else x.dtype
        return wide.to(under_autocast(dtype, x))
    return call_for_all("farthest", (x, x), (curv,))[0].amax((-2, -1))


def info_nce(
    x: Tensor,
    y: Tensor,
    target: Tensor | None = None,
    *,
    curv: Scalar = 1.0,
    temperature: Scalar,
    symmetric: bool = False,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``cross_entropy(-pairwise_dist(x, y) / temperature, target)``, with no N×M matrix.

    Args:
        x: shape ``(..., N, D+1)``.
        y: shape ``(..., M, D+1)``.
        target: for each row of ``x``, its row of ``y``; ``None`` pairs row i with row i.
        symmetric: average with the loss of ``y`` against ``x``. Needs N = M and no ``target``.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for shape ``(..., N)``.
        label_smoothing: as in ``cross_entropy``.
        ignore_index: rows with this target add nothing, and are left out of the mean.
        group: a ``torch.distributed`` group whose ranks all supply negatives. ``target`` indexes
            the local ``y``. Every rank returns the global loss, its gradient scaled for
            DistributedDataParallel's averaging; ``"none"`` returns the local rows.

    >>> x = expmap0(torch.eye(3))
    >>> info_nce(x, x, temperature=0.5)
    tensor(0.0925)
    """
    return contrastive(
        x,
        y,
        target,
        space_only=False,
        curv=curv,
        temperature=temperature,
        symmetric=symmetric,
        reduction=reduction,
        label_smoothing=label_smoothing,
        ignore_index=ignore_index,
        group=group,
    )
