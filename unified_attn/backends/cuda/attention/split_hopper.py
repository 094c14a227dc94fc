"""The float32 forward pass on Hopper's wgmma (`cuda/attention/hopper/split_forward.cu`)."""

from ....problems import AttentionProblem
from ...base import Launch
from ..device import Device
from .hopper_schedule import rows_map, schedules_for
from .mma_tiles import SPLIT_TOKENS
from .passes import add_mask_spans
from .pipeline import Pipeline
from .split import add_split, part_columns

TUNING: dict = {}


def serves(problem: AttentionProblem, device: Device) -> bool:
    """Narrower heads are bound by their softmax, and wider ones do not fit."""
    fits = all(32 < dim <= 128 for dim in (problem.head_dim, problem.value_dim))
    return device.arch == 90 and problem.dtype == "float32" and fits and not (problem.backward or problem.tiles)


def build(pipeline: Pipeline) -> Launch:
    problem, device = pipeline.problem, pipeline.gpu.device
    head_columns, value_columns = part_columns(problem.head_dim), part_columns(problem.value_dim)
    narrow = head_columns == value_columns == 64
    consumers, stages = (TUNING.get("consumers", 3), 2) if narrow else (2, 1)
    shared_bytes = 4 * (consumers * 64 * head_columns + stages * SPLIT_TOKENS * (head_columns + value_columns)) + 1024

    (schedule,) = schedules_for(pipeline, [(False, 64 * consumers)])
    add_mask_spans(pipeline)
    inputs = add_split(pipeline, last="v")
    keys = problem.operands.k.shape[:3]
    maps = (
        rows_map(pipeline, pipeline.params.q, problem.operands.q.shape, 4, 64),
        rows_map(pipeline, inputs.k.parts, (*keys, 2 * head_columns), 2, SPLIT_TOKENS),
        rows_map(pipeline, inputs.v.parts, (*keys, 2 * value_columns), 2, SPLIT_TOKENS),
    )
    module = pipeline.module(
        "hopper/split_forward.cu",
        HEAD_DIM=problem.head_dim,
        VALUE_DIM=problem.value_dim,
        CONSUMERS=consumers,
        STAGES=stages,
        STEP=SPLIT_TOKENS,
        OWNS_KEYS=False,
        SHARED_BYTES=shared_bytes,
    )
    blocks, threads = min(schedule.heads * schedule.tiles, device.sms), 128 * (consumers + 1)
    pipeline.kernel(module, "split_forward", blocks, threads, (schedule, inputs, *maps), shared_bytes, early=True)
    return pipeline.launch(f"hopper-split {64 * consumers}x{SPLIT_TOKENS}")
