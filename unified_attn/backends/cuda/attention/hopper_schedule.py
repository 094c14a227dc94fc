"""The host's side of `cuda/attention/hopper/schedule.cuh`: the order of the work, and the maps that tiles come by."""

import ctypes
from collections.abc import Sequence
from typing import Any

from ....dtypes import itemsize
from ....integers import ceil_div
from ....problems import AttentionProblem, Shape
from ..compiler import Module
from ..device import Device
from ..divisor import Divisor
from .params import Strided, spanned
from .passes import heads_and_tiles
from .pipeline import Pipeline

# The tiles of the last heads go out longest first. Three for each SM are enough for the short ones to fill the gaps.
_TAIL_TILES_PER_SM = 3
_SHORT_HEAD = 128  # tokens: one tile and one step, which memory bounds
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


def _is_ragged(problem: AttentionProblem) -> bool:
    return problem.packed or any((problem.operands.q_lengths, problem.operands.kv_lengths, spanned(problem)))


def _draws_tickets(problem: AttentionProblem, waves: float) -> bool:
    """Dealing them in turn evens out a few waves of tiles, if those come longest first. Many short heads are drawn
    too: that keeps the blocks on neighbouring heads, which share pages of memory."""
    if _is_ragged(problem):
        return waves > 2
    return waves > 4 and (problem.window != (None, None) or max(problem.q_len, problem.kv_len) <= _SHORT_HEAD)


def schedules_for(pipeline: Pipeline, kernels: Sequence[tuple[bool, int]], splits: int = 1) -> list[Schedule]:
    """One for each kernel of a call, given whether it owns keys and the rows in its tile."""
    problem, device = pipeline.problem, pipeline.gpu.device
    sizes = [heads_and_tiles(problem, owns_keys, tile) for owns_keys, tile in kernels]
    draws = _draws_tickets(problem, max(heads * tiles for heads, tiles in sizes) / device.sms)
    schedules = []
    for counter, ((owns_keys, _), (heads, tiles)) in enumerate(zip(kernels, sizes, strict=True)):
        tail_heads = 1
        if _is_ragged(problem) or problem.window != (None, None):
            tail_heads = min(_tail_heads(problem, device, owns_keys, tiles), heads) if draws else heads
        divisors = map(Divisor.of, (tail_heads, problem.kv_heads if owns_keys else problem.heads, tiles, splits))
        schedules.append(Schedule(heads * tiles * splits, heads - tail_heads, *divisors, counter))
    if draws:
        _add_counters(pipeline, schedules)
    return schedules


def _add_counters(pipeline: Pipeline, schedules: Sequence[Schedule]) -> None:
    counters = ctypes.c_uint64()
    pipeline.scratch((len(schedules),), "int32", counters, "value")
    module = Module.of("attention/counters.cu")
    clear = pipeline.gpu.kernel(module, "clear_counters", 1, len(schedules), (counters,), early=True)

    def share(stream: int) -> None:
        clear(stream)
        for schedule in schedules:
            schedule.counters = counters.value

    pipeline.step(share)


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
