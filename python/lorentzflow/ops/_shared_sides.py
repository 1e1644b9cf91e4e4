"""Pair ops whose batch entries share a side.

The kernels prepare a side, and write its gradient, once for each batch entry. Against few rows on
the other side that would be most of the time and memory, so such batches become more rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lorentzflow._native import Scalar, call
from lorentzflow.ops._matching import Matching, counted

# (x, y, matching, reduction) -> loss
Loss = Callable[[Tensor, Tensor, Matching, str], Tensor]
# The elements of a shared x that one call of a loss may repeat.
_MOST_REPEATED = 1 << 22


class _Batch(NamedTuple):
    """Both sides with as many dimensions, and the batch dimensions along which each varies."""

    x: Tensor
    y: Tensor
    both: list[int]
    x_only: list[int]
    y_only: list[int]

    @property
    def order(self) -> list[int]:
        return [*self.both, *self.x_only, *self.y_only]

    def as_rows(self, values: Tensor) -> Tensor:
        """Merges all but the ``both`` dimensions with the rows."""
        lead = len(self.order)
        return values.permute(*self.order, *range(lead, values.dim())).flatten(len(self.both), lead)


def _batch_of(x: Tensor, y: Tensor) -> _Batch | None:
    """None for arguments that the op will refuse."""
    if not isinstance(x, Tensor) or min(x.dim(), y.dim()) < 2 or x.size(-1) != y.size(-1):
        return None
    dims = max(x.dim(), y.dim())
    batch = _Batch(x[(None,) * (dims - x.dim())], y[(None,) * (dims - y.dim())], [], [], [])
    for k in range(dims - 2):
        of_x, of_y = batch.x.size(k), batch.y.size(k)
        if of_x != of_y and of_x != 1 and of_y != 1:
            return None
        (batch.both if of_x == of_y else batch.x_only if of_y == 1 else batch.y_only).append(k)
    return batch


def pairwise(op: str, x: Tensor, y: Tensor, curv: Scalar, *, space_only: bool) -> Tensor:
    """Runs an op that gives ``(..., N, M)``."""
    # The kernels themselves take a y with no batch.
    batch = _batch_of(x, y) if isinstance(y, Tensor) and y.dim() > 2 else None
    if batch is None or not (
        (batch.x_only and x.size(-2) < x.size(-1)) or (batch.y_only and y.size(-2) < x.size(-1))
    ):
        return call(op, (x, y), (curv,), space_only=space_only)
    flat = call(
        op, (batch.as_rows(batch.x), batch.as_rows(batch.y)), (curv,), space_only=space_only
    )
    lead = len(batch.order)
    of_x = [batch.x.size(k) for k in (*batch.both, *batch.x_only, lead)]
    of_y = [batch.y.size(k) for k in (*batch.y_only, lead)]
    places = (*batch.both, *batch.x_only, lead, *batch.y_only, lead + 1)
    return flat.reshape(*of_x, *of_y).movedim(tuple(range(lead + 2)), places).contiguous()


def one_sided(
    loss: Loss, x: Tensor, y: Tensor, matching: Matching, reduction: str, ignore_index: int
) -> Tensor:
    """Runs ``loss``. With no target, ``ignore_index`` must be negative."""
    batched = isinstance(x, Tensor) and isinstance(y, Tensor) and max(x.dim(), y.dim()) > 2
    batch = _batch_of(x, y) if batched else None
    if batch is None or not (batch.x_only or batch.y_only):
        return loss(x, y, matching, reduction)
    rows = [*torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.size(-2)]
    if not _fits(matching, rows, batch.y.shape[:-1]):
        return loss(x, y, matching, reduction)
    spelt_out = matching
    if matching.target is None and matching.positives is None:
        spelt_out = Matching(torch.arange(rows[-1], device=x.device), None, matching.exclude)
    spelt_out = spelt_out.map(
        lambda ids: ids.expand(rows), lambda ids: ids.expand(batch.y.shape[:-1])
    )

    if not batch.y_only:
        merged = spelt_out.map(batch.as_rows, batch.as_rows)
        found = loss(batch.as_rows(batch.x), batch.as_rows(batch.y), merged, reduction)
        if reduction != "none":
            return found
        places = (*batch.order, len(rows) - 1)
        found = found.reshape([rows[k] for k in places])
        return found.movedim(tuple(range(len(rows))), places).contiguous()

    # Each y has softmaxes of its own, so a shared x goes to a few of them at a time.
    k, labels = batch.y_only[0], spelt_out.target
    if labels is None:  # only the op knows which rows have positives
        return loss(x, y, matching, reduction)
    step = max(1, _MOST_REPEATED * rows[k] // max(1, labels.numel() * x.size(-1)))
    if step >= rows[k]:
        return loss(x, y, matching, reduction)

    parts = []
    for index, part in enumerate(batch.y.split(step, k)):
        narrow = partial(torch.narrow, dim=k, start=index * step, length=part.size(k))
        own = spelt_out.map(narrow, narrow)
        parts.append(one_sided(loss, batch.x, part, own, "none", ignore_index))
    return reduced(torch.cat(parts, k), counted(labels, ignore_index), reduction)


def reduced(losses: Tensor, kept: Tensor | None, reduction: str) -> Tensor:
    """The rows' losses as ``reduction`` asks. A mean is over the mask ``kept``, or over all."""
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.mean() if kept is None else losses.sum() / kept.expand_as(losses).sum()


def _fits(matching: Matching, rows: list[int], columns: Sequence[int]) -> bool:
    """False for what the op will refuse, and for ids of a shared y that are not shared too."""
    if matching.target is not None:
        fits = _expands(matching.target, rows)
    else:
        fits = matching.positives is not None or rows[-1] <= columns[-1]
    return fits and all(_expands(a, rows) and _expands(b, columns) for a, b in matching.ids())


def _expands(values: Tensor, shape: Sequence[int]) -> bool:
    if not isinstance(values, Tensor) or not 0 < values.dim() <= len(shape):
        return False
    sizes = zip(reversed(values.shape), reversed(shape), strict=False)
    return values.size(-1) == shape[-1] and all(own == 1 or own == size for own, size in sizes)
