"""From the `mask` and `score_mod` of a call to the operands and options of a flex op. Dynamo traces this module."""

import math
from typing import Any

import numpy as np

from ..errors import UnsupportedArgumentError
from ..expressions import MAX_CAPTURED
from ..functions.symbols import is_array
from ..functions.tracer import Trace, trace_score_mod
from ..masks.block_mask import BlockMask
from ..masks.sources import as_block_mask, is_of_pytorch
from ..problems import AttentionOperands, Shape
from .attention_form import AttentionOptions, FlexOptions
from .operands import host_array

_MASK, _MASK_BLOCKS = map(AttentionOperands._fields.index, ("mask", "mask_blocks"))


def is_sparse(mask: Any) -> bool:
    return not hasattr(mask, "ndim") and (isinstance(mask, BlockMask) or callable(mask) or is_of_pytorch(mask))


def with_functions(
    operands: tuple[Any, ...], options: AttentionOptions, score_mod: Any, captured_grad: bool = False
) -> tuple[tuple[Any, ...], FlexOptions]:
    """`operands` are those of the plain op, in either direction."""
    q, mask = operands[0], operands[_MASK]
    values = [*operands, *[None] * (_MASK_BLOCKS - len(operands))]
    tables: tuple[Any, Any] = None, None
    sizes: Shape = ()
    if mask is not None and is_sparse(mask):
        like = q if is_array(q) else host_array("q", q)
        if not isinstance(mask, BlockMask):
            mask = as_block_mask(mask, _scores(like, operands[1], options), like)
        tables, block_size = mask._operands(like)
        values[_MASK], sizes = None, (*mask.shape, *block_size)
    structure, integers, reals, arrays = Trace("", (), (), ()) if score_mod is None else trace_score_mod(score_mod, q)
    wanted = tuple(range(len(arrays))) if captured_grad else ()
    flex = FlexOptions(*options, sizes, structure, integers, reals, wanted, False)
    return (*values, *tables, *[None] * 5, *arrays, *[None] * (MAX_CAPTURED - len(arrays))), flex


def _sizes(x: Any) -> Shape:
    """`torch.jit.trace` gives them as tensors."""
    return tuple([size if isinstance(size, int) or not hasattr(size, "is_mps") else int(size) for size in x.shape])


def _scores(q: Any, k: Any, options: AttentionOptions) -> Shape:
    """`(B, H, Tq, Tk)`. A call whose arguments do not fit gets an empty mask, and then its own error."""
    for name, x in (("q", q), ("k", k)):
        if getattr(x, "is_nested", False):
            raise UnsupportedArgumentError(f"{name} must be a dense tensor, got a nested one")
    q_shape, k_shape = _sizes(q), _sizes(k if is_array(k) else host_array("k", k))
    if len(q_shape) < 2 or len(k_shape) != len(q_shape):
        return 0, 0, 0, 0
    if options.num_heads is not None or len(q_shape) == 2:
        heads = int(options.num_heads) if isinstance(options.num_heads, (int, np.integer)) else 1
        return math.prod(q_shape[:-2]), max(heads, 1), q_shape[-2], k_shape[-2]
    heads, tokens = (-2, -3) if options.layout == "bthd" else (-3, -2)
    return math.prod(q_shape[:-3]), q_shape[heads], q_shape[tokens], k_shape[tokens]
