"""The host's side of `cuda/attention/hopper/schedule.cuh`: the order of the work, and the maps that tiles come by."""

import ctypes
from collections.abc import Sequence
from typing import Any

from ....dtypes import itemsize
from ....integers import ceil_div
from ....problems import AttentionProblem, Shape
from ..device import Device
from ..divisor import Divisor
from .params import Strided
from .passes import heads_and_tiles
from .pipeline import Pipeline

# The tiles of the last heads go out longest first. Three for each SM are enough for the short ones to fill the gaps.
_TAIL_TILES_PER_SM = 3
_FEW_TILES = 12  # of a head. With more, enough of them run side by side to share what they stream


class Schedule(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("tickets", "early_heads")),
        *((name, Divisor) for name in ("tail_heads", "heads", "tiles", "splits")),
        ("counter", ctypes.c_int32),
        ("counters", ctypes.c_uint64),
    )


def _tail_heads(problem: AttentionProblem, device: Device, owns_keys: bool, tiles: int) -> int:
    """Each wave of the tail streams the rows of all its heads. Unless L2 keeps those, short tiles wait for memory."""
    wanted = ceil_div(_TAIL_TILES_PER_SM * device.sms, tiles)
    if tiles > _FEW_TILES:
        return wanted
    rows = problem.q_len * problem.group if owns_keys else ceil_div(problem.kv_len, problem.group)
    in_l2 = device.l2_bytes // 2 // (rows * (problem.head_dim + problem.value_dim) * itemsize(problem.dtype))
    return min(wanted, max(in_l2, ceil_div(device.sms, tiles)))


def schedules_for(pipeline: Pipeline, kernels: Sequence[tuple[bool, int]], splits: int = 1) -> list[Schedule]:
    """One for each kernel of a call, given whether it owns keys and the rows in its tile."""
    problem, sms = pipeline.problem, pipeline.gpu.device.sms
    limits = (problem.operands.q_lengths, problem.operands.kv_lengths, problem.operands.mask, *problem.window)
    uneven = problem.packed or any(limit is not None for limit in limits)
    schedules = []
    for counter, (owns_keys, tile) in enumerate(kernels):
        heads, tiles = heads_and_tiles(problem, owns_keys, tile)
        tail_heads = min(_tail_heads(problem, pipeline.gpu.device, owns_keys, tiles), heads) if uneven else 1
        divisors = map(Divisor.of, (tail_heads, problem.kv_heads if owns_keys else problem.heads, tiles, splits))
        schedules.append(Schedule(heads * tiles * splits, heads - tail_heads, *divisors, counter))
    if uneven and any(schedule.tickets > 2 * sms for schedule in schedules):
        counters = ctypes.c_uint64()
        pipeline.scratch((len(kernels),), "int32", counters, "value", cleared=True)

        def share(stream: int) -> None:
            for schedule in schedules:
                schedule.counters = counters.value

        pipeline.step(share)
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
