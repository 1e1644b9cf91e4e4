"""Lets DTensors through the row ops, with any leading dimension sharded. Import it to register."""

from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
from torch.distributed.tensor.experimental import register_sharding

from lorentzflow._native import DECLARATIONS

Placements = list[Placement | None]


def _input_placements(
    inputs: list[Any], core_dims: list[int]
) -> list[tuple[Placement, Placements]]:
    """Each way to place the results, with the placements of the inputs that it needs."""
    # A scalar that is a float has no spec, and one that is a single value has no batch.
    batches = [
        None if spec is None else tuple(spec.shape[:-1] if core else ())
        for spec, core in zip(inputs, core_dims, strict=True)
    ]
    rank = max(len(batch) for batch in batches if batch is not None)

    def along(dim: int, batch: tuple[int, ...] | None) -> Placement | None:
        if batch is None:
            return None
        own = dim - rank + len(batch)
        return Shard(own) if own >= 0 and batch[own] != 1 else Replicate()

    ways: list[tuple[Placement, Placements]] = [(Replicate(), [along(-1, b) for b in batches])]
    for dim in range(rank):
        placements = [along(dim, batch) for batch in batches]
        if any(isinstance(placement, Shard) for placement in placements):
            ways.append((Shard(dim), placements))
    return ways


def _forward(core_dims: list[int], results: int, *arguments: Any) -> list[Any]:
    ways = _input_placements(list(arguments[: len(core_dims)]), core_dims)
    return [([result] * results, inputs) for result, inputs in ways]


def _backward(core_dims: list[int], results: int, *arguments: Any) -> list[Any]:
    inputs, output_mask = arguments[results : results + len(core_dims)], arguments[-1]
    strategies = []
    for result, placements in _input_placements(list(inputs), core_dims):
        # What every rank holds whole gets a share of its gradient from each.
        whole = Partial() if isinstance(result, Shard) else Replicate()
        grads = [
            None if not needed else placement if isinstance(placement, Shard) else whole
            for placement, needed in zip(placements, output_mask, strict=True)
        ]
        strategies.append((grads, [result] * results + placements))
    return strategies


def _register(name: str, core_dims: list[int]) -> None:
    ops = torch.ops.lorentzflow
    forward, backward = getattr(ops, name).default, getattr(ops, f"{name}_backward").default
    results = len(forward._schema.returns)
    for op, rule in ((forward, _forward), (backward, _backward)):
        register_sharding(op)(partial(rule, core_dims, results))
        # register_sharding would leave the bool options out of its cache's key.
        types = [str(argument.type) for argument in op._schema.arguments]
        propagator = DTensor._op_dispatcher.sharding_propagator
        propagator.op_to_schema_info[op] = RuntimeSchemaInfo(types.index("bool"), needs_pytree=True)


for _name, (_, _inputs) in DECLARATIONS.items():
    if _inputs[0][1] == 1:
        _register(_name, [core for _, core in _inputs])
