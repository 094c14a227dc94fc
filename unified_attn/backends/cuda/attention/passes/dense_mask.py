"""The pass that turns a dense mask into a sparse one (`cuda/attention/passes/dense_mask.cu`)."""

import math
from dataclasses import replace

from .....dtypes import HALVES
from .....integers import ceil_div
from .....problems import BIT_BLOCK, AttentionProblem, Spec, dense_strides
from ...builder import PlanBuilder
from ...compiler import Module
from ...packets import strides_of
from ...plan import View
from ...structs import Argument, Struct, strided
from ..common.arguments import BLOCK_MASK
from ..common.builder import AttentionBuilder

_WARPS = 8
_LEAST_SCORES = 2**23  # with fewer, the two passes take longer than reading the mask in every tile
_DENSE_MASK = Struct("DenseMask", array=strided("const u8"), queries="int", keys="int", in_vectors="int")


def as_blocks(problem: AttentionProblem) -> AttentionProblem:
    """The problem that the kernels behind the pass get; the same one, if its mask is better read as it is.

    A mask of keys alone is small. float32 needs the spans of a dense mask, to leave unseen keys out of its scales.
    """
    mask, scores = problem.operands.mask, problem.batch * problem.heads * problem.q_len * problem.kv_len
    if not mask or mask.shape[2] == 1 or problem.mask_repeats or problem.dtype not in HALVES or scores < _LEAST_SCORES:
        return problem
    table = (*mask.shape[:2], ceil_div(problem.q_len, BIT_BLOCK), ceil_div(problem.kv_len, BIT_BLOCK))
    blocks, bits = (Spec(shape, "int32", dense_strides(shape)) for shape in (table, (math.prod(table), BIT_BLOCK, 2)))
    operands = problem.operands._replace(mask=None, mask_blocks=blocks, mask_bits=bits)
    return replace(problem, operands=operands, mask_block=(BIT_BLOCK, BIT_BLOCK))


def add_to_blocks(builder: AttentionBuilder, given: AttentionProblem) -> None:
    """The builder's problem is `as_blocks(given)`."""
    operands, dense, (mask,) = builder.problem.operands, given.operands.mask, builder.params["block_mask"]
    mask["entries"] = builder.workspace(operands.mask_blocks.shape, "int32")
    mask["bits"] = builder.workspace(operands.mask_bits.shape, "int32")
    *outer, last = strides = strides_of(dense)
    source = _DENSE_MASK(
        array=View(PlanBuilder(given.operands, 0, builder.device).operand("mask"), strides),
        queries=given.q_len,
        keys=given.kv_len,
        in_vectors=int(dense.aligned and last == 1 and not any(stride % 16 for stride in outer)),
    )
    module = Module.of("attention/passes/dense_mask.cu", BLOCK_MASK, _DENSE_MASK, THREADS=32 * _WARPS)
    blocks = ceil_div(mask["bit_blocks"], _WARPS)
    builder.kernel(module, "to_blocks", blocks, 32 * _WARPS, [source, Argument(BLOCK_MASK, mask)])
