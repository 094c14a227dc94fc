"""Attention's forward pass on Metal: one launch, or for decoding one over segments of the keys and one to combine."""

import math
from typing import Any

from ...integers import ceil_div
from ...problems import AttentionOperands, AttentionProblem
from ..base import Launch
from . import attention_backward
from .attention_arguments import TiledKernel, packing_bytes, with_sound_packing
from .attention_tiling import MAX_SEGMENTS, is_decoding, min_segment_keys, row_tiles, segments, tiling_of
from .launch import LANES, Kernel, Output

_COMBINE = Kernel("attention/combine.metal", "attention_combine")


def prepare(problem: AttentionProblem) -> Launch:
    if problem.backward:
        return attention_backward.prepare(problem)
    tiling, split = tiling_of("forward", problem), is_decoding(problem)
    has_sinks = problem.operands.sinks is not None
    kernel = TiledKernel("forward.metal", "attention_forward", problem, tiling, kSplit=split, kSinks=has_sinks)
    batch, heads, q_len, _ = problem.operands.q.shape
    tiles, cuts = row_tiles(problem, problem.group * q_len, tiling), segments(problem, tiling) if split else 1

    out = Output((batch, heads, q_len, problem.value_dim), problem.dtype, problem.token_major)
    lse = Output((batch, heads, q_len), "float32")
    partials = Output((batch, heads * q_len, cuts, problem.value_dim), "float32")
    summaries = Output((batch, heads * q_len, cuts, 2), "float32")
    scalars = {"tiles": tiles, "segments": cuts, "max_segments": MAX_SEGMENTS}
    scalars["min_segment_keys"] = min_segment_keys(tiling)

    def launch(operands: AttentionOperands, **outputs: Output | None) -> list[Any]:
        groups = tiles * cuts, problem.kv_heads, batch
        return kernel(operands, buffers={"sinks": operands.sinks}, outputs=outputs, scalars=scalars, groups=groups)

    def run_whole(operands: AttentionOperands) -> tuple[Any, ...]:
        return tuple(launch(with_sound_packing(problem, operands), out=out, lse=lse, summaries=None)[:2])

    def run_split(operands: AttentionOperands) -> tuple[Any, ...]:
        saved_partials, _, saved_summaries = launch(operands, out=partials, lse=None, summaries=summaries)
        results = _COMBINE(
            constants={"kSinks": has_sinks},
            views={"partials": saved_partials, "summaries": saved_summaries},
            buffers={"sinks": operands.sinks},
            outputs={"out": out, "lse": lse},
            scalars={"q_len": q_len, "value_dim": problem.value_dim, "segments": cuts},
            groups=(ceil_div(problem.value_dim, 4 * LANES), heads * q_len, batch),
            threads=LANES,
        )
        return tuple(results)

    scratch = [partials, summaries] * split + [lse] * (not problem.wants_lse)
    workspace = sum(4 * math.prod(output.shape) for output in scratch) + packing_bytes(problem)
    name = f"attention_{'matrix' if tiling.matrix else 'plain'}{'_decode' * split}"
    return Launch(run_split if split else run_whole, name, "float32", workspace)
