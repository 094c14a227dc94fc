"""Building a mask as `torch.ops.unified_attn.block_mask`, for tracers and transforms, which need shapes in advance."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arrays.torch import on_device
from ..functions.structures import parse
from ..functions.tracer import Trace
from ..problems import BIT_BLOCK, Shape
from ..torch_private import has_no_memory, has_own_dispatch, is_transformed, spelled, unseen_by_dynamo
from .build import Tables, build, check_room_for_all, table_shape


def is_traced(*arrays: Any) -> bool:
    """Whether their values are out of reach, or a transform would wrap what is made of them."""
    if torch.compiler.is_compiling() or is_transformed():
        return True
    return any(isinstance(x, Tensor) and (x.is_meta or has_own_dispatch(type(x)) or has_no_memory(x)) for x in arrays)


def build_for_tensor(like: Tensor, trace: Trace, shape: Shape) -> tuple[Tables, bool]:
    """As `build`."""
    if not is_traced(like, *trace.arrays):
        return build(on_device(like.device), trace, shape)
    arrays = [(x if isinstance(x, Tensor) else torch.as_tensor(x)).detach() for x in trace.arrays]
    numbers = list(trace.integers), spelled(trace.reals)
    anchor = torch.empty(0, device=like.device)
    blocks, bits = torch.ops.unified_attn.block_mask.default(anchor, arrays, trace.structure, *numbers, list(shape))
    return Tables(blocks, bits), False


def _room_for_bits(anchor: Tensor, table: Shape) -> Tensor:
    return anchor.new_empty((math.prod(table), BIT_BLOCK, 2), dtype=torch.int32)


def _kernel(
    anchor: Tensor, arrays: Sequence[Tensor], structure: str, integers: Any, reals: Any, shape: Any
) -> tuple[Tensor, Tensor]:
    """`anchor` gives the device. The library's operators still wait, to compute only undecided blocks."""
    table = table_shape(parse(structure), shape)
    check_room_for_all(table)
    trace = Trace(structure, tuple(integers), tuple(map(float, reals.split())), tuple(arrays))
    (blocks, bits), waited = build(on_device(anchor.device), trace, tuple(shape), has_room=True)
    if not waited:
        return blocks, bits
    room = _room_for_bits(anchor, table)
    if bits is not None:
        room[: len(bits)] = bits
    return blocks, room


def _fake(anchor: Tensor, arrays: Any, structure: str, integers: Any, reals: Any, shape: Any) -> tuple[Tensor, Tensor]:
    table = table_shape(parse(structure), shape)
    return anchor.new_empty(table, dtype=torch.int32), _room_for_bits(anchor, table)


def _batched(info: Any, axes: Sequence[Any], anchor: Tensor, arrays: Sequence[Tensor], *rest: Any) -> Any:
    def example(index: int) -> Any:
        own = [x if axis is None else x.select(axis, index) for x, axis in zip(arrays, axes[1], strict=True)]
        return torch.ops.unified_attn.block_mask.default(anchor, own, *rest)

    return tuple(map(torch.stack, zip(*map(example, range(info.batch_size)), strict=True))), (0, 0)


_LIBRARY = torch.library.Library("unified_attn", "FRAGMENT")
_LIBRARY.define(
    "block_mask(Tensor anchor, Tensor[] arrays, str structure, SymInt[] integers, str reals, SymInt[] shape)"
    " -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_LIBRARY.impl("block_mask", unseen_by_dynamo(_kernel), "CompositeExplicitAutograd")
torch.library.register_fake("unified_attn::block_mask", _fake, lib=_LIBRARY)
torch.library.register_vmap("unified_attn::block_mask", _batched, lib=_LIBRARY)
