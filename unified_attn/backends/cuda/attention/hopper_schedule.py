"""The host's side of `cuda/attention/hopper/schedule.cuh`: the order of the work, and the maps that tiles come by."""

import ctypes
from typing import Any

from ....problems import AttentionProblem, Shape
from .blocks import BlockOrder
from .params import Strided
from .pipeline import Pipeline


class Schedule(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("heads", "tiles", "section_heads")),
        ("tickets", ctypes.c_uint64),
    )


def _is_ragged(problem: AttentionProblem) -> bool:
    return problem.packed or bool(problem.operands.q_lengths or problem.operands.kv_lengths)


def schedule_for(pipeline: Pipeline, order: BlockOrder) -> Schedule:
    """Tiles of equal length are dealt out in turn. Others are drawn from a counter, in `order`."""
    problem, schedule = pipeline.problem, Schedule(order.heads, order.tiles, 1)
    uneven = _is_ragged(problem) or problem.window != (None, None) or problem.operands.mask
    if uneven and order.blocks > pipeline.gpu.device.sms:
        schedule.section_heads = order.together
        pipeline.scratch((1,), "int32", schedule, "tickets", cleared=True)
    return schedule


def rows_map(pipeline: Pipeline, array: Strided, shape: Shape, itemsize: int, box_rows: int) -> Any:
    """The map that `rows_of` describes, which follows `array` from call to call. It counts columns in 16 bits."""
    batch, heads, tokens, dim = shape
    batch_stride, head_stride, token_stride, _ = (stride * itemsize for stride in array.strides)
    ragged = _is_ragged(pipeline.problem)
    sizes = (dim * itemsize // 2, tokens, tokens + 1 if ragged else 1, heads, batch)
    strides = (token_stride, token_stride, head_stride, batch_stride)
    tensor_map = pipeline.gpu.tensor_map("float16", sizes, strides, (64, box_rows, 1, 1, 1))
    point_at, lead = tensor_map.point_at, tokens * token_stride if ragged else 0
    pipeline.step(lambda stream: point_at(array.data - lead))
    return tensor_map
