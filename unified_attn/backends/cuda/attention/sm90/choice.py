"""The tiling that each Hopper kernel gets: the fastest, made smaller until its options fit."""

from collections.abc import Iterator

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ...tracing import search
from ..common.gradient_parts import MOST_PARTS
from ..common.small_calls import is_small
from .forward_choice import fastest_forward
from .tiling import (
    DK_DV,
    DQ,
    DV,
    FORWARD,
    WIDE_DK_DV,
    Role,
    Tiling,
    count_tiles,
    evened,
    fits_registers,
    is_triangle,
    roles,
    rows_in_window,
    shared_bytes,
)

_THIRD_CONSUMER_GAIN = 1.06  # of the dQ kernel up to head dim 64, where the exponentials need hiding
_LEAST_PART = 4096  # of a backward pass: about 25 µs at head dim 128, beside which adding the parts up is small
_LEAST_SPLIT = 2048  # by which the longest tile must exceed the others, to pay for a last kernel
_LEAST_IDLE_PART = 512  # where each part has an SM to itself
_PART_ENDS = 256  # what a part's start and end take
_MOST_WAVES = 8  # of parts


def _backward(problem: AttentionProblem, role: Role, device: Device) -> Tiling:
    """The longest step whose scores and their gradients fit in registers beside the sums."""
    dim = max(problem.head_dim, problem.value_dim)
    if dim <= 64:
        three = Tiling(3, 96, own_stages=2, stages=3, value_stages=3)
        may_be_tall = role == DQ and not problem.mask_block and not is_small(problem, device)
        if may_be_tall and fits_registers(problem, DQ, three):
            tall, short = (count_tiles(problem, DQ, consumers) for consumers in (3, 2))
            all_at_once = (
                tall <= device.sms - count_tiles(problem, DK_DV, 2) < short
            )  # beside the other kernel's blocks
            if all_at_once or 3 * ceil_div(tall, device.sms) < 2 * ceil_div(short, device.sms) * _THIRD_CONSUMER_GAIN:
                return three
        tiling = Tiling(2, 128, own_stages=2, stages=3, value_stages=3, take_turns=False)  # turns cost 1% here
        has_few_queries = problem.q_len <= 256 and problem.kv_len > 512 and not (problem.packed or problem.mask_block)
        is_underfilled = role.owns_keys and has_few_queries and not 96 < problem.q_len <= 128
        return evened(tiling, problem.q_len) if is_underfilled else tiling
    if role == WIDE_DK_DV:
        return Tiling(2, 64, stages=3, value_stages=2)
    if role == DK_DV:
        return Tiling(2, 64, own_stages=2, stages=3, value_stages=3)
    if role == DV:
        return Tiling(2, 80)
    return Tiling(2, 128) if dim <= 128 else Tiling(2, 64)


def _backward_work(problem: AttentionProblem, role: Role) -> tuple[int, int]:
    """The products of the role's longest tile, and of all of its tiles, in units of one with a row of 128 columns.

    Packed sequences count as of average length, and a sparse mask as without holes.
    """
    other = (problem.q_len if role.owns_keys else problem.kv_len) // (problem.batch if problem.packed else 1)
    seen = rows_in_window(problem, other)
    longest = max(seen, 128) * (problem.group if role.owns_keys else 1) * (1 + 2 * role.with_ds + role.with_p)
    longest = longest * ceil_div(max(problem.head_dim, problem.value_dim), 128) // (1 + role.shares_rows)
    is_halved = is_triangle(problem) and 2 * problem.q_len > problem.kv_len
    return longest, longest * count_tiles(problem, role, 2) // (1 + is_halved)


@search
def _evenest_split(sms: int, tiles: int, longest: int) -> int:
    """For equally long tiles that have the GPU to themselves."""
    most = max(min(longest // _LEAST_PART, _MOST_WAVES * sms // tiles, MOST_PARTS), 1)
    return min(
        range(1, most + 1),
        key=lambda n: ceil_div(tiles * n, sms) * (longest // n + _PART_ENDS) + _LEAST_SPLIT * (n > 1),
    )


def _follows_short_tiles(problem: AttentionProblem, role: Role, device: Device) -> bool:
    """With few queries, tiles of keys are many and short. They end together, and then dQ's have the GPU."""
    first = roles(problem)[0]
    if role != DQ or count_tiles(problem, first, 2) <= 2 * device.sms:
        return False
    return _backward_work(problem, DQ)[0] >= 4 * max(_backward_work(problem, first)[0], _LEAST_PART)


def _split(problem: AttentionProblem, role: Role, tiling: Tiling, device: Device) -> Tiling:
    """A backward pass is split if its longest tile is more than an SM's fair share. The parts are half of that.

    They are smaller where half of the SMs can take them all at once. The rest are for the other kernel.
    """
    longest = _backward_work(problem, role)[0]
    if _follows_short_tiles(problem, role, device):
        return tiling._replace(splits=_evenest_split(device.sms, count_tiles(problem, DQ, tiling.consumers), longest))
    beside = (DV,) if role == DV else roles(problem)  # it starts last, so no other kernel fills the SMs that it leaves
    fair_share = sum(_backward_work(problem, each)[1] for each in beside) // device.sms
    if longest <= max(fair_share, _LEAST_SPLIT + min(fair_share, _LEAST_PART)):
        return tiling
    at_once = min(longest // _LEAST_IDLE_PART, device.sms // (2 * count_tiles(problem, role, 2)))
    return tiling._replace(splits=min(max(longest // max(fair_share // 2, _LEAST_PART), at_once, 1), MOST_PARTS))


def _ever_smaller(tiling: Tiling) -> Iterator[Tiling]:
    """What to give up when options need room, cheapest first."""
    for step in range(tiling.step, 0, -16):
        tiling = tiling._replace(step=step)
        single = tiling._replace(own_stages=1)
        lean = single._replace(stages=2, value_stages=2)
        yield from (tiling, single, lean, lean._replace(value_stages=1))


def _requested(problem: AttentionProblem) -> Tiling | None:
    """The caller's tiles are for the forward pass."""
    return (
        None if problem.backward or not problem.tiles else Tiling(problem.tiles.block_q // 64, problem.tiles.block_kv)
    )


def can_build(problem: AttentionProblem) -> bool:
    if (tiling := _requested(problem)) is None:
        return True
    whole = problem.tiles is not None and problem.tiles.block_q in (64, 128, 192) and tiling.step % 16 == 0
    return whole and fits_registers(problem, FORWARD, tiling)


def _with_staged_out(problem: AttentionProblem, tiling: Tiling, device: Device) -> Tiling:
    """It gains 1% at head dim 128, and nothing on narrow heads. A score function needs the registers."""
    staged = tiling._replace(staged_out=True)
    gains = tiling.splits == 1 and problem.value_dim > 80 and not problem.score_mod
    return staged if gains and shared_bytes(problem, FORWARD, staged) <= device.shared_bytes else tiling


def tiling_for(problem: AttentionProblem, role: Role, device: Device) -> Tiling:
    tiling = _requested(problem) or next(
        tiling
        for tiling in _ever_smaller(
            fastest_forward(problem, device) if role == FORWARD else _backward(problem, role, device)
        )
        if not problem.mask_block or tiling.step.bit_count() == 1  # other steps would straddle its blocks
        if shared_bytes(problem, role, tiling) <= device.shared_bytes and fits_registers(problem, role, tiling)
    )
    return _with_staged_out(problem, tiling, device) if role == FORWARD else _split(problem, role, tiling, device)
