"""The kernels on mma.sync, for GPUs from Ampere on. They take float32 too, as f16x2."""

import math

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ..common.arguments import DQ_ACCUMULATOR, DQ_SEMAPHORES, F16X2_INPUTS
from ..common.blocks import key_order, query_order
from ..common.builder import AttentionBuilder, Summary
from ..common.f16x2 import on_tensor_cores
from ..passes.bias_gradient import add_bias_gradient
from ..passes.lse_residuals import add_lse_residuals
from ..passes.spans_and_delta import add_delta, add_mask_spans
from ..passes.to_f16x2 import add_to_f16x2
from ..simt import kernels as simt
from . import tiling


def serves(problem: AttentionProblem, device: Device) -> bool:
    return on_tensor_cores(problem, device)


def build(builder: AttentionBuilder) -> Summary:
    problem, is_f16x2 = builder.problem, builder.problem.dtype == "float32"
    if problem.backward and not is_f16x2 and max(problem.head_dim, problem.value_dim) > 128:
        return _build_wide_backward(builder)

    tiles = tiling.choose(problem, builder.device)
    shared_bytes = tiling.shared_bytes(problem, tiles)
    name = f"{'mma-split' if is_f16x2 else 'mma'} {tiles.block_q}x{tiles.block_kv}"
    if problem.backward:
        columns = tiling.tile_columns(problem.head_dim)
        return build_backward(builder, name, "sm80/backward.cu", tiles, 1, columns, shared_bytes)

    add_mask_spans(builder)
    order = query_order(problem, builder.device, tiles.block_q)
    arguments = [order.argument, add_to_f16x2(builder) if is_f16x2 else F16X2_INPUTS()]
    module = builder.module("sm80/forward.cu", **_constants(problem, tiles, shared_bytes))
    builder.with_params(module, "mma_forward", order.blocks, 32 * tiles.warps, arguments, shared_bytes)
    if is_f16x2:
        simt.add_kernel(builder, after_f16x2=True)
    return Summary(name)


def _build_wide_backward(builder: AttentionBuilder) -> Summary:
    """The sizes mirror sm80/wide_backward.cu. Each panel of a head has a warp, and four more find the scores."""
    problem, block_q, block_kv, panel = builder.problem, 32, 64, 64
    head, value = (ceil_div(dim, panel) * panel for dim in (problem.head_dim, problem.value_dim))
    tiles = tiling.Tiles(block_q, block_kv, 4 + (head + value) // panel)
    overlaid = max(block_kv * value, block_q * (head + value))
    shared_bytes = 2 * ((block_kv + block_q) * head + overlaid + 2 * block_q * block_kv) + 128
    return build_backward(builder, f"mma {block_q}x{block_kv}", "sm80/wide_backward.cu", tiles, 2, head, shared_bytes)


def _constants(problem: AttentionProblem, tiles: tiling.Tiles, shared_bytes: int) -> dict[str, int]:
    sizes = {"HEAD_DIM": problem.head_dim, "VALUE_DIM": problem.value_dim, "SHARED_BYTES": shared_bytes}
    return sizes | {name.upper(): value for name, value in tiles._asdict().items()}


def build_backward(
    builder: AttentionBuilder,
    name: str,
    source: str,
    tiles: tiling.Tiles,
    stages: int,
    columns: int,
    shared_bytes: int,
    for_wgmma: bool = False,
) -> Summary:
    """For a `source` that includes sm80/dq.cuh, and whose tiles of q have so many `stages` and `columns`."""
    problem = builder.problem
    add_mask_spans(builder)
    inputs = add_to_f16x2(builder, for_wgmma) if problem.dtype == "float32" else F16X2_INPUTS()
    add_lse_residuals(builder)
    add_delta(builder)
    add_bias_gradient(builder)

    by_key, by_query = (
        key_order(problem, builder.device, tiles.block_kv),
        query_order(problem, builder.device, tiles.block_q),
    )
    rows, ordered = math.prod(problem.operands.q.shape[:3]), problem.deterministic
    sums = builder.workspace((ceil_div(rows, 8), 8, columns), "float32", cleared=not ordered)
    counters = builder.workspace((1 + by_key.blocks,), "int32", cleared=True) if ordered else None
    dq_sums, semaphores = DQ_ACCUMULATOR(data=sums), DQ_SEMAPHORES(counters=counters)
    constants = _constants(problem, tiles, shared_bytes)
    module = builder.module(source, **constants, STAGES=stages, DQ_COLUMNS=columns, ORDERED=ordered)
    arguments = [by_key.argument, inputs, dq_sums, semaphores]
    builder.with_params(module, "mma_backward", by_key.blocks, 32 * tiles.warps, arguments, shared_bytes)
    builder.with_params(module, "finish_dq", by_query.blocks, 4 * tiles.block_q, [by_query.argument, dq_sums])
    if problem.dtype == "float32":
        simt.add_kernel(builder, after_f16x2=True)
    return Summary(name, ordered)
