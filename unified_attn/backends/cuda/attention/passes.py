"""The small passes that any kernel family may put around its main kernel (`cuda/attention/passes/passes.cu`)."""

import ctypes
import math

from ....dtypes import accumulator
from ....integers import ceil_div
from ....problems import AttentionProblem
from ..compiler import Module
from .mma_tiles import on_tensor_cores
from .params import spanned
from .pipeline import Pipeline

_THREADS = 256
_SPAN_ROWS = 64  # as in sequence.cuh


def heads_and_tiles(problem: AttentionProblem, owns_keys: bool, tile: int) -> tuple[int, int]:
    """The heads of the whole batch, and the tiles of keys or queries in each.

    Packed sequences share their heads, whose tiles are counted as `locate_tile` in `sequence.cuh` does.
    """
    heads, tokens = (problem.kv_heads, problem.kv_len) if owns_keys else (problem.heads, problem.q_len)
    if problem.packed:
        return heads, tokens // tile + problem.batch + 1
    return heads * problem.batch, ceil_div(tokens, tile)


def _delta_lanes(pipeline: Pipeline) -> int:
    """They choose the arithmetic, which must be that of the main kernel."""
    problem = pipeline.problem
    if not on_tensor_cores(problem, pipeline.gpu.device):
        return 1
    return 8 if problem.dtype == "float32" else 4


def _module(pipeline: Pipeline) -> Module:
    return pipeline.module("passes/passes.cu", THREADS=_THREADS, DELTA_LANES=_delta_lanes(pipeline))


def add_mask_spans(pipeline: Pipeline) -> None:
    """With a mask or bias, find the keys that each block of queries can see. The tile walk needs this."""
    if name := spanned(pipeline.problem):
        batch, heads, queries, _ = getattr(pipeline.problem.operands, name).shape
        blocks, params = ceil_div(queries, _SPAN_ROWS), pipeline.params
        params.span_batch_stride = heads * blocks if batch > 1 else 0
        params.span_head_stride = blocks if heads > 1 else 0
        pipeline.scratch((batch, heads, blocks, 4), "int32", params, "mask_spans")
        sizes = [ctypes.c_int32(heads), ctypes.c_int32(queries)]
        pipeline.kernel(_module(pipeline), f"find_{name}_spans", batch * heads * blocks, _THREADS, sizes)


def add_delta(pipeline: Pipeline) -> None:
    """Fill `params.delta` with `rowsum(dout * out) - dlse`, and get the gradient of the sinks from it."""
    problem, module = pipeline.problem, _module(pipeline)
    rows, wide = problem.operands.q.shape[:3], accumulator(problem.dtype)
    pipeline.scratch(rows, wide, pipeline.params, "delta")
    pipeline.kernel(
        module, "find_delta", ceil_div(math.prod(rows), _THREADS // _delta_lanes(pipeline)), _THREADS, early=True
    )
    if problem.operands.sinks:
        dsinks = ctypes.c_uint64()
        pipeline.result("dsinks", (problem.heads,), wide, dsinks, "value")
        pipeline.kernel(module, "sum_dsinks", problem.heads, _THREADS, [dsinks])
