"""An op on DTensors: each rank runs it on its own shards. Dynamo traces this module."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ...dispatch import Results
from ...errors import UnsupportedArgumentError
from ...ops.definition import Apply, Op

_SEED_STEP = 0x1E3779B9  # odd, so that no two ranks' seeds meet


def apply_to_shards(apply: Apply, op: Op, operands: tuple[Any, ...], options: Any, backend: str | None) -> Results:
    """The first operand's shards say who computes what. Where the op cannot be cut so, it is gathered first."""
    first = operands[0]
    if op.split is None or not isinstance(first, DTensor):
        reason = f"{op.name} takes none" if op.split is None else f"{op.operands[0]} is none"
        raise UnsupportedArgumentError(f"got a DTensor, but {reason}: pass its to_local()")
    mesh, splits, parts, seed_index = first.device_mesh, [], [1] * first.ndim, 0
    for index, placement in enumerate(first.placements):
        split = None
        if type(placement) is Shard:
            axis = placement.dim
            if (split := op.split(operands, options, axis, parts[axis] * mesh.size(index))) is not None:
                parts[axis] *= mesh.size(index)
                seed_index = seed_index * mesh.size(index) + mesh.get_local_rank(index)
        splits.append(split)

    def local(name: str, x: Any) -> Any:
        if x is None or isinstance(x, int):
            return x
        axes = [None if split is None else split.operands.get(name) for split in splits]
        if not isinstance(x, DTensor):  # every rank has all of it
            if all(axis is None for axis in axes) and not getattr(x, "requires_grad", False):
                return x
            x = x if isinstance(x, Tensor) else torch.as_tensor(x)
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
        # What the ranks of a split share gets a part of its gradient from each.
        summed = [Partial() if s and axis is None else p for s, axis, p in zip(splits, axes, placements, strict=True)]
        return x.redistribute(mesh, placements).to_local(grad_placements=summed)

    own = [local(name, x) for name, x in zip(op.operands, operands, strict=True)]
    if "seed" in op.operands and (seed := own[slot := op.operands.index("seed")]) is not None:
        own[slot] = seed + seed_index * _SEED_STEP  # or every shard would drop the same weights

    def whole(index: int, x: Tensor) -> Tensor:
        shape = list(x.shape)
        for split, placement in zip(splits, first.placements, strict=True):
            if split is not None:
                shape[split.results[index]] = first.shape[placement.dim]
        placements = [Replicate() if split is None else Shard(split.results[index]) for split in splits]
        strides = x.new_empty(shape, device="meta").stride()
        return DTensor.from_local(x.contiguous(), mesh, placements, shape=type(x.shape)(shape), stride=strides)

    results = apply(op, tuple(own), options, backend)
    return tuple([None if x is None else whole(index, x) for index, x in enumerate(results)])
