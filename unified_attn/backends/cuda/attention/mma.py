"""The kernels on mma.sync, for GPUs from Ampere on. They take float32 too, split into float16 parts."""

import ctypes
import math

from ....problems import AttentionProblem
from ...base import Launch
from ..compiler import Module
from ..device import Device
from . import mma_tiles
from .bias_gradient import add_bias_gradient
from .blocks import key_order, query_order
from .passes import add_delta, add_mask_spans, ceil_div
from .pipeline import Pipeline
from .split import Inputs, add_split

TUNING = mma_tiles.TUNING


def serves(problem: AttentionProblem, device: Device) -> bool:
    widest = max(problem.head_dim, problem.value_dim)
    return device.arch >= 80 and problem.dtype != "float64" and widest <= mma_tiles.MAX_HEAD_DIM


def build(pipeline: Pipeline) -> Launch:
    problem = pipeline.problem
    tiles = mma_tiles.choose(problem, pipeline.gpu.device)
    is_split = problem.dtype == "float32"
    add_mask_spans(pipeline)
    inputs = add_split(pipeline, "dout" if problem.backward else "q") if is_split else Inputs()
    (_add_backward if problem.backward else _add_forward)(pipeline, tiles, inputs)
    name = f"{'mma-split' if is_split else 'mma'} {tiles.block_q}x{tiles.block_kv}"
    return pipeline.launch(name, problem.deterministic or not problem.backward)


def _module(pipeline: Pipeline, source: str, tiles: mma_tiles.Tiles, **more: int) -> Module:
    problem = pipeline.problem
    return pipeline.module(
        source,
        HEAD_DIM=problem.head_dim,
        VALUE_DIM=problem.value_dim,
        SHARED_BYTES=mma_tiles.shared_bytes(problem, tiles),
        **{name.upper(): value for name, value in tiles._asdict().items()},
        **more,
        **TUNING,
    )


def _add_forward(pipeline: Pipeline, tiles: mma_tiles.Tiles, inputs: Inputs) -> None:
    module, order = _module(pipeline, "mma_forward.cu", tiles), query_order(pipeline, tiles.block_q)
    shared_bytes = mma_tiles.shared_bytes(pipeline.problem, tiles)
    pipeline.kernel(module, "mma_forward", order.blocks, 32 * tiles.warps, [order, inputs], shared_bytes)


def _add_backward(pipeline: Pipeline, tiles: mma_tiles.Tiles, inputs: Inputs) -> None:
    problem = pipeline.problem
    module = _module(pipeline, "mma_backward.cu", tiles, ORDERED=problem.deterministic)
    order, rows = key_order(pipeline, tiles.block_kv), math.prod(problem.operands.q.shape[:3])
    add_delta(pipeline)
    add_bias_gradient(pipeline)

    dq_sums, turns = ctypes.c_uint64(), ctypes.c_uint64()
    sums_shape = (ceil_div(rows, 8), 8, mma_tiles.tile_columns(problem.head_dim))
    pipeline.scratch(sums_shape, "float32", dq_sums, "value", cleared=not problem.deterministic)
    if problem.deterministic:
        pipeline.scratch((1 + order.blocks,), "int32", turns, "value", cleared=True)
    arguments, shared_bytes = [order, inputs, dq_sums, turns], mma_tiles.shared_bytes(problem, tiles)
    pipeline.kernel(module, "mma_backward", order.blocks, 32 * tiles.warps, arguments, shared_bytes)
    steps = query_order(pipeline, tiles.block_q)
    pipeline.kernel(module, "finish_dq", steps.blocks, 4 * tiles.block_q, [steps, dq_sums])
