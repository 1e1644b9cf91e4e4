"""The contrastive loss in either layout, on one process or across a group."""

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.distributed import ProcessGroup

from lorentzflow._checks import described
from lorentzflow._native import Scalar, call_for_all, constant
from lorentzflow._ranks import (
    Inputs,
    agree_on_counts,
    describe,
    is_alone,
    on_all_ranks,
    own_rows_first,
)
from lorentzflow.ops._shared_sides import counted, one_sided, reduced

# An ignore_index that no label equals; the kernels then need not count the rows.
IGNORE_NOTHING = -(2**63)


def _check_reduction(reduction: str) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"info_nce: reduction must be 'none', 'mean' or 'sum', got {reduction!r}")


def contrastive(
    x: Tensor,
    y: Tensor,
    target: Tensor | None,
    *,
    space_only: bool,
    curv: Scalar,
    temperature: Scalar,
    symmetric: bool,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    group: ProcessGroup | None = None,
) -> Tensor:
    """See ``lorentzflow.info_nce``."""
    if isinstance(label_smoothing, Tensor):
        raise ValueError("info_nce: label_smoothing must be a float between 0 and 1, got a tensor")
    ignored = -1 if target is None else ignore_index

    def fused(
        rows: Tensor, columns: Tensor, labels: Tensor | None, how: str, both_ways: bool = False
    ) -> Tensor:
        # vmap can join unreduced losses into one call.
        apart = how != "none" and torch._C._are_functorch_transforms_active()
        loss = call_for_all(
            "info_nce",
            (rows, columns, labels),
            (curv, temperature),
            symmetric=both_ways,
            reduction="none" if apart else how,
            label_smoothing=constant(label_smoothing),
            ignore_index=ignored,
            space_only=space_only,
        )[0]
        return reduced(loss, labels, how, ignored) if apart else loss

    def local(rows: Tensor, columns: Tensor, both_ways: bool, how: str) -> Tensor:
        if both_ways:
            return fused(rows, columns, target, how, both_ways)
        return one_sided(fused, rows, columns, target, how, ignored)

    if group is None or is_alone(group):
        _check_reduction(reduction)
        return local(x, y, symmetric, reduction)

    def own_inputs() -> Inputs:
        _check_reduction(reduction)
        for name, value in (("x", x), ("y", y), ("target", x if target is None else target)):
            if not isinstance(value, Tensor):
                raise TypeError(f"info_nce: {name} must be a tensor, got {described(value)}")
        labels = None if target is None else target.long()[counted(target, ignore_index)]
        return describe(x, y, labels, symmetric)

    device = next((rows.device for rows in (x, y) if isinstance(rows, Tensor)), torch.device("cpu"))
    everyone = on_all_ranks(own_inputs, len(Inputs._fields), device, group).long().tolist()
    counts = agree_on_counts([Inputs(*inputs) for inputs in everyone])
    directions = [(x, own_rows_first(y, counts, group))]
    if symmetric:
        directions.append((y, own_rows_first(x, counts, group)))

    losses: Tensor

    def own_totals() -> Tensor:
        nonlocal losses
        parts = [local(rows, columns, False, "none") for rows, columns in directions]
        losses = (parts[0] + parts[1]) / 2 if symmetric else parts[0]
        total = losses.detach().sum().double()
        if target is None:
            return torch.stack([total, torch.full_like(total, losses.numel())])
        return torch.stack([total, counted(target, ignore_index).expand_as(losses).sum().double()])

    total, rows = on_all_ranks(own_totals, 2, device, group).sum(0)
    if reduction == "none":
        return losses
    # The value is the group's. The gradient is this rank's share, times what DDP divides by.
    own = losses.sum()
    loss: Tensor = total + (own - own.detach()) * distributed.get_world_size(group)
    return (loss / rows if reduction == "mean" else loss).to(own.dtype)
