"""Exchanges the contrastive loss's rows between the ranks of a process group."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
            f"InfoNCELoss was pickled with a group of the ranks {self._ranks}, and this process is "
            "in no such group: set its group attribute"
        )


def is_alone(group: ProcessGroup) -> bool:
    """Then there is nothing to exchange."""
    return distributed.get_world_size(group) == 1


class Inputs(NamedTuple):
    """What one rank tells the others about its arguments before any rows are sent."""

    x_rows: int
    y_rows: int
    width: int
    symmetric: int
    labelled: int
    lowest_label: int
    highest_label: int
    x_kind: int
    y_kind: int
    x_needs_grad: int
    y_needs_grad: int


def describe(x: Tensor, y: Tensor, labels: Tensor | None, symmetric: bool) -> Inputs:
    """``labels`` are the targets that are not ignored."""
    if x.dim() < 2 or y.dim() < 2:
        raise ValueError(
            f"info_nce: x and y must have shape (..., rows, D+1), got {tuple(x.shape)} and "
            f"{tuple(y.shape)}"
        )
    if symmetric and labels is not None:
        raise ValueError("info_nce: symmetric=True pairs row i with row i, so target must be None")
    if x.device != y.device:
        raise ValueError(f"info_nce: x and y must be on one device, got {x.device} and {y.device}")
    low, high = 0, -1
    if labels is not None and labels.numel() > 0:
        low, high = int(labels.min()), int(labels.max())

    def kind(rows: Tensor) -> int:
        return zlib.crc32(f"{rows.dtype}{rows.shape[:-2]}{rows.size(-1)}".encode())

    # x is sent only if the loss is symmetric.
    return Inputs(
        x_rows=x.size(-2),
        y_rows=y.size(-2),
        width=y.size(-1),
        symmetric=bool(symmetric),
        labelled=labels is not None,
        lowest_label=low,
        highest_label=high,
        x_kind=kind(x) if symmetric else 0,
        y_kind=kind(y),
        x_needs_grad=bool(symmetric) and x.requires_grad and torch.is_grad_enabled(),
        y_needs_grad=y.requires_grad and torch.is_grad_enabled(),
    )


def on_all_ranks(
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
            raise ValueError(f"info_nce: on rank {rank}, the call failed; its error says why")
    return everyone[:, 1:]


def agree_on_counts(everyone: list[Inputs]) -> list[int]:
    """Returns each rank's rows of ``y``. Every rank finds the same problem, if there is one."""
    for rank in range(len(everyone)):
        if problem := _problem(everyone[rank], everyone):
            raise ValueError(f"info_nce: on rank {rank}, {problem}")
    return [inputs.y_rows for inputs in everyone]


def _problem(own: Inputs, everyone: list[Inputs]) -> str | None:
    first, n, m = everyone[0], own.x_rows, own.y_rows
    if own.width != first.width:
        return f"y has {own.width} columns, but on rank 0 it has {first.width}"
    if own.symmetric != first.symmetric:
        return f"symmetric is {bool(own.symmetric)}, but on rank 0 it is not"
    # A gather of unequal sizes would hang or abort, and one of unequal dtypes would misread them.
    if (own.x_kind, own.y_kind) != (first.x_kind, first.y_kind):
        return "x or y has another dtype or shape than on rank 0; only the rows may differ"
    if own.lowest_label < 0 or own.highest_label >= m:
        label = own.lowest_label if own.lowest_label < 0 else own.highest_label
        return f"target has the label {label}, but y has {m} rows there"
    if not own.labelled and (n != m if own.symmetric else n > m):
        return f"row i of x pairs with row i of y, but x has {n} rows and y has {m}"
    # The backward pass of a gather is a collective too, which this rank would never join.
    for rank, other in enumerate(everyone):
        if other.x_needs_grad > own.x_needs_grad or other.y_needs_grad > own.y_needs_grad:
            name = "y" if other.y_needs_grad > own.y_needs_grad else "x"
            return (
                f"{name} needs no gradient, but on rank {rank} it does, and that rank would wait "
                "for ever in backward. Pass even an empty batch through the model, or call "
                "requires_grad_() on it"
            )
    return None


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
