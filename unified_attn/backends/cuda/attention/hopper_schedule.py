"""The host's side of `cuda/attention/sm90/schedule.cuh`: the order of the work, and the maps that tiles come by."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

from ....dtypes import itemsize
from ....integers import ceil_div
from ....problems import AttentionProblem, Shape
from ..device import Device
from ..divisor import Divisor
from .params import Strided, spanned
from .passes import heads_and_tiles
from .pipeline import Pipeline

# The tiles of the last heads go out longest first. Three for each SM are enough for the short ones to fill the gaps.
_TAIL_TILES_PER_SM = 3
_COUNTERS = 3  # as in params.cuh. In the backward pass `find_delta` clears them
_SHORT_HEAD = 1024  # keys
_FEW_TILES = 12  # of a head. With more, enough of them run side by side to share what they stream


class Schedule(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("works", "early_heads")),
        *((name, Divisor) for name in ("tail_heads", "heads", "tiles", "splits")),
        ("counter", ctypes.c_int32),
    )


def _tail_heads(problem: AttentionProblem, device: Device, owns_keys: bool, tiles: int) -> int:
    """Each wave of the tail streams the rows of all its heads. Unless L2 keeps those, short tiles wait for memory."""
    wanted = ceil_div(_TAIL_TILES_PER_SM * device.sms, tiles)
    if tiles > _FEW_TILES:
        return wanted
    rows = problem.q_len * problem.group if owns_keys else ceil_div(problem.kv_len, problem.group)
    in_l2 = device.l2_bytes // 2 // (rows * (problem.head_dim + problem.value_dim) * itemsize(problem.dtype))
    return min(wanted, max(in_l2, ceil_div(device.sms, tiles)))


def _is_ragged(problem: AttentionProblem) -> bool:
    return problem.packed or any((problem.operands.q_lengths, problem.operands.kv_lengths, spanned(problem)))


def _is_uneven(problem: AttentionProblem) -> bool:
    return _is_ragged(problem) or problem.window != (None, None)


def _draws_tickets(problem: AttentionProblem, device: Device, heads: int, tiles: int) -> bool:
    """Drawing needs cleared counters. Without it tickets are dealt in turn, longest first."""
    if _is_uneven(problem):
        is_even_slope = not _is_ragged(problem) and problem.window[0] is None and tiles > _FEW_TILES
        return heads * tiles > (4 if is_even_slope else 2) * device.sms
    # Short heads wait for memory. Blocks that draw stay on neighbouring heads, which share its pages.
    nbytes = 4 * math.prod(problem.operands.q.shape) * itemsize(problem.dtype)
    return problem.kv_len <= _SHORT_HEAD and nbytes > 4 * device.l2_bytes


def schedules_for(pipeline: Pipeline, kernels: Sequence[tuple[bool, int]], splits: int = 1) -> list[Schedule]:
    """One for each kernel of a call, given whether it owns keys and the rows in its tile."""
    problem, device = pipeline.problem, pipeline.gpu.device
    sizes = [heads_and_tiles(problem, owns_keys, tile) for owns_keys, tile in kernels]
    draws = any(_draws_tickets(problem, device, *size) for size in sizes)
    schedules = []
    for counter, ((owns_keys, _), (heads, tiles)) in enumerate(zip(kernels, sizes, strict=True)):
        tail_heads = 1
        if _is_uneven(problem):
            tail_heads = min(_tail_heads(problem, device, owns_keys, tiles), heads) if draws else heads
        divisors = map(Divisor.of, (tail_heads, problem.kv_heads if owns_keys else problem.heads, tiles, splits))
        schedules.append(Schedule(heads * tiles * splits, heads - tail_heads, *divisors, counter))
    if draws:
        pipeline.scratch((_COUNTERS,), "int32", pipeline.params, "tile_counters", cleared=not problem.backward)
    return schedules


def rows_map(pipeline: Pipeline, array: Strided, shape: Shape, element_bytes: int, box_rows: int) -> Any:
    """A map of (16-bit column, row, head, batch), which follows `array` from call to call."""
    batch, heads, tokens, dim = shape
    strides = [stride * element_bytes for stride in array.strides[2::-1]]
    tensor_map = pipeline.gpu.tensor_map(
        (dim * element_bytes // 2, tokens, heads, batch), strides, (64, box_rows, 1, 1)
    )
    point_at = tensor_map.point_at
    pipeline.step(lambda stream: point_at(array.data))
    return tensor_map
