"""From the functions and the cache of a call to the operands and options of a flex op. Dynamo traces this module."""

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
from .attention_form import AttentionOptions, FlexOptions, token_axis
from .operands import host_array
from .quantized import FORMATS, Quantized
from .scalars import choice

_MASK, _MASK_BLOCKS = map(AttentionOperands._fields.index, ("mask", "mask_blocks"))


def is_sparse(mask: Any) -> bool:
    return not hasattr(mask, "ndim") and (isinstance(mask, BlockMask) or callable(mask) or is_of_pytorch(mask))


def with_functions(
    operands: tuple[Any, ...],
    options: AttentionOptions,
    score_mod: Any,
    block_table: Any,
    invariant: Any,
    captured_grad: bool = False,
) -> tuple[tuple[Any, ...], FlexOptions]:
    """`operands` are those of the plain op, in either direction."""
    q, mask = operands[0], operands[_MASK]
    values: list[Any] = [*operands, *[None] * (_MASK_BLOCKS - len(operands))]
    kv_format, scales = "", (None,) * 4
    if isinstance(values[1], Quantized) or isinstance(values[2], Quantized):
        k, v = values[1], values[2]
        kv_format, scales = _common_format(k, v), (k.scales, k.biases, v.scales, v.biases)
        values[1], values[2] = k.data, v.data
    tables: tuple[Any, Any] = None, None
    sizes: Shape = ()
    if mask is not None and is_sparse(mask):
        like = q if is_array(q) else host_array("q", q)
        if not isinstance(mask, BlockMask):
            mask = as_block_mask(mask, _scores(like, values[1], block_table, options), like)
        tables, block_size = mask._operands(like)
        values[_MASK], sizes = None, (*mask.shape, *block_size)
    structure, integers, reals, arrays = Trace("", (), (), ()) if score_mod is None else trace_score_mod(score_mod, q)
    wanted = tuple(range(len(arrays))) if captured_grad else ()
    flex = FlexOptions(*options, sizes, structure, integers, reals, wanted, False, kv_format, invariant, ())
    return (*values, *tables, block_table, *scales, *arrays, *[None] * (MAX_CAPTURED - len(arrays))), flex


def _common_format(k: Any, v: Any) -> str:
    formats = [x.format if isinstance(x, Quantized) else None for x in (k, v)]
    if not isinstance(k, Quantized) or not isinstance(v, Quantized) or formats[0] != formats[1]:
        raise UnsupportedArgumentError(
            f"k and v must be quantized in the same format, or both be arrays, got formats {formats[0]!r} and "
            f"{formats[1]!r}"
        )
    return choice("the format of k and v", k.format, FORMATS)


def _sizes(x: Any) -> Shape:
    """`torch.jit.trace` gives them as tensors."""
    return tuple([size if isinstance(size, int) or not hasattr(size, "is_mps") else int(size) for size in x.shape])


def _scores(q: Any, k: Any, block_table: Any, options: AttentionOptions) -> Shape:
    """`(B, H, Tq, Tk)`. A call whose arguments do not fit gets an empty mask, and then its own error."""
    for name, x in (("q", q), ("k", k)):
        if getattr(x, "is_nested", False):
            raise UnsupportedArgumentError(f"{name} must be a dense tensor, got a nested one")
    q_shape, k_shape = _sizes(q), _sizes(k if is_array(k) else host_array("k", k))
    if len(q_shape) < 2 or (len(k_shape) != len(q_shape) if block_table is None else len(k_shape) < 3):
        return 0, 0, 0, 0
    keys = k_shape[token_axis(options) if len(k_shape) > 2 else -2]
    if block_table is not None:
        keys *= math.prod(_sizes(block_table if is_array(block_table) else host_array("block_table", block_table))[-1:])
    if options.num_heads is not None or len(q_shape) == 2:
        heads = int(options.num_heads) if isinstance(options.num_heads, (int, np.integer)) else 1
        return math.prod(q_shape[:-2]), max(heads, 1), q_shape[-2], keys
    heads, tokens = (-2, -3) if options.layout == "bthd" else (-3, -2)
    return math.prod(q_shape[:-3]), q_shape[heads], q_shape[tokens], keys
