"""Gives a contrastive loss the rows and ids of every rank, once the ranks agree that they fit."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lorentzflow._checks import described
from lorentzflow._ranks import on_all_ranks, own_rows_first
from lorentzflow.ops._matching import Matching, counted


class Direction(NamedTuple):
    """This rank's rows of one side, against every rank's rows of the other."""

    rows: Tensor
    columns: Tensor
    matching: Matching


class _Inputs(NamedTuple):
    """What one rank tells the others about its arguments before any rows are sent."""

    x_rows: int
    y_rows: int
    width: int
    symmetric: int
    diagonal: int
    lowest_label: int
    highest_label: int
    x_kind: int
    y_kind: int
    positives_kind: int
    exclude_kind: int
    x_needs_grad: int
    y_needs_grad: int


def gather(
    op: str,
    x: Tensor,
    y: Tensor,
    matching: Matching,
    group: ProcessGroup,
    *,
    symmetric: bool = False,
    ignore_index: int = -1,
    check_options: Callable[[], None] = lambda: None,
) -> list[Direction]:
    """x against y and, if ``symmetric``, y against x. An error on one rank is raised on all."""

    def own_inputs() -> _Inputs:
        _check(op, x, y, matching, symmetric)
        check_options()
        return _describe(x, y, matching, symmetric, ignore_index)

    device = next((rows.device for rows in (x, y) if isinstance(rows, Tensor)), torch.device("cpu"))
    told = on_all_ranks(op, own_inputs, len(_Inputs._fields), device, group)
    everyone = [_Inputs(*inputs) for inputs in told.long().tolist()]
    for rank, inputs in enumerate(everyone):
        if problem := _problem(inputs, everyone):
            raise ValueError(f"{op}: on rank {rank}, {problem}")

    def direction(rows: Tensor, columns: Tensor, own: Matching, counts: list[int]) -> Direction:
        if own.positives is None and own.target is None:
            rows = rows[..., : columns.size(-2), :]  # y's further negatives have no row of x
        whole = own.map(
            lambda ids: ids[..., : rows.size(-2)] if symmetric else ids,
            lambda ids: own_rows_first(ids.long()[..., None], counts, group)[..., 0],
        )
        return Direction(rows, own_rows_first(columns, counts, group), whole)

    directions = [direction(x, y, matching, [inputs.y_rows for inputs in everyone])]
    if symmetric:
        counts = [inputs.x_rows for inputs in everyone]
        directions.append(direction(y, x, matching.swapped(), counts))
    return directions


def _check(op: str, x: Tensor, y: Tensor, matching: Matching, symmetric: bool) -> None:
    """What the exchange relies on, or would hide from the op."""
    target = matching.target
    for name, value in (("x", x), ("y", y), ("target", x if target is None else target)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, got {described(value)}")
    if x.dim() < 2 or y.dim() < 2:
        raise ValueError(
            f"{op}: x and y must have shape (..., rows, D+1), got {tuple(x.shape)} and "
            f"{tuple(y.shape)}"
        )
    if symmetric and target is not None:
        raise ValueError(f"{op}: symmetric=True pairs row i with row i, so target must be None")
    if x.device != y.device:
        raise ValueError(f"{op}: x and y must be on one device, got {x.device} and {y.device}")
    matching.check_pairs(op)
    for name, pair in (("positives", matching.positives), ("exclude", matching.exclude)):
        for side, ids in enumerate(pair or ()):
            _check_ids(f"{op}: {name}[{side}]", ids, "xy"[side], (x, y)[side])


def _check_ids(name: str, ids: Tensor, side: str, rows: Tensor) -> None:
    if ids.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {ids.layout}")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"{name} must have an integer dtype, got {ids.dtype}")
    if ids.shape[-1:] != rows.shape[-2:-1]:
        raise ValueError(
            f"{name} must have one id per row of {side}, shape (..., {rows.size(-2)}), got shape "
            f"{list(ids.shape)}"
        )
    if ids.device != rows.device:
        raise ValueError(f"{name} is on device {ids.device} but {side} is on device {rows.device}")


def _describe(
    x: Tensor, y: Tensor, matching: Matching, symmetric: bool, ignore_index: int
) -> _Inputs:
    target, positives, exclude = matching
    low, high = 0, -1
    if target is not None and (labels := target.long()[counted(target, ignore_index)]).numel():
        low, high = int(labels.min()), int(labels.max())

    def kind(rows: Tensor) -> int:
        return zlib.crc32(f"{rows.dtype}{rows.shape[:-2]}{rows.size(-1)}".encode())

    def kind_of_ids(pair: tuple[Tensor, ...] | None) -> int:
        if pair is None:
            return -1
        return zlib.crc32(str([ids.shape[:-1] for ids in pair[0 if symmetric else 1 :]]).encode())

    # x and its ids are sent only if the loss is symmetric.
    return _Inputs(
        x_rows=x.size(-2),
        y_rows=y.size(-2),
        width=y.size(-1),
        symmetric=bool(symmetric),
        diagonal=target is None and positives is None,
        lowest_label=low,
        highest_label=high,
        x_kind=kind(x) if symmetric else 0,
        y_kind=kind(y),
        positives_kind=kind_of_ids(positives),
        exclude_kind=kind_of_ids(exclude),
        x_needs_grad=bool(symmetric) and x.requires_grad and torch.is_grad_enabled(),
        y_needs_grad=y.requires_grad and torch.is_grad_enabled(),
    )


def _problem(own: _Inputs, everyone: list[_Inputs]) -> str | None:
    """Every rank finds the same problem, if there is one."""
    first, n, m = everyone[0], own.x_rows, own.y_rows
    if own.width != first.width:
        return f"y has {own.width} columns, but on rank 0 it has {first.width}"
    if own.symmetric != first.symmetric:
        return f"symmetric is {bool(own.symmetric)}, but on rank 0 it is not"
    # A gather of unequal sizes would hang or abort, and one of unequal dtypes would misread them.
    if (own.x_kind, own.y_kind) != (first.x_kind, first.y_kind):
        return "x or y has another dtype or shape than on rank 0; only the rows may differ"
    for name, here, there in (
        ("positives", own.positives_kind, first.positives_kind),
        ("exclude", own.exclude_kind, first.exclude_kind),
    ):
        if (here < 0) != (there < 0):
            return f"{name} is {'None' if here < 0 else 'given'}, but on rank 0 it is not"
        if here != there:
            return f"{name} has other batch dimensions than on rank 0"
    if own.lowest_label < 0 or own.highest_label >= m:
        label = own.lowest_label if own.lowest_label < 0 else own.highest_label
        return f"target has the label {label}, but y has {m} rows there"
    if own.diagonal and n > m:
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
