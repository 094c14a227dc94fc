"""FlexAttention's `BlockMask` as ours. As in its kernels, `mask_mod` counts only in the blocks listed as partial."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import noop_mask

from ..arrays import library_of
from ..functions.tracer import trace_mask
from ..problems import MAX_POSITION, Shape
from ..torch_private import version_of
from .block_mask import BlockMask, from_function
from .build import Tables
from .torch_op import is_traced


class _Conversion(NamedTuple):
    key: Any
    tensors: list[Tensor]  # so that no other takes their ids
    mask: BlockMask


_conversions: weakref.WeakKeyDictionary[Any, _Conversion] = weakref.WeakKeyDictionary()


def converted(theirs: Any, shape: Shape, like: Any) -> BlockMask:
    """For scores of `shape`. The last result is kept for as long as nothing that it was made from has changed."""
    like = theirs.kv_indices if like is None else like
    if is_traced(like, theirs.kv_indices) or library_of(like).is_capturing():
        return _convert(theirs, shape, like)
    trace = trace_mask(theirs.mask_mod, theirs.kv_indices)
    lists = (theirs.kv_num_blocks, theirs.kv_indices, theirs.full_kv_num_blocks, theirs.full_kv_indices)
    tensors = [x for x in (*lists, *trace.arrays) if x is not None]
    if is_traced(*tensors) or not all(isinstance(x, Tensor) and not x.is_inference() for x in tensors):  # no versions
        return _convert(theirs, shape, like)
    contents = [(id(x), x.data_ptr(), version_of(x)) for x in tensors]
    key = trace[:3], contents, shape, theirs.seq_lengths, theirs.BLOCK_SIZE, library_of(like)
    last = _conversions.get(theirs)
    if last is None or last.key != key:
        with library_of(theirs.kv_indices).computing():
            last = _conversions[theirs] = _Conversion(key, tensors, _convert(theirs, shape, like))
    return last.mask


def _convert(theirs: Any, shape: Shape, like: Any) -> BlockMask:
    (rows, columns), own = theirs.BLOCK_SIZE, tuple(theirs.shape)
    outer = (1,) * (4 - len(own)) + own[:-2]
    outer_shape = tuple([size if most == 1 else most for size, most in zip(outer, shape[:2], strict=False)])
    fits = len(own) <= 4 and all(size == 1 or size == most for size, most in zip(outer, outer_shape, strict=True))
    is_one_block = rows > MAX_POSITION and columns > MAX_POSITION  # PyTorch's mask for any length
    if not fits or not (is_one_block or own[-2:] == shape[2:]):
        raise ValueError(f"mask must be made for scores of shape {shape}, got a BlockMask of shape {own}")
    shape, counts = (*outer_shape, *shape[2:]), ((shape[2] + rows - 1) // rows, (shape[3] + columns - 1) // columns)
    partial = _listed(theirs.kv_num_blocks, theirs.kv_indices, outer, counts)
    full = (
        None
        if theirs.full_kv_indices is None
        else _listed(theirs.full_kv_num_blocks, theirs.full_kv_indices, outer, counts)
    )
    mask_mod = theirs.mask_mod
    if mask_mod is noop_mask and rows % 16 == 0 and columns % 16 == 0 and not is_one_block:
        return BlockMask(shape, (rows, columns), Tables((partial if full is None else partial | full).int(), None))

    def keep(b: Any, h: Any, i: Any, j: Any) -> Any:
        block = (0 if outer[0] == 1 else b, 0 if outer[1] == 1 else h, i // rows, j // columns)
        visible = partial[block] & mask_mod(b, h, i, j)
        return visible if full is None else full[block] | visible

    return from_function(keep, shape, like)


def _listed(lengths: Tensor, indices: Tensor, outer: Shape, counts: Shape) -> Tensor:
    """Whether each block is in its row's list, as `[B|1, H|1, *counts]`."""
    rows, columns = counts
    if indices.shape[-2] < rows:
        raise ValueError(f"the BlockMask must list {rows} rows of blocks, got {indices.shape[-2]}")
    is_listed = (torch.arange(indices.shape[-1], device=indices.device) < lengths[..., None]) & (indices >= 0)
    targets = torch.where(is_listed, indices.clamp(max=columns), columns).long()
    table = torch.zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool, device=indices.device)
    return table.scatter(-1, targets, True)[..., :rows, :columns].reshape(*outer, rows, columns).contiguous()
