"""Ops on every pair of a row of ``x`` and a row of ``y``. Batch dimensions broadcast."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lorentzflow._native import INTEGERS, Scalar, call_for_all, under_autocast
from lorentzflow.ops._contrastive import contrastive, sigmoid
from lorentzflow.ops._matching import Ids, Matching
from lorentzflow.ops._shared_sides import pairwise


class Nearest(NamedTuple):
    """The result of :func:`nearest`; both have shape ``(..., N, k)``."""

    values: Tensor
    indices: Tensor


def pairwise_dist(x: Tensor, y: Tensor, curv: Scalar = 1.0) -> Tensor:
    """All distances: ``(..., N, D+1), (..., M, D+1) -> (..., N, M)``."""
    return pairwise("pairwise_dist", x, y, curv, space_only=False)


def pairwise_lorentzian_sqdist(x: Tensor, y: Tensor, curv: Scalar = 1.0) -> Tensor:
    """``-2/κ - 2·<x, y>`` for every pair: ``(..., N, D+1), (..., M, D+1) -> (..., N, M)``."""
    return pairwise("pairwise_lorentzian_sqdist", x, y, curv, space_only=False)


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
    positives: Ids | None = None,
    exclude: Ids | None = None,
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
        positives: in place of ``target``, integer ids of shapes ``(..., N)`` and ``(..., M)``. A
            row's target is uniform over the rows of ``y`` with its id that are not excluded, and a
            row with none is ignored.
        exclude: another such pair. Entries whose ids are equal leave the softmax, except a row's
            ``target``, or its diagonal if there is neither ``target`` nor ``positives``.
        symmetric: average with the loss of ``y`` against ``x``; there is then no ``target``.
            Without ``positives``, rows of ``y`` past N are only negatives for ``x``.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for shape ``(..., N)``.
        label_smoothing: as in ``cross_entropy``, over the entries that are not excluded.
        ignore_index: rows with this target add nothing, and are left out of the mean.
        group: a ``torch.distributed`` group whose ranks all supply negatives. ``target`` indexes
            the local ``y``, and ids are compared across ranks. Every rank returns the global loss,
            its gradient scaled for DistributedDataParallel's averaging; ``"none"`` returns the
            local rows.

    >>> x = expmap0(torch.eye(3))
    >>> info_nce(x, x, temperature=0.5)
    tensor(0.0925)
    >>> ids = torch.tensor([7, 7, 8])  # the first two rows are not each other's negatives
    >>> info_nce(x, x, temperature=0.5, exclude=(ids, ids))
    tensor(0.0624)
    """
    return contrastive(
        x,
        y,
        Matching(target, positives, exclude),
        space_only=False,
        curv=curv,
        temperature=temperature,
        symmetric=symmetric,
        reduction=reduction,
        label_smoothing=label_smoothing,
        ignore_index=ignore_index,
        group=group,
    )


def sigmoid_loss(
    x: Tensor,
    y: Tensor,
    *,
    curv: Scalar = 1.0,
    temperature: Scalar,
    bias: Scalar = 0.0,
    positives: Ids | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """SigLIP's loss, ``Σ softplus(-s·(bias - d/temperature)) / N``, with no N×M matrix.

    The sum is over all pairs, with s = 1 for a positive and -1 for any other. Batch entries are
    averaged.

    Args:
        x: shape ``(..., N, D+1)``.
        y: shape ``(..., M, D+1)``.
        bias: a float or a tensor of one value, which gets a gradient as ``temperature`` does.
        positives: integer ids of shapes ``(..., N)`` and ``(..., M)``; a pair is a positive if its
            ids are equal. ``None`` pairs row i with row i, and needs N ≤ M.
        group: as in :func:`info_nce`. N then counts the rows of every rank.

    >>> x = expmap0(torch.eye(3))
    >>> sigmoid_loss(x, x, temperature=0.5, bias=1.0)
    tensor(0.5608)
    """
    return sigmoid(x, y, positives, curv=curv, temperature=temperature, bias=bias, group=group)
