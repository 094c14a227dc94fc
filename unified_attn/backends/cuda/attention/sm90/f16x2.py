"""float32 attention on Hopper's wgmma (`f16x2_forward.cu` and `f16x2_backward.cu` in `cuda/attention/sm90/`)."""

from .....problems import AttentionProblem
from ...device import Device
from ..common.builder import AttentionBuilder, Summary
from ..common.f16x2 import F16X2_TOKENS, part_columns
from ..passes.spans_and_delta import add_walk_passes
from ..passes.to_f16x2 import add_to_f16x2
from ..simt import kernels as simt
from ..sm80.kernels import add_backward
from ..sm80.tiling import BackwardTiling, Tiles
from .schedule import parts_map, rows_map, schedules_for

_CONSUMERS = 2  # of the forward kernel. A third would spill
_BOOKKEEPING_BYTES = 1024  # barriers and the like, rounded up to the alignment of a tile


def serves(problem: AttentionProblem, device: Device) -> bool:
    """Narrower heads are bound by their softmax, and wider ones do not fit."""
    fits = all(32 < dim <= 128 for dim in (problem.head_dim, problem.value_dim))
    return device.arch == 90 and problem.dtype == "float32" and fits and not problem.tiles


def build(builder: AttentionBuilder) -> Summary:
    problem = builder.problem
    if problem.backward:
        add_backward(builder, "sm90/f16x2_backward.cu", _backward_tiling(problem), for_wgmma=True)
        return Summary("hopper-split 64x64", problem.deterministic)
    _add_forward(builder, *_forward_tiling(problem))
    return Summary(f"hopper-split {64 * _CONSUMERS}x{F16X2_TOKENS}")


def _backward_tiling(problem: AttentionProblem) -> BackwardTiling:
    """Two narrow blocks share an SM and fill each other's waits. A wide one is alone, and fetches further ahead."""
    columns = part_columns(max(problem.head_dim, problem.value_dim))
    warps, stages = (4, 1) if columns == 64 else (8, 2)
    shared_bytes = 4 * 64 * (2 * (1 + stages) * columns + 2 * 64) + _BOOKKEEPING_BYTES
    return BackwardTiling(Tiles(64, 64, warps), stages, columns, shared_bytes)


def _forward_tiling(problem: AttentionProblem) -> tuple[int, int]:
    """The stages, and the bytes of shared memory."""
    head_columns, value_columns = part_columns(problem.head_dim), part_columns(problem.value_dim)
    stages = 2 if head_columns == value_columns == 64 else 1
    elements = _CONSUMERS * 64 * head_columns + stages * F16X2_TOKENS * (head_columns + value_columns)
    return stages, 4 * elements + _BOOKKEEPING_BYTES


def _add_forward(builder: AttentionBuilder, stages: int, shared_bytes: int) -> None:
    problem = builder.problem
    (schedule,) = schedules_for(builder, [(False, 64 * _CONSUMERS, 1)])
    add_walk_passes(builder)
    inputs = add_to_f16x2(builder, for_wgmma=True)
    maps = (
        rows_map(builder.params["q"], problem.operands.q.shape, 4, 64),
        parts_map(problem, inputs, "k"),
        parts_map(problem, inputs, "v"),
    )
    module = builder.module(
        "sm90/f16x2_forward.cu",
        HEAD_DIM=problem.head_dim,
        VALUE_DIM=problem.value_dim,
        CONSUMERS=_CONSUMERS,
        STAGES=stages,
        STEP=F16X2_TOKENS,
        OWNS_KEYS=False,
        SPLIT_KV=False,
        PAGE_ROWS=0,
        SHARED_BYTES=shared_bytes,
    )
    threads, arguments = 128 * (_CONSUMERS + 1), (schedule.argument, inputs, *maps)
    builder.with_params(module, "f16x2_forward", schedule.blocks, threads, arguments, shared_bytes, early=True)
    simt.add_kernel(builder, after_f16x2=True)
