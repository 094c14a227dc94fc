"""Two small passes that share a module (`cuda/attention/passes/passes.cu`): the spans of a mask, and delta."""

import math

from .....dtypes import accumulator
from .....integers import ceil_div
from .....problems import AttentionProblem
from ...compiler import Module
from ...structs import scalar
from ..common.builder import AttentionBuilder
from ..common.f16x2 import on_tensor_cores
from ..common.params import spanned
from ..common.small_calls import DECODED_QUERIES, is_small
from .block_mask_table import add_block_mask_table

_THREADS = 256
_SPAN_ROWS = 64  # as in sequence.cuh


def _delta_lanes(builder: AttentionBuilder) -> int:
    """They choose the arithmetic, which must be that of the main kernel."""
    problem = builder.problem
    if not on_tensor_cores(problem, builder.device):
        return 1
    return 8 if problem.dtype == "float32" else 4


def _module(builder: AttentionBuilder) -> Module:
    """Without the options that it does not read, so that more calls share it."""
    unread = dict.fromkeys(("BOUND_LEFT", "BOUND_RIGHT", "MASK", "MASK_OF_KEYS", "BIAS_OF_KEYS", "DROPOUT"), False)
    return builder.module("passes/passes.cu", THREADS=_THREADS, DELTA_LANES=_delta_lanes(builder), **unread)


def _is_one_step(builder: AttentionBuilder) -> bool:
    """Then spans could skip next to nothing. Decoding keeps them, as its bits must not depend on a cache's capacity."""
    problem = builder.problem
    return is_small(problem, builder.device) and problem.kv_len <= 128 and problem.q_len > DECODED_QUERIES


def add_walk_passes(builder: AttentionBuilder, by_groups: bool = False) -> None:
    """With a mask or bias, find the keys that each block of queries can see. The tile walk needs this.

    `by_groups` is for a kernel whose tiles hold the queries of all heads of a KV head.
    """
    if builder.problem.mask_block:
        add_block_mask_table(builder, by_groups)
    if (name := spanned(builder.problem)) and not _is_one_step(builder):
        batch, heads, queries, _ = getattr(builder.problem.operands, name).shape
        blocks = ceil_div(queries, _SPAN_ROWS)
        builder.params.update(
            mask_spans=builder.workspace((batch, heads, blocks, 4), "int32"),
            span_batch_stride=heads * blocks if batch > 1 else 0,
            span_head_stride=blocks if heads > 1 else 0,
        )
        sizes = [scalar("int", heads), scalar("int", queries)]
        builder.with_params(_module(builder), f"find_{name}_spans", batch * heads * blocks, _THREADS, sizes)


def others_need_delta(problem: AttentionProblem) -> bool:
    """Whether a family that finds delta by itself needs `add_delta` all the same, for the gradient of an option."""
    return bool(problem.operands.sinks or problem.wants_dbias or problem.wants_dcaptured)


def add_delta(builder: AttentionBuilder) -> None:
    """Fill `params.delta` with `rowsum(dout * out) - dlse`, and get the gradient of the sinks from it."""
    problem, module = builder.problem, _module(builder)
    rows, wide = problem.operands.q.shape[:3], accumulator(problem.dtype)
    builder.params["delta"] = builder.workspace(rows, wide)
    builder.with_params(
        module, "find_delta", ceil_div(math.prod(rows), _THREADS // _delta_lanes(builder)), _THREADS, early=True
    )
    if problem.operands.sinks:
        dsinks = scalar("Wide*", builder.named_result("dsinks", (problem.heads,), wide))
        builder.with_params(module, "sum_dsinks", problem.heads, _THREADS, [dsinks])
