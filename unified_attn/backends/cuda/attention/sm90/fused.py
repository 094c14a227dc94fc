"""Hopper's 16-bit backward pass in one kernel (`cuda/attention/sm90/fused_backward.cu`), and where it is chosen."""

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ...structs import Argument, Struct
from ..common.arguments import DQ_SUMS
from ..common.blocks import BlockOrder, heads_and_tiles
from ..common.builder import AttentionBuilder, Summary
from ..passes.spans_and_delta import add_delta
from .schedule import add_tile_counters, is_uneven, rows_map
from .tiling import is_triangle

_KEYS = 128  # of a block
_THREADS, _ROUNDING_THREADS = 384, 256
_SHARED_BYTES = 227 * 1024
_STEPS = {64: 128, 128: 64}  # by head dim
_MANY_WAVES = 6  # of tiles. With fewer the last must be nearly full, as no second kernel fills the SMs that it leaves
_FEW_WAVES = 5  # up to which all heads go out side by side, if their walks differ
_FEW_WAVES_IN_GROUPS = 3  # likewise for groups of wide heads, which then go out in two halves
_TRAILING_TOKENS = 320  # times a group's size squared: up to there, few waves of such heads are faster in two kernels
_LEAST_TOKENS = 768  # between two walks the tensor cores rest
_TAIL_TILES_PER_SM = 2  # that go out longest first, behind the heads that have their last keys first
_LEAST_RISING_STEPS = 16  # of a head's longest walk, for its last keys to go first

# Heads go out side by side until their longest walks have so many steps. With fewer, blocks catch up with the one
# before, and sooner if walks differ in length. With more, L2 has lost a tile by the time that the next block comes.
_STEPS_SIDE_BY_SIDE, _UNEVEN_STEPS_SIDE_BY_SIDE = 256, 768

_SCHEDULE = Struct("FusedSchedule", tiles="int", heads="int", early_heads="int", together="int")


def _width(dim: int) -> int:
    return ceil_div(dim, 16) * 16


def _longest_walk(problem: AttentionProblem) -> int:
    """In steps. That of packed sequences counts them all."""
    return problem.group * ceil_div(problem.q_len, _STEPS[_width(problem.head_dim)])


def _serves(problem: AttentionProblem) -> bool:
    """The options that are left out need registers, shared memory or a walk with holes."""
    operands, width = problem.operands, _width(problem.head_dim)
    if not problem.backward or width not in _STEPS or _width(problem.value_dim) != width:
        return False
    if operands.mask or operands.bias or problem.mask_block or problem.score_mod or problem.softcap:
        return False
    return width == 128 or not (problem.dropout or operands.alibi_slopes)


def _is_causal_in_few_waves(problem: AttentionProblem, device: Device) -> bool:
    heads, tiles = heads_and_tiles(problem, True, _KEYS)
    return is_triangle(problem) and heads * tiles <= _FEW_WAVES * device.sms


def _trails_in_groups(problem: AttentionProblem, device: Device) -> bool:
    """In few waves of causal walks, the second starts as the first ends, each block two steps for every head of its
    group behind the one before. At head dim 128, L2 does not keep that many steps' tiles of dQ, q and dout.
    """
    return problem.group > 1 and _width(problem.head_dim) == 128 and _is_causal_in_few_waves(problem, device)


def _pays(problem: AttentionProblem, device: Device) -> bool:
    """Packed sequences count as of average length."""
    (left, right), sequences = problem.window, problem.batch if problem.packed else 1
    tokens = min(problem.q_len, problem.kv_len) // sequences
    seen = tokens if left is None or right is None else min(tokens, left + right + 1)
    if seen < _LEAST_TOKENS:
        return False
    if _trails_in_groups(problem, device) and tokens <= _TRAILING_TOKENS * problem.group**2:
        return False
    heads, tiles = heads_and_tiles(problem, True, _KEYS)
    if problem.deterministic and 2 * heads * _longest_walk(problem) < 3 * device.sms:  # blocks would queue at each tile
        return False
    if is_triangle(problem):  # the longest walk is twice the mean, and must be about an SM's share at most
        return 8 * heads * tiles >= 15 * device.sms
    return 8 * heads * tiles >= 7 * min(ceil_div(heads * tiles, device.sms), _MANY_WAVES) * device.sms


def is_faster(problem: AttentionProblem, device: Device) -> bool:
    """Than the kernels of `backward.cu`."""
    return _serves(problem) and device.shared_bytes >= _SHARED_BYTES and _pays(problem, device)


def _has_last_keys_first(problem: AttentionProblem) -> bool:
    """With groups of heads a block trails the one before by so many steps that L2 does not keep their tiles."""
    is_diagonal = problem.window[1] is not None and not problem.packed and 4 * problem.kv_len <= 5 * problem.q_len
    return (
        problem.deterministic and is_diagonal and problem.group == 1 and _longest_walk(problem) >= _LEAST_RISING_STEPS
    )


def _schedule(problem: AttentionProblem, device: Device) -> Argument:
    heads, tiles = heads_and_tiles(problem, True, _KEYS)
    if _has_last_keys_first(problem):
        tail = min(ceil_div(_TAIL_TILES_PER_SM * device.sms, tiles), heads)
        return _SCHEDULE(tiles=tiles, heads=heads, early_heads=heads - tail, together=tail)
    steps = _UNEVEN_STEPS_SIDE_BY_SIDE if problem.deterministic and is_uneven(problem) else _STEPS_SIDE_BY_SIDE
    together = ceil_div(steps * (problem.batch if problem.packed else 1), _longest_walk(problem))
    if _is_causal_in_few_waves(problem, device):  # a later head's longest walk would end last
        in_halves = _trails_in_groups(problem, device) and heads * tiles > _FEW_WAVES_IN_GROUPS * device.sms
        together = ceil_div(heads, 2) if in_halves else heads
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
        WITH_DS=True,
        ORDERED=problem.deterministic,
        PAGE_ROWS=0,
        STAGED_BIAS=False,
        SPLIT_KV=False,
        SHARED_BYTES=_SHARED_BYTES,
        LAST_KEYS_FIRST=bool(_has_last_keys_first(problem)),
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
