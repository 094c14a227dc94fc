"""`block_mask`, and all that a mask can be made from. Dynamo traces this module."""

from typing import Any

import numpy as np

from ..arrays import library_of
from ..dtypes import is_integer
from ..functions.symbols import Captured, is_array
from ..problems import MAX_POSITION, Shape
from .block_mask import BlockMask, from_function
from .build import Tables


def block_mask(
    keep: Any, q_len: int, kv_len: int, *, batch: int = 1, heads: int = 1, block_size: Any = None, like: Any = None
) -> BlockMask:
    """A sparse mask from a function `(b, h, i, j) -> bool`, or from a bool array that broadcasts against the scores.

    With `block_size`, the array has an entry for each block. `like` is an array of the library and device to build for.
    """
    shape = (_size("batch", batch), _size("heads", heads), _size("q_len", q_len), _size("kv_len", kv_len))
    if like is not None and not is_array(like):
        raise TypeError(f"like must be a NumPy, CuPy, PyTorch or MLX array, got {type(like).__name__}")
    if callable(keep) or is_of_pytorch(keep):
        if block_size is not None:
            raise TypeError("with block_size, keep must be a bool array with one entry for each block")
        return as_block_mask(keep, shape, like)
    if isinstance(keep, (list, tuple)):
        keep = np.asarray(keep)
    if not is_array(keep):
        raise TypeError(f"keep must be a function of (b, h, i, j) or a bool array, got {type(keep).__name__}")
    dtype = library_of(keep).dtype(keep)
    if dtype != "bool":
        hint = ": indices of blocks must be scattered into one" if block_size and is_integer(dtype) else ""
        raise TypeError(f"keep must be a bool array, got dtype {dtype}{hint}")
    return _from_dense(keep, shape, like) if block_size is None else _from_blocks(keep, shape, _pair(block_size), like)


def is_of_pytorch(mask: Any) -> bool:
    """Whether it is FlexAttention's `BlockMask`, whose module takes a second to import."""
    return not isinstance(mask, Captured) and hasattr(mask, "kv_num_blocks")


def as_block_mask(mask: Any, shape: Shape, like: Any) -> BlockMask:
    """From a function or FlexAttention's mask, for scores of `shape`."""
    if is_of_pytorch(mask):
        from .flex_masks import converted

        return converted(mask, shape, like)
    return from_function(mask, shape, like)


def _from_blocks(keep: Any, shape: Shape, block_size: tuple[int, int], like: Any) -> BlockMask:
    library = library_of(keep)
    rows, columns = ((length + size - 1) // size for length, size in zip(shape[2:], block_size, strict=True))
    own, outer = _broadcast(keep, (*shape[:2], rows, columns), "blocks")
    blocks = library.broadcast_to(library.astype(keep, "int32").reshape(own), (*own[:2], rows, columns))
    mask = BlockMask((*outer, *shape[2:]), block_size, Tables(library.dense(blocks), None))
    return mask if like is None else BlockMask(mask.shape, block_size, mask._operands(like)[0])


def _from_dense(keep: Any, shape: Shape, like: Any) -> BlockMask:
    own, outer = _broadcast(keep, shape, "scores")
    array = Captured(keep.reshape(own), ())

    def read(*indices: Any) -> Any:
        return array[tuple([0 if size == 1 else index for index, size in zip(indices, own, strict=True)])]

    return from_function(read, (*outer, *shape[2:]), like)


def _broadcast(keep: Any, full: Shape, what: str) -> tuple[Shape, Shape]:
    """The array's shape with four axes, and the mask's batch and heads."""
    own = (1,) * (4 - keep.ndim) + tuple(keep.shape)
    outer = tuple([size if most == 1 else most for size, most in zip(own[:2], full[:2], strict=True)])
    if keep.ndim > 4 or any(size != 1 and size != most for size, most in zip(own, (*outer, *full[2:]), strict=True)):
        raise ValueError(f"keep must broadcast against the {what}, shape {full}, got shape {tuple(keep.shape)}")
    return own, outer


def _size(name: str, value: Any) -> int:
    if isinstance(value, np.integer):
        value = int(value)
    if isinstance(value, bool) or not (isinstance(value, int) or type(value).__name__ == "SymInt"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not 0 <= value <= MAX_POSITION:
        raise ValueError(f"{name} must be between 0 and {MAX_POSITION}, got {value}")
    return value


def _pair(block_size: Any) -> tuple[int, int]:
    sizes = block_size if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    if len(sizes) != 2:
        raise TypeError(f"block_size must be an integer or a pair of them, got {block_size!r}")
    rows, columns = (_size("block_size", size) for size in sizes)
    if rows % 16 or columns % 16 or not (rows and columns):
        raise ValueError(f"block_size must be a positive multiple of 16, got {block_size!r}")
    return rows, columns
