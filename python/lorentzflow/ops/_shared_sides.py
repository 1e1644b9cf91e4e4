"""Pair ops whose batch entries share a side.

The kernels prepare a side, and write its gradient, once for each batch entry. Against few rows on
the other side that would be most of the time and memory, so such batches become more rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lorentzflow._native import Scalar, call

# (x, y, target, reduction) -> loss
Loss = Callable[[Tensor, Tensor, Tensor | None, str], Tensor]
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
    loss: Loss, x: Tensor, y: Tensor, target: Tensor | None, reduction: str, ignore_index: int
) -> Tensor:
    """Runs ``loss``. With no ``target``, ``ignore_index`` must be negative."""
    batched = isinstance(x, Tensor) and isinstance(y, Tensor) and max(x.dim(), y.dim()) > 2
    batch = _batch_of(x, y) if batched else None
    if batch is None or not (batch.x_only or batch.y_only):
        return loss(x, y, target, reduction)
    rows = [*torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.size(-2)]
    if not _labels_fit(target, rows, y.size(-2)):
        return loss(x, y, target, reduction)
    labels = (torch.arange(rows[-1], device=x.device) if target is None else target).expand(rows)

    if not batch.y_only:
        found = loss(
            batch.as_rows(batch.x), batch.as_rows(batch.y), batch.as_rows(labels), reduction
        )
        if reduction != "none":
            return found
        places = (*batch.order, len(rows) - 1)
        found = found.reshape([rows[k] for k in places])
        return found.movedim(tuple(range(len(rows))), places).contiguous()

    # Each y has softmaxes of its own, so a shared x goes to a few of them at a time.
    k = batch.y_only[0]
    step = max(1, _MOST_REPEATED * rows[k] // max(1, labels.numel() * x.size(-1)))
    if step >= rows[k]:
        return loss(x, y, target, reduction)
    parts = zip(batch.y.split(step, k), labels.split(step, k), strict=True)
    losses = torch.cat([one_sided(loss, batch.x, *part, "none", ignore_index) for part in parts], k)
    return reduced(losses, labels, reduction, ignore_index)


def reduced(losses: Tensor, target: Tensor | None, reduction: str, ignore_index: int) -> Tensor:
    """The rows' losses as ``reduction`` asks. A mean leaves out the rows that are ignored."""
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if target is None:
        return losses.mean()
    return losses.sum() / counted(target, ignore_index).expand_as(losses).sum()


def counted(target: Tensor, ignore_index: int) -> Tensor:
    """The labels that are not ignored, as a mask."""
    # In the labels' own dtype ignore_index would wrap around: -100 is 156 as a uint8.
    return target.long() != ignore_index


def _labels_fit(target: Tensor | None, rows: list[int], classes: int) -> bool:
    if target is None:
        return rows[-1] <= classes
    if not isinstance(target, Tensor) or not 0 < target.dim() <= len(rows):
        return False
    sizes = zip(reversed(target.shape), reversed(rows), strict=False)
    return target.size(-1) == rows[-1] and all(own == 1 or own == size for own, size in sizes)
