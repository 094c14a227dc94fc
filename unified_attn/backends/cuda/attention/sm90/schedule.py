"""The host's side of `cuda/attention/sm90/schedule.cuh`: the order of the work, and the maps that tiles come by."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .....dtypes import itemsize
from .....integers import ceil_div
from .....problems import AttentionProblem, Shape
from ...compiler import Module
from ...device import Device
from ...divisor import divisor
from ...plan import TensorMap, View
from ...structs import Argument
from ..common.arguments import SCHEDULE
from ..common.blocks import heads_and_tiles
from ..common.builder import AttentionBuilder
from ..common.f16x2 import F16X2_TOKENS, part_columns
from ..common.params import spanned

# The tiles of the last heads go out longest first. Three for each SM are enough for the short ones to fill the gaps.
_TAIL_TILES_PER_SM = 3
_COUNTERS = 3  # as in params.cuh. In the backward pass `find_delta` clears them
_SHORT_HEAD = 1024  # keys
_FEW_TILES = 12  # of a head. With more, enough of them run side by side to share what they stream
_FLOPS_TO_SHARE = 5e10  # of a forward pass: about 80 µs, beside which clearing the counter is small
_MOST_LONG_WORKS = 1024  # as in schedule.cuh


class Schedule(NamedTuple):
    argument: Argument
    blocks: int  # each stays on its SM, and takes one tile after another


def _tail_heads(problem: AttentionProblem, device: Device, owns_keys: bool, tiles: int) -> int:
    """Each wave of the tail streams the rows of all its heads. Unless L2 keeps those, short tiles wait for memory."""
    wanted = ceil_div(_TAIL_TILES_PER_SM * device.sms, tiles)
    if tiles > _FEW_TILES:
        return wanted
    rows = problem.q_len * problem.group if owns_keys else ceil_div(problem.kv_len, problem.group)
    in_l2 = device.l2_bytes // 2 // (rows * (problem.head_dim + problem.value_dim) * itemsize(problem.dtype))
    return min(wanted, max(in_l2, ceil_div(device.sms, tiles)))


def _is_ragged(problem: AttentionProblem) -> bool:
    operands = problem.operands
    return problem.packed or any((operands.q_lengths, operands.kv_lengths, problem.mask_block, spanned(problem)))


def is_uneven(problem: AttentionProblem) -> bool:
    return _is_ragged(problem) or problem.window != (None, None)


def _needs_tile_counter(problem: AttentionProblem, device: Device, heads: int, tiles: int) -> bool:
    """A counter must be cleared first. Without one, tiles are dealt to the blocks in turn, longest first.

    Then a block whose SM another kernel holds does its whole share late, which doubles the time.
    """
    flops = 2 * math.prod(problem.operands.q.shape[:3]) * problem.kv_len * (problem.head_dim + problem.value_dim)
    if heads * tiles > 2 * device.sms and flops * (1 + 3 * problem.backward) >= _FLOPS_TO_SHARE:
        return True
    if _is_ragged(problem) or (is_uneven(problem) and tiles > 1):
        is_even_slope = not _is_ragged(problem) and problem.window[0] is None and tiles > _FEW_TILES
        return heads * tiles > (4 if is_even_slope else 2) * device.sms
    # Short heads wait for memory. Blocks that share a counter stay on neighbouring heads, which share its pages.
    nbytes = 4 * math.prod(problem.operands.q.shape) * itemsize(problem.dtype)
    return problem.kv_len <= _SHORT_HEAD and nbytes > 4 * device.l2_bytes


def schedules_for(builder: AttentionBuilder, kernels: Sequence[tuple[bool, int, int]]) -> list[Schedule]:
    """One for each kernel of a call, given whether it owns keys, the rows in its tile, and the splits of a tile."""
    problem, device = builder.problem, builder.device
    sizes = [heads_and_tiles(problem, owns_keys, tile) for owns_keys, tile, _ in kernels]
    counts = any(_needs_tile_counter(problem, device, *size) for size in sizes)
    counts = counts or (problem.backward and any(splits > 1 for *_, splits in kernels))
    schedules = []
    for counter, ((owns_keys, _, splits), (heads, tiles)) in enumerate(zip(kernels, sizes, strict=True)):
        tail_heads = 1
        if is_uneven(problem):
            tail_heads = min(_tail_heads(problem, device, owns_keys, tiles), heads) if counts else heads
        argument = SCHEDULE(
            works=heads * tiles * splits,
            early_heads=heads - tail_heads,
            tail_heads=divisor(tail_heads),
            heads=divisor(problem.kv_heads if owns_keys else problem.heads),
            tiles=divisor(tiles),
            splits=divisor(splits),
            counter=counter,
        )
        schedules.append(Schedule(argument, min(heads * tiles * splits, device.sms)))
    if counts:
        add_tile_counters(builder)
    return schedules


def add_tile_counters(builder: AttentionBuilder) -> None:
    builder.params["tile_counters"] = builder.workspace((_COUNTERS,), "int32", cleared=not builder.problem.backward)


def add_long_works(builder: AttentionBuilder, module: Module, schedule: Schedule) -> None:
    """After `add_walk_passes`, and before all of the kernels of `schedules_for`."""
    if builder.problem.mask_block and "tile_counters" in builder.params:
        schedule.argument.value["long_works"] = builder.workspace((2 + _MOST_LONG_WORKS,), "int32")
        builder.with_params(module, "list_long_works", 1, 1024, [schedule.argument], early=True)


def rows_map(view: View, shape: Shape, element_bytes: int, box_rows: int) -> TensorMap:
    """A map of (16-bit column, row, head, batch)."""
    assert view.address
    batch, heads, tokens, dim = shape
    strides = tuple(stride * element_bytes for stride in view.strides[2::-1])
    return TensorMap(view.address, (dim * element_bytes // 2, tokens, heads, batch), strides, (64, box_rows, 1, 1))


def parts_map(problem: AttentionProblem, inputs: Argument, name: str) -> TensorMap:
    """Of what the pass to f16x2 made of an operand, in boxes of the tokens that share a descale."""
    *tokens, dim = getattr(problem.operands, name).shape
    return rows_map(inputs.value[name]["parts"], (*tokens, 2 * part_columns(dim)), 2, F16X2_TOKENS)
