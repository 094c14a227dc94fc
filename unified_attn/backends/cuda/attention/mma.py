"""The kernels on mma.sync, for GPUs from Ampere on. They take float32 too, split into float16 parts."""

import ctypes
import math

from ....integers import ceil_div
from ....problems import AttentionProblem
from ...base import Launch
from ..device import Device
from . import mma_tiles, plain
from .bias_gradient import add_bias_gradient
from .blocks import key_order, query_order
from .passes import add_delta, add_mask_spans
from .pipeline import Pipeline
from .residuals import add_lse_residuals
from .split import Inputs, add_split


def serves(problem: AttentionProblem, device: Device) -> bool:
    return mma_tiles.on_tensor_cores(problem, device)


def build(pipeline: Pipeline) -> Launch:
    problem, is_split = pipeline.problem, pipeline.problem.dtype == "float32"
    if problem.backward and not is_split and max(problem.head_dim, problem.value_dim) > 128:
        return _build_wide_backward(pipeline)

    tiles = mma_tiles.choose(problem, pipeline.gpu.device)
    shared_bytes = mma_tiles.shared_bytes(problem, tiles)
    name = f"{'mma-split' if is_split else 'mma'} {tiles.block_q}x{tiles.block_kv}"
    if problem.backward:
        columns = mma_tiles.tile_columns(problem.head_dim)
        return build_backward(pipeline, name, "sm80/backward.cu", tiles, 1, columns, shared_bytes)

    add_mask_spans(pipeline)
    arguments = [order := query_order(pipeline, tiles.block_q), add_split(pipeline) if is_split else Inputs()]
    module = pipeline.module("sm80/forward.cu", **_constants(problem, tiles, shared_bytes))
    pipeline.kernel(module, "mma_forward", order.blocks, 32 * tiles.warps, arguments, shared_bytes)
    if is_split:
        plain.add_kernel(pipeline, after_split=True)
    return pipeline.launch(name)


def _build_wide_backward(pipeline: Pipeline) -> Launch:
    """The sizes mirror sm80/wide_backward.cu. Each panel of a head has a warp, and four more find the scores."""
    problem, block_q, block_kv, panel = pipeline.problem, 32, 64, 64
    head, value = (ceil_div(dim, panel) * panel for dim in (problem.head_dim, problem.value_dim))
    tiles = mma_tiles.Tiles(block_q, block_kv, 4 + (head + value) // panel)
    overlaid = max(block_kv * value, block_q * (head + value))
    shared_bytes = 2 * ((block_kv + block_q) * head + overlaid + 2 * block_q * block_kv) + 128
    return build_backward(pipeline, f"mma {block_q}x{block_kv}", "sm80/wide_backward.cu", tiles, 2, head, shared_bytes)


def _constants(problem: AttentionProblem, tiles: mma_tiles.Tiles, shared_bytes: int) -> dict[str, int]:
    sizes = {"HEAD_DIM": problem.head_dim, "VALUE_DIM": problem.value_dim, "SHARED_BYTES": shared_bytes}
    return sizes | {name.upper(): value for name, value in tiles._asdict().items()}


def build_backward(
    pipeline: Pipeline,
    name: str,
    source: str,
    tiles: mma_tiles.Tiles,
    stages: int,
    columns: int,
    shared_bytes: int,
    for_wgmma: bool = False,
) -> Launch:
    """For a `source` that includes mma_dq.cuh, and whose tiles of q have so many `stages` and `columns`."""
    problem = pipeline.problem
    add_mask_spans(pipeline)
    inputs = add_split(pipeline, for_wgmma) if problem.dtype == "float32" else Inputs()
    add_lse_residuals(pipeline)
    add_delta(pipeline)
    add_bias_gradient(pipeline)

    by_key, by_query = key_order(pipeline, tiles.block_kv), query_order(pipeline, tiles.block_q)
    dq_sums, turns, ordered = ctypes.c_uint64(), ctypes.c_uint64(), problem.deterministic
    rows = math.prod(problem.operands.q.shape[:3])
    pipeline.scratch((ceil_div(rows, 8), 8, columns), "float32", dq_sums, "value", cleared=not ordered)
    if ordered:
        pipeline.scratch((1 + by_key.blocks,), "int32", turns, "value", cleared=True)
    constants = _constants(problem, tiles, shared_bytes)
    module = pipeline.module(source, **constants, STAGES=stages, DQ_COLUMNS=columns, ORDERED=ordered)
    arguments = [by_key, inputs, dq_sums, turns]
    pipeline.kernel(module, "mma_backward", by_key.blocks, 32 * tiles.warps, arguments, shared_bytes)
    pipeline.kernel(module, "finish_dq", by_query.blocks, 4 * tiles.block_q, [by_query, dq_sums])
    if problem.dtype == "float32":
        plain.add_kernel(pipeline, after_split=True)
    return pipeline.launch(name, ordered)
