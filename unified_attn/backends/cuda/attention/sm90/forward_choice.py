"""The tiling of a forward pass on Hopper: the one of a few whose estimated time is least."""

import itertools
from typing import NamedTuple

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ...tracing import search
from ..common.small_calls import is_small
from .tiling import (
    FORWARD,
    Tiling,
    count_tiles,
    evened,
    fits_registers,
    is_triangle,
    rows_in_window,
    shared_bytes,
)

# Picoseconds of an H200's SM for a score: for each column of its products, and by consumers, who hide its softmax.
_COLUMN_PS, _SOFTMAX_PS = 0.21, {2: 36, 3: 25, 4: 28}
_MOST_SPLITS = 32  # the merge reads a row's parts one after another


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


def _is_plain(problem: AttentionProblem) -> bool:
    """Whether it has no option but a window, lengths or a dense mask. The less usual tilings were timed so."""
    operands = problem.operands
    has_scores = operands.bias or operands.alibi_slopes or problem.softcap or problem.score_mod or problem.dropout
    return not (has_scores or problem.mask_block or problem.paged or problem.packed)


def _forward_tilings(problem: AttentionProblem, device: Device) -> list[Tiling]:
    """The usual one first. Steps are as long as shared memory allows, up to 128: beyond that causal tiles waste what
    the others gain. More consumers hide more of the softmax and of a tile's end, and one alone makes more tiles.

    A small call that is causal or masked may be of a new length each time, so up to head dim 128 it has no choice.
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
    return [tilings[0], *(tiling for tiling in tilings[1:] if fits_registers(problem, FORWARD, tiling))]


def fastest_forward(problem: AttentionProblem, device: Device) -> Tiling:
    tilings, small = _forward_tilings(problem, device), is_small(problem, device)
    if small and len(tilings) == 1:
        return tilings[0]
    sees_most_keys = problem.window == (None, None) or (is_triangle(problem) and problem.kv_len <= 256)
    if sees_most_keys and not (small or problem.packed or problem.mask_block):
        tilings = [evened(tiling, problem.kv_len) for tiling in tilings]
    candidates = _Candidates(
        tuple(tilings),
        tuple(_pair_fits(problem, tiling, device) for tiling in tilings),
        1 if problem.packed or small else _MOST_SPLITS,
        problem.head_dim + problem.value_dim,
        device.sms,
    )
    keys = rows_in_window(problem, problem.kv_len)

    def counts(tiling: Tiling) -> tuple[int, int, int]:
        slope = min(problem.q_len, keys) - 64 * tiling.consumers if is_triangle(problem) and not problem.packed else 0
        mean_keys = keys - max(slope, 0) // 2
        return (
            count_tiles(problem, FORWARD, tiling.consumers),
            ceil_div(keys, tiling.step),
            ceil_div(mean_keys, tiling.step),
        )

    return _fastest(candidates, *itertools.chain(*map(counts, tilings)))
