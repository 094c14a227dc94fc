"""float32 attention on Hopper's wgmma (`split_forward.cu` and `split_backward.cu` in `cuda/attention/hopper/`)."""

from ....problems import AttentionProblem
from ...base import Launch
from ..device import Device
from . import plain
from .hopper_schedule import rows_map, schedules_for
from .mma import build_backward
from .mma_tiles import SPLIT_TOKENS, Tiles
from .passes import add_mask_spans
from .pipeline import Pipeline
from .split import add_split, part_columns

_BOOKKEEPING_BYTES = 1024  # barriers and the like, rounded up to the alignment of a tile


def serves(problem: AttentionProblem, device: Device) -> bool:
    """Narrower heads are bound by their softmax, and wider ones do not fit."""
    fits = all(32 < dim <= 128 for dim in (problem.head_dim, problem.value_dim))
    return device.arch == 90 and problem.dtype == "float32" and fits and not problem.tiles


def build(pipeline: Pipeline) -> Launch:
    return _backward(pipeline) if pipeline.problem.backward else _forward(pipeline)


def _backward(pipeline: Pipeline) -> Launch:
    """Two narrow blocks share an SM and fill each other's waits. A wide one is alone, and fetches further ahead."""
    columns = part_columns(max(pipeline.problem.head_dim, pipeline.problem.value_dim))
    warps, stages = (4, 1) if columns == 64 else (8, 2)
    shared_bytes = 4 * 64 * (2 * (1 + stages) * columns + 2 * 64) + _BOOKKEEPING_BYTES
    source, tiles = "sm90/f16x2_backward.cu", Tiles(64, 64, warps)
    return build_backward(pipeline, "hopper-split 64x64", source, tiles, stages, columns, shared_bytes, for_wgmma=True)


def _forward(pipeline: Pipeline) -> Launch:
    problem, device = pipeline.problem, pipeline.gpu.device
    head_columns, value_columns = part_columns(problem.head_dim), part_columns(problem.value_dim)
    consumers, stages = 2, 2 if head_columns == value_columns == 64 else 1  # a third consumer would spill
    elements = consumers * 64 * head_columns + stages * SPLIT_TOKENS * (head_columns + value_columns)
    shared_bytes = 4 * elements + _BOOKKEEPING_BYTES

    (schedule,) = schedules_for(pipeline, [(False, 64 * consumers)])
    add_mask_spans(pipeline)
    inputs = add_split(pipeline, for_wgmma=True)
    keys = problem.operands.k.shape[:3]
    maps = (
        rows_map(pipeline, pipeline.params.q, problem.operands.q.shape, 4, 64),
        rows_map(pipeline, inputs.k.parts, (*keys, 2 * head_columns), 2, SPLIT_TOKENS),
        rows_map(pipeline, inputs.v.parts, (*keys, 2 * value_columns), 2, SPLIT_TOKENS),
    )
    module = pipeline.module(
        "sm90/f16x2_forward.cu",
        HEAD_DIM=problem.head_dim,
        VALUE_DIM=problem.value_dim,
        CONSUMERS=consumers,
        STAGES=stages,
        STEP=SPLIT_TOKENS,
        OWNS_KEYS=False,
        SPLIT_KV=False,
        SHARED_BYTES=shared_bytes,
    )
    blocks, threads = min(schedule.works, device.sms), 128 * (consumers + 1)
    pipeline.kernel(module, "f16x2_forward", blocks, threads, (schedule, inputs, *maps), shared_bytes, early=True)
    plain.add_kernel(pipeline, after_split=True)
    return pipeline.launch(f"hopper-split {64 * consumers}x{SPLIT_TOKENS}")
