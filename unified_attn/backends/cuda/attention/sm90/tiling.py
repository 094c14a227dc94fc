"""The shapes of the Hopper kernels, and the shared memory that they take. Nothing here needs a GPU."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ...tracing import search
from ..common.block_mask import blocks_are_cells
from ..common.gradient_parts import MOST_PARTS
from ..common.score_mod import registers_per_score
from ..common.small_calls import is_small
from ..passes import captured_terms

_THIRD_CONSUMER_GAIN = 1.06  # of the dQ kernel up to head dim 64, where the exponentials need hiding
_SHORTEST_EVEN_STEP = 80
_REGISTERS = {1: 232, 2: 232, 3: 160, 4: 116}  # of a consumer's thread. Four get 112, and need four fewer for the rest
# Picoseconds of an H200's SM for a score: for each column of its products, and by consumers, who hide its softmax.
_COLUMN_PS, _SOFTMAX_PS = 0.21, {2: 36, 3: 25, 4: 28}
_MOST_SPLITS = 32  # the merge reads a row's parts one after another
_LEAST_PART = 4096  # of a backward pass: about 25 µs at head dim 128, beside which adding the parts up is small
_LEAST_SPLIT = 2048  # by which the longest tile must exceed the others, to pay for a last kernel
_LEAST_IDLE_PART = 512  # where each part has an SM to itself


class Role(NamedTuple):
    """What one kernel computes, in the terms of `backward.cu`."""

    name: str
    owns_keys: bool = False
    with_ds: bool = False
    with_p: bool = False
    shares_rows: bool = False  # its consumers own the same 64, as in `wide_backward.cu`

    def own_rows(self, consumers: int) -> int:
        return 64 if self.shares_rows else 64 * consumers


FORWARD = Role("out", with_p=True)
DQ = Role("dq", with_ds=True)
DK_DV = Role("dkdv", owns_keys=True, with_ds=True, with_p=True)
WIDE_DK_DV = DK_DV._replace(shares_rows=True)
DK = Role("dk", owns_keys=True, with_ds=True)
DV = Role("dv", owns_keys=True, with_p=True)


class Tiling(NamedTuple):
    consumers: int  # warpgroups, which own 64 rows each
    step: int  # rows of the other side in one step
    own_stages: int = 1
    stages: int = 2
    value_stages: int = 2
    take_turns: bool = True
    splits: int = 1  # parts of a tile's walk, which different blocks take
    paired: bool = False  # there are two, whose blocks merge their rows between them

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def parts(self) -> int:
        """Results for each row that the kernel leaves. More than one need merging."""
        return 1 if self.paired else self.splits


def roles(problem: AttentionProblem) -> tuple[Role, ...]:
    if not problem.backward:
        return (FORWARD,)
    if problem.head_dim + problem.value_dim <= 256:  # both fit in a consumer's registers
        return DK_DV, DQ
    can_share = not (problem.operands.bias or problem.mask_block or problem.score_mod)
    return (WIDE_DK_DV, DQ) if can_share else (DK, DQ, DV)


def stages_bias(problem: AttentionProblem) -> bool:
    """Whether the copy engine can fetch the bias."""
    bias = problem.operands.bias
    if not bias or bias.dtype != problem.dtype or not bias.aligned or bias.shape[3] == 1:
        return False
    *outer, (_, key_stride) = zip(bias.shape, bias.strides, strict=True)
    return key_stride == 1 and all(size == 1 or (stride > 0 and stride % 8 == 0) for size, stride in outer)


def _panel_bytes(rows: int, columns: int) -> int:
    return rows * 128 * ceil_div(columns, 64)


def shared_bytes(problem: AttentionProblem, role: Role, tiling: Tiling) -> int:
    """Room for the kernel's `Shared`, as it asserts."""
    own = _panel_bytes(64, problem.head_dim) + (_panel_bytes(64, problem.value_dim) if role.with_ds else 0)
    tiles = own + 4 * 64 * tiling.step if role.shares_rows else tiling.consumers * tiling.own_stages * own
    tiles += tiling.stages * _panel_bytes(tiling.step, problem.head_dim)
    tiles += tiling.value_stages * _panel_bytes(tiling.step, problem.value_dim)
    if stages_bias(problem):
        queries, keys = (tiling.step, 64) if role.owns_keys else (64, tiling.step)
        tiles += tiling.consumers * _panel_bytes(2 * 8 if problem.operands.bias.shape[2] == 1 else queries, keys)
    if tiling.paired:
        tiles += tiling.consumers * 32 * 4 * (ceil_div(problem.value_dim, 16) * 16 + 16)
    if role == DQ:
        tiles += 4 * tiling.consumers * captured_terms.warp_bytes(problem)
    notes = tiling.stages * 4 * tiling.step * (2 * role.owns_keys + bool(problem.backward and problem.dropout))
    return tiles + ceil_div(notes + 512, 1024) * 1024  # barriers and the like take less than 512


def _fits_registers(problem: AttentionProblem, role: Role, tiling: Tiling) -> bool:
    """Counts a thread's sums and scores; the rest is what ptxas was seen to need for addresses and options."""
    operands = problem.operands
    widths = problem.head_dim * role.with_ds, problem.value_dim * role.with_p
    sums = (max(widths) if role.shares_rows else sum(widths)) // 2
    per_score = 2 + bool(problem.softcap and not role.shares_rows) if role.with_ds else 1.5
    if operands.bias:
        per_score += 0.25 if stages_bias(problem) else 0.5
    per_score += registers_per_score(problem, role.with_ds)
    per_score += captured_terms.registers_per_score(problem) if role == DQ else 0
    rest = 28 + 4 * bool(problem.dropout) + 8 * bool(operands.mask) + 4 * bool(operands.alibi_slopes)
    rest += (4 if blocks_are_cells(problem) else 12) * bool(problem.mask_block) + 16 * bool(problem.score_mod)
    return sums + per_score * tiling.step / 2 + rest <= _REGISTERS[tiling.consumers]


def _tiles(problem: AttentionProblem, role: Role, consumers: int) -> int:
    heads, tokens = (problem.kv_heads, problem.kv_len) if role.owns_keys else (problem.heads, problem.q_len)
    return heads * ceil_div(tokens, role.own_rows(consumers)) * (1 if problem.packed else problem.batch)


class _Candidates(NamedTuple):
    """The tilings of a forward pass that do not split keys, and what is needed to compare them and their splits."""

    tilings: tuple[Tiling, ...]
    pairs_fit: tuple[bool, ...]  # for each tiling
    most_splits: int
    columns: int  # of a key and its value
    sms: int


def _microseconds(candidates: _Candidates, tiling: Tiling, tiles: int, steps: int, mean_steps: int) -> float:
    """A fit to timings of 96 to 16,384 tokens, which is within about 5%. Below head dim 64 the softmax bounds them."""
    columns, consumers = max(candidates.columns, 128), tiling.consumers
    score = (_COLUMN_PS * columns + _SOFTMAX_PS[max(consumers, 2)]) * (1.5 if consumers == 1 else 1)
    step, ends = 64e-6 * consumers * tiling.step * score, 0.7 + consumers * columns / 400
    longest = ends + ceil_div(steps, tiling.splits) * step
    if mean_steps < steps and tiles > candidates.sms:  # short tiles fill the gaps
        return max(longest, (tiles / candidates.sms + 0.5) * (ends + mean_steps * step))
    merge = 7 + tiling.parts / 8 if tiling.parts > 1 else 1 if tiling.paired else 0
    return ceil_div(tiles * tiling.splits, candidates.sms) * longest + merge


def _as_pair(tiling: Tiling) -> Tiling:
    return tiling._replace(own_stages=1, splits=2, paired=True)


def _pair_fits(problem: AttentionProblem, tiling: Tiling, device: Device) -> bool:
    """A pair is a cluster of two blocks."""
    return device.cluster_blocks >= 2 and shared_bytes(problem, FORWARD, _as_pair(tiling)) <= device.shared_bytes


@search
def _fastest(candidates: _Candidates, *counts: int) -> Tiling:
    """`counts` are, for each tiling in turn, its tiles, the steps of the longest, and their mean."""
    options = list(zip(candidates.tilings, counts[::3], counts[1::3], counts[2::3], strict=True))
    for (tiling, tiles, steps, mean_steps), pair_fits in zip(options[:], candidates.pairs_fit, strict=True):
        most = min(candidates.sms // tiles, candidates.most_splits) if tiling.consumers < 4 else 1
        options += [(tiling._replace(splits=splits), tiles, steps, mean_steps) for splits in range(2, most + 1)]
        if most >= 2 and pair_fits:
            options.append((_as_pair(tiling), tiles, steps, mean_steps))
    return min(options, key=lambda option: _microseconds(candidates, *option))[0]


def _evened(tiling: Tiling, rows: int) -> Tiling:
    """The shortest step with which the rows take no more steps. Each is a kernel to compile, so there are few."""
    step = max(16 * ceil_div(rows, 16 * ceil_div(rows, tiling.step)), _SHORTEST_EVEN_STEP)
    return tiling._replace(step=int(min(step, tiling.step)))


def _is_plain(problem: AttentionProblem) -> bool:
    """Whether it has no option but a mask of either kind, which is where the less usual tilings were timed."""
    operands = problem.operands
    has_scores = operands.bias or operands.alibi_slopes or problem.softcap or problem.score_mod or problem.dropout
    return not (has_scores or problem.mask_block or problem.paged or problem.packed)


def _forward_tilings(problem: AttentionProblem, device: Device) -> list[Tiling]:
    """The usual one first. Steps are as long as shared memory allows, up to 128: beyond that causal tiles waste what
    the others gain. More consumers hide more of the softmax and of a tile's end, and one alone makes more tiles.

    A small call that is causal or masked may be of a new length each time, so it has no choice.
    """
    dim, operands = max(problem.head_dim, problem.value_dim), problem.operands
    is_whole = problem.window == (None, None) and not (operands.q_lengths or operands.kv_lengths or operands.q_offset)
    if dim > 128:
        is_short = is_small(problem, device) or (is_triangle(problem) and problem.kv_len <= 1024)
        usual = Tiling(2, 96 if dim <= 192 else 64 if is_short else 80)
        return [usual, usual._replace(consumers=1, own_stages=2)] if _is_plain(problem) else [usual]
    tilings = [Tiling(2, 128, own_stages=2)]
    if is_small(problem, device) and (operands.mask or operands.bias or not is_whole):
        return tilings
    if dim <= 64 and not problem.mask_block:
        tilings.append(Tiling(3, 128, own_stages=2))
    if _is_plain(problem):
        if dim <= 64 and is_whole:
            tilings.append(Tiling(4, 64, own_stages=2, stages=3, value_stages=3))
        elif 64 < dim <= 96 or (dim > 96 and problem.kv_len <= 512):
            tilings.append(Tiling(3, 96 if dim <= 96 else 80, own_stages=2))
        if problem.q_len <= 64:
            tilings.append(Tiling(1, 128, own_stages=2))
    return [tilings[0], *(tiling for tiling in tilings[1:] if _fits_registers(problem, FORWARD, tiling))]


def _forward(problem: AttentionProblem, device: Device) -> Tiling:
    tilings, small = _forward_tilings(problem, device), is_small(problem, device)
    if small and len(tilings) == 1:
        return tilings[0]
    sees_most_keys = problem.window == (None, None) or (is_triangle(problem) and problem.kv_len <= 256)
    if sees_most_keys and not (small or problem.packed or problem.mask_block):
        tilings = [_evened(tiling, problem.kv_len) for tiling in tilings]
    candidates = _Candidates(
        tuple(tilings),
        tuple(_pair_fits(problem, tiling, device) for tiling in tilings),
        1 if problem.packed or small else _MOST_SPLITS,
        problem.head_dim + problem.value_dim,
        device.sms,
    )
    left, right = problem.window
    keys = problem.kv_len if left is None or right is None else min(problem.kv_len, left + right + 128)

    def counts(tiling: Tiling) -> tuple[int, int, int]:
        slope = min(problem.q_len, keys) - 64 * tiling.consumers if is_triangle(problem) and not problem.packed else 0
        mean_keys = keys - max(slope, 0) // 2
        return _tiles(problem, FORWARD, tiling.consumers), ceil_div(keys, tiling.step), ceil_div(mean_keys, tiling.step)

    return _fastest(candidates, *itertools.chain(*map(counts, tilings)))


def _backward(problem: AttentionProblem, role: Role, device: Device) -> Tiling:
    """The longest step whose scores and their gradients fit in registers beside the sums."""
    dim = max(problem.head_dim, problem.value_dim)
    if dim <= 64:
        three = Tiling(3, 96, own_stages=2, stages=3, value_stages=3)
        may_be_tall = role == DQ and not problem.mask_block and not is_small(problem, device)
        if may_be_tall and _fits_registers(problem, DQ, three):
            tall, short = (_tiles(problem, DQ, consumers) for consumers in (3, 2))
            all_at_once = tall <= device.sms - _tiles(problem, DK_DV, 2) < short  # beside the other kernel's blocks
            if all_at_once or 3 * ceil_div(tall, device.sms) < 2 * ceil_div(short, device.sms) * _THIRD_CONSUMER_GAIN:
                return three
        tiling = Tiling(2, 128, own_stages=2, stages=3, value_stages=3, take_turns=False)  # turns cost 1% here
        has_few_queries = problem.q_len <= 256 and problem.kv_len > 512 and not (problem.packed or problem.mask_block)
        is_underfilled = role.owns_keys and has_few_queries and not 96 < problem.q_len <= 128
        return _evened(tiling, problem.q_len) if is_underfilled else tiling
    if role == WIDE_DK_DV:
        return Tiling(2, 64, stages=3, value_stages=2)
    if role == DK_DV:
        return Tiling(2, 64, own_stages=2, stages=3, value_stages=3)
    if role == DV:
        return Tiling(2, 80)
    return Tiling(2, 128) if dim <= 128 else Tiling(2, 64)


def is_triangle(problem: AttentionProblem) -> bool:
    """Whether queries see all keys up to a diagonal, as under a causal mask."""
    return problem.window[0] is None and problem.window[1] is not None


def _backward_work(problem: AttentionProblem, role: Role) -> tuple[int, int]:
    """The products of the role's longest tile, and of all of its tiles, in units of one with a row of 128 columns.

    Packed sequences count as of average length, and a sparse mask as without holes.
    """
    left, right = problem.window
    other = (problem.q_len if role.owns_keys else problem.kv_len) // (problem.batch if problem.packed else 1)
    seen = other if left is None or right is None else min(other, left + right + 128)
    longest = max(seen, 128) * (problem.group if role.owns_keys else 1) * (1 + 2 * role.with_ds + role.with_p)
    longest = longest * ceil_div(max(problem.head_dim, problem.value_dim), 128) // (1 + role.shares_rows)
    is_halved = is_triangle(problem) and 2 * problem.q_len > problem.kv_len
    return longest, longest * _tiles(problem, role, 2) // (1 + is_halved)


def _split(problem: AttentionProblem, role: Role, tiling: Tiling, device: Device) -> Tiling:
    """A backward pass is split if its longest tile is more than an SM's fair share. The parts are half of that.

    They are smaller where half of the SMs can take them all at once. The rest are for the other kernel.
    """
    longest = _backward_work(problem, role)[0]
    beside = (DV,) if role == DV else roles(problem)  # it starts last, so no other kernel fills the SMs that it leaves
    fair_share = sum(_backward_work(problem, each)[1] for each in beside) // device.sms
    if longest <= max(fair_share, _LEAST_SPLIT + min(fair_share, _LEAST_PART)):
        return tiling
    at_once = min(longest // _LEAST_IDLE_PART, device.sms // (2 * _tiles(problem, role, 2)))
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
    return whole and _fits_registers(problem, FORWARD, tiling)


def tiling_for(problem: AttentionProblem, role: Role, device: Device) -> Tiling:
    tiling = _requested(problem) or next(
        tiling
        for tiling in _ever_smaller(_forward(problem, device) if role == FORWARD else _backward(problem, role, device))
        if not problem.mask_block or tiling.step.bit_count() == 1  # other steps would straddle its blocks
        if shared_bytes(problem, role, tiling) <= device.shared_bytes and _fits_registers(problem, role, tiling)
    )
    return tiling if role == FORWARD else _split(problem, role, tiling, device)
