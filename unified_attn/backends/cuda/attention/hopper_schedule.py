"""The host's side of `cuda/attention/hopper/schedule.cuh`: the order of the work, and the maps that tiles come by."""

import ctypes
from collections.abc import Sequence
from typing import Any

from ....problems import AttentionProblem, Shape
from .params import Strided
from .passes import ceil_div, token_tiles
from .pipeline import Pipeline

# The tiles of the last heads go out longest first. Three for each SM are enough for the short ones to fill the gaps.
_TAIL_TILES_PER_SM = 3


class Schedule(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("heads", "tiles", "tail_heads", "splits", "counter")),
        ("counters", ctypes.c_uint64),
    )


def _is_ragged(problem: AttentionProblem) -> bool:
    return problem.packed or bool(problem.operands.q_lengths or problem.operands.kv_lengths)


def schedules_for(pipeline: Pipeline, kernels: Sequence[tuple[bool, int]], splits: int = 1) -> list[Schedule]:
    """One for each kernel of a call, given whether it owns keys and the rows in its tile."""
    problem, sms = pipeline.problem, pipeline.gpu.device.sms
    uneven = _is_ragged(problem) or problem.window != (None, None) or problem.operands.mask is not None
    schedules = []
    for counter, (owns_keys, tile) in enumerate(kernels):
        heads, tokens = (problem.kv_heads, problem.kv_len) if owns_keys else (problem.heads, problem.q_len)
        tiles = token_tiles(pipeline, tokens, tile)
        if not problem.packed:
            heads, tiles = heads * problem.batch, tiles // problem.batch
        tail_heads = min(ceil_div(_TAIL_TILES_PER_SM * sms, tiles), heads) if uneven else 0
        schedules.append(Schedule(heads, tiles, tail_heads, splits, counter))
    if uneven and any(schedule.heads * schedule.tiles > 2 * sms for schedule in schedules):
        counters = ctypes.c_uint64()
        pipeline.scratch((len(kernels),), "int32", counters, "value", cleared=True)

        def share(stream: int) -> None:
            for schedule in schedules:
                schedule.counters = counters.value

        pipeline.step(share)
    return schedules


def rows_map(
    pipeline: Pipeline, array: Strided, shape: Shape, itemsize: int, box_rows: int, whole: bool = False
) -> Any:
    """The map that `rows_of` in `block.cuh` describes. It follows `array` from call to call, and has 16-bit columns.

    A `whole` map does not stop at the ends of sequences.
    """
    batch, heads, tokens, dim = shape
    batch_stride, head_stride, token_stride, _ = (stride * itemsize for stride in array.strides)
    ragged = _is_ragged(pipeline.problem) and not whole
    sizes = (dim * itemsize // 2, tokens, tokens + 1 if ragged else 1, heads, batch)
    strides = (token_stride, token_stride, head_stride, batch_stride)
    tensor_map = pipeline.gpu.tensor_map("float16", sizes, strides, (64, box_rows, 1, 1, 1))
    point_at, lead = tensor_map.point_at, tokens * token_stride if ragged else 0
    pipeline.step(lambda stream: point_at(array.data - lead))
    return tensor_map
