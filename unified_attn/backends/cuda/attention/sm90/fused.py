"""Hopper's 16-bit backward pass in one kernel (`cuda/attention/sm90/fused_backward.cu`), and where it is chosen."""

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ...structs import Argument, Struct
from ..common.arguments import DQ_SUMS
from ..common.blocks import BlockOrder, heads_and_tiles
from ..common.builder import AttentionBuilder, Summary
from ..passes.spans_and_delta import add_delta
from .schedule import add_tile_counters, rows_map

_KEYS = 128  # of a block
_THREADS, _ROUNDING_THREADS = 384, 256
_SHARED_BYTES = 227 * 1024
_STEPS = {64: 128, 128: 64}  # by head dim
_LEAST_WAVES = 8  # of tiles. A second kernel would fill the SMs that the last wave leaves idle
_LEAST_STEPS = {64: 8, 128: 32}  # of a walk, by head dim. Between two walks the tensor cores rest
_LEAST_ORDERED = 4096  # tokens
_QUERIES_SIDE_BY_SIDE = 32768  # with fewer, blocks catch up with the one before; with more, L2 has lost its tiles


def _width(dim: int) -> int:
    return ceil_div(dim, 16) * 16


def _serves(problem: AttentionProblem) -> bool:
    """The options that are left out need registers, shared memory or a walk with holes."""
    operands, width = problem.operands, _width(problem.head_dim)
    if not problem.backward or width not in _STEPS or _width(problem.value_dim) != width:
        return False
    if operands.mask or operands.bias or problem.mask_block or problem.score_mod or problem.softcap:
        return False
    return width == 128 or not (problem.dropout or operands.alibi_slopes)


def _pays(problem: AttentionProblem, device: Device) -> bool:
    """Packed sequences count as of average length. In a fixed order, short walks would wait for the long ones."""
    operands, width, (left, right) = problem.operands, _width(problem.head_dim), problem.window
    tokens = min(problem.q_len, problem.kv_len) // (problem.batch if problem.packed else 1)
    is_bounded = left is not None or right is not None
    is_uneven = is_bounded or problem.packed or operands.q_lengths or operands.kv_lengths
    if problem.deterministic and (is_uneven or tokens < _LEAST_ORDERED):
        return False
    seen = tokens // (1 + is_bounded)
    if left is not None and right is not None:
        seen = min(seen, left + right + 1)
    heads, tiles = heads_and_tiles(problem, True, _KEYS)
    return seen >= _LEAST_STEPS[width] * _STEPS[width] and heads * tiles >= _LEAST_WAVES * device.sms


def is_faster(problem: AttentionProblem, device: Device) -> bool:
    """Than the kernels of `backward.cu`."""
    return _serves(problem) and device.shared_bytes >= _SHARED_BYTES and _pays(problem, device)


_SCHEDULE = Struct("FusedSchedule", tiles="int", heads="int", early_heads="int", together="int")
_TAIL_TILES_PER_SM = 2.0
_FOLLOWS = True


def _rises(problem: AttentionProblem) -> bool:
    return problem.deterministic and problem.window[1] is not None and not problem.packed


def _schedule(problem: AttentionProblem, device: Device) -> Argument:
    heads, tiles = heads_and_tiles(problem, True, _KEYS)
    if _rises(problem):
        tail = min(ceil_div(int(_TAIL_TILES_PER_SM * device.sms), tiles), heads)
        return _SCHEDULE(tiles=tiles, heads=heads, early_heads=heads - tail, together=max(tail, 1))
    together = ceil_div(_QUERIES_SIDE_BY_SIDE * (problem.batch if problem.packed else 1), problem.q_len * problem.group)
    return _SCHEDULE(tiles=tiles, heads=heads, early_heads=0, together=ceil_div(heads, ceil_div(heads, together)))


def build(builder: AttentionBuilder) -> Summary:
    problem, width = builder.problem, _width(builder.problem.head_dim)
    step = _STEPS[width]
    module = builder.module(
        "sm90/fused_backward.cu",
        HEAD_DIM=width,
        VALUE_DIM=width,
        STEP=step,
        CONSUMERS=2,
        OWNS_KEYS=True,
        ORDERED=problem.deterministic,
        PAGE_ROWS=0,
        STAGED_BIAS=False,
        SPLIT_KV=False,
        SHARED_BYTES=_SHARED_BYTES,
        LAST_KEYS_FIRST=_rises(problem),
        FOLLOWS_COUNTS=_FOLLOWS and not problem.packed,
    )
    module = module._replace(structs=(*module.structs, _SCHEDULE))
    heads, tiles = heads_and_tiles(problem, False, step)
    sums = DQ_SUMS(
        parts=builder.workspace((heads, tiles, step, width), "float32"),
        counts=builder.workspace((heads, tiles, 2), "int32", cleared=True),
        tiles=tiles,
    )
    add_tile_counters(builder)
    add_delta(builder)
    maps = [
        rows_map(builder.params[name], getattr(problem.operands, name).shape, 2, rows)
        for name, rows in (("q", step), ("dout", step), ("k", _KEYS), ("v", _KEYS))
    ]
    schedule, queries = _schedule(problem, builder.device), BlockOrder(tiles, heads, together=1)
    blocks = min(schedule.value["heads"] * schedule.value["tiles"], builder.device.sms)
    builder.with_params(module, "fused_backward", blocks, _THREADS, [schedule, *maps, sums], _SHARED_BYTES, early=True)
    builder.with_params(module, "round_dq", queries.blocks, _ROUNDING_THREADS, [queries.argument, sums], early=True)
    return Summary(f"hopper fused {_KEYS}x{step}", problem.deterministic)
