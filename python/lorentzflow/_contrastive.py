"""The contrastive loss in either layout, on one process or across a group."""

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.distributed import ProcessGroup

from lorentzflow._native import Scalar, call, constant, gradient_mask
from lorentzflow._ranks import agree_on_counts, is_alone, own_rows_first
from lorentzflow._shared_sides import one_sided

_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}


def contrastive(
    x: Tensor,
    y: Tensor,
    target: Tensor | None,
    layout: tuple[int, ...],
    *,
    curv: Scalar,
    temperature: Scalar,
    symmetric: bool,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    group: ProcessGroup | None = None,
) -> Tensor:
    """See ``lorentzflow.info_nce``."""
    if reduction not in _REDUCTIONS:
        raise ValueError(f"info_nce: reduction must be 'none', 'mean' or 'sum', got {reduction!r}")

    ignored = -1 if target is None else ignore_index

    def fused(
        rows: Tensor, columns: Tensor, labels: Tensor | None, how: str, both_ways: bool = False
    ) -> Tensor:
        return call(
            "info_nce" if labels is None else "info_nce with target",
            (rows, columns) if labels is None else (rows, columns, labels),
            (curv, temperature, constant(label_smoothing)),
            (
                *layout,
                int(both_ways),
                _REDUCTIONS[how],
                ignored,
                gradient_mask(rows, columns, curv, temperature),
            ),
        )[0]

    def local(rows: Tensor, columns: Tensor, both_ways: bool, how: str) -> Tensor:
        if both_ways:
            return fused(rows, columns, target, how, both_ways)
        return one_sided(fused, rows, columns, target, how, ignored)

    if group is None or is_alone(group):
        return local(x, y, symmetric, reduction)

    counts = agree_on_counts(x, y, target, symmetric, ignore_index, group)
    losses = local(x, own_rows_first(y, counts, group), False, "none")
    if symmetric:
        losses = (losses + local(y, own_rows_first(x, counts, group), False, "none")) / 2
    if reduction == "none":
        return losses

    own = losses.sum()
    rows = losses.numel() if target is None else (target != ignore_index).expand_as(losses).sum()
    totals = torch.stack([own.detach().double(), own.new_zeros((), dtype=torch.float64) + rows])
    distributed.all_reduce(totals, group=group)
    # The value is the group's. The gradient is this rank's share, times what DDP divides by.
    loss = totals[0] + (own - own.detach()) * distributed.get_world_size(group)
    return (loss / totals[1] if reduction == "mean" else loss).to(own.dtype)
