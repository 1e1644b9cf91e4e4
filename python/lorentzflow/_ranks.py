"""Exchanges a contrastive loss's rows between the ranks of a process group."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.distributed import ProcessGroup


class GroupReference:
    """A process group that can be copied and pickled, which the group itself cannot."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group: ProcessGroup | None = group
        self._ranks: list[int] | None = None  # None is the world, whatever its size is by then
        if isinstance(group, ProcessGroup) and group is not distributed.group.WORLD:
            self._ranks = distributed.get_process_group_ranks(group)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GroupReference":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"_group": None, "_ranks": self._ranks}

    def resolve(self) -> ProcessGroup | None:
        """The group; after unpickling, this process's group of the same ranks."""
        if self._group is not None:
            return self._group
        if self._ranks is None:
            return distributed.group.WORLD
        for group, ranks in distributed.distributed_c10d._world.pg_group_ranks.items():
            if isinstance(group, ProcessGroup) and list(ranks) == self._ranks:
                return group
        raise RuntimeError(
            f"This loss was pickled with a group of the ranks {self._ranks}, and this process is "
            "in no such group: set its group attribute"
        )


def is_alone(group: ProcessGroup) -> bool:
    """Then there is nothing to exchange."""
    return distributed.get_world_size(group) == 1


def on_all_ranks(
    op: str,
    work: Callable[[], Sequence[float] | Tensor],
    size: int,
    device: torch.device,
    group: ProcessGroup,
) -> Tensor:
    """Each rank's ``size`` numbers from ``work``. If it raises on one, all raise, so none waits."""
    own = torch.zeros(size + 1, dtype=torch.float64, device=device)
    everyone = own.new_empty((distributed.get_world_size(group), size + 1))
    try:
        own[1:] = torch.as_tensor(work(), dtype=torch.float64)
    except Exception:
        own[0] = 1
        raise
    finally:
        distributed.all_gather_into_tensor(everyone.view(-1), own, group=group)
    for rank, failed in enumerate(everyone[:, 0].tolist()):
        if failed:
            raise ValueError(f"{op}: on rank {rank}, the call failed; its error says why")
    return everyone[:, 1:]


def group_loss(own: Tensor, total: Tensor, divisor: Tensor | None, group: ProcessGroup) -> Tensor:
    """``total / divisor``, where ``own`` is this rank's part of ``total``.

    The value is the group's. The gradient is this rank's share, times what DDP divides by.
    """
    share = (own - own.detach()).double() * distributed.get_world_size(group)
    if divisor is None:
        return total + share
    # A mean of nothing is NaN with a zero gradient, as on one process.
    return total / divisor + share / divisor.clamp(min=1)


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
