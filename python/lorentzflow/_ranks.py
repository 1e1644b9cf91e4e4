"""Exchanges the contrastive loss's rows between the ranks of a process group."""

import zlib
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.distributed import ProcessGroup


def is_alone(group: ProcessGroup) -> bool:
    """Then there is nothing to exchange."""
    return distributed.get_world_size(group) == 1


def agree_on_counts(
    x: Tensor,
    y: Tensor,
    target: Tensor | None,
    symmetric: bool,
    ignore_index: int,
    group: ProcessGroup,
) -> list[int]:
    """Returns each rank's rows of ``y``. Bad input on one raises on all, so that none waits."""
    if x.dim() < 2 or y.dim() < 2:
        raise ValueError(
            f"info_nce: x and y must have shape (..., rows, D+1), got {tuple(x.shape)} and "
            f"{tuple(y.shape)}"
        )
    if symmetric and target is not None:
        raise ValueError("info_nce: symmetric=True pairs row i with row i, so target must be None")
    low, high = 0, -1
    if target is not None and (labels := target[target != ignore_index]).numel() > 0:
        low, high = int(labels.min()), int(labels.max())
    # A gather of unequal sizes would hang or abort, and one of unequal dtypes would misread them.
    sent = [y, x if symmetric else y]
    kinds = [zlib.crc32(f"{r.dtype}{r.shape[:-2]}{r.size(-1)}".encode()) for r in sent]
    own = torch.tensor([x.size(-2), y.size(-2), y.size(-1), low, high, *kinds], device=x.device)
    everyone = [torch.empty_like(own) for _ in range(distributed.get_world_size(group))]
    distributed.all_gather(everyone, own, group=group)
    facts = torch.stack(everyone).tolist()

    for rank, (n, m, width, low, high, *kinds) in enumerate(facts):
        if width != facts[0][2]:
            problem = f"y has {width} columns, but on rank 0 it has {facts[0][2]}"
        elif kinds != facts[0][5:]:
            problem = "x or y has another dtype or shape than on rank 0; only the rows may differ"
        elif low < 0 or high >= m:
            problem = f"target has the label {low if low < 0 else high}, but y has {m} rows there"
        elif target is None and (n != m if symmetric else n > m):
            problem = f"row i of x pairs with row i of y, but x has {n} rows and y has {m}"
        else:
            continue
        raise ValueError(f"info_nce: on rank {rank}, {problem}")
    return [fact[1] for fact in facts]


def own_rows_first(rows: Tensor, counts: list[int], group: ProcessGroup) -> Tensor:
    """Every rank's rows. This rank's come first, so that its labels still index them."""
    padded = torch.nn.functional.pad(rows, (0, 0, 0, max(counts) - rows.size(-2)))
    gathered = _AllGather.apply(padded, group).unbind()  # type: ignore[no-untyped-call]
    parts = [part[..., :count, :] for part, count in zip(gathered, counts, strict=True)]
    rank = distributed.get_rank(group)
    return torch.cat(parts[rank:] + parts[:rank], dim=-2)


class _AllGather(torch.autograd.Function):
    """Stacks one tensor from each rank; each gets back the sum of the gradients of its own."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        stacked = own.new_empty((distributed.get_world_size(group), *own.shape))
        distributed.all_gather_into_tensor(stacked.view(-1), own.reshape(-1), group=group)
        return stacked

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, stacked: Tensor) -> tuple[Tensor, None]:
        own = stacked.new_empty(stacked.shape[1:])
        distributed.reduce_scatter_tensor(own.view(-1), stacked.reshape(-1), group=ctx.group)
        return own, None
