"""The backward pass of long, wide float32 heads on Hopper, patch by patch (`cuda/attention/panels/patches.cuh`)."""

import itertools
import math
from typing import NamedTuple

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...compiler import Module
from ...device import Device
from ...structs import Argument, Struct
from ..common.builder import AttentionBuilder
from ..common.f16x2 import F16X2_TOKENS
from ..sm90.schedule import parts_map

TILE = F16X2_TOKENS
_THREADS, _SHARED_BYTES = 384, (3 * 64 + 1) * 1024  # as in patches.cuh
_MOST_TILES = 2048  # of a patch, whose weights and dscores then take 256 MiB
_LONGEST_SIDE = 80  # in tiles. A longer walk would be more than an SM's share of the patch
_LEAST_TILES, _LEAST_WALKS = 64, 6  # fewer would leave most SMs idle, and the other kernel can split its walks
_LEAST_TOKENS = TILE + 1

_PATCH = Struct(
    "Patch",
    **dict.fromkeys(("weights", "dscores"), "StoredTile*"),  # [heads, rows, columns]
    **dict.fromkeys(("first_head", "first_row", "first_column", "heads", "rows", "columns"), "int"),
)


class _Extent(NamedTuple):
    """In tiles of scores."""

    heads: int  # KV heads, of all sequences
    rows: int
    columns: int


def _whole(problem: AttentionProblem) -> _Extent:
    rows = problem.group * ceil_div(problem.q_len, TILE)
    return _Extent(problem.batch * problem.kv_heads, rows, ceil_div(problem.kv_len, TILE))


def _largest_patch(whole: _Extent) -> _Extent:
    def even_part(length: int, most: int) -> int:
        return ceil_div(length, ceil_div(length, most))

    columns = even_part(whole.columns, _LONGEST_SIDE)
    rows = even_part(whole.rows, min(_MOST_TILES // columns, _LONGEST_SIDE))
    return _Extent(even_part(whole.heads, _MOST_TILES // (rows * columns)), rows, columns)


def suits(problem: AttentionProblem, device: Device) -> bool:
    """Where most tiles may be hidden, walking the others costs less."""
    operands = problem.operands
    is_ragged = problem.packed or operands.q_lengths or operands.kv_lengths
    return device.arch == 90 and not is_ragged and not problem.mask_block and problem.window[0] is None


def serves(problem: AttentionProblem, device: Device) -> bool:
    """Of the backward passes in f16x2."""
    if not suits(problem, device) or problem.q_len < _LEAST_TOKENS or problem.kv_len < _LEAST_TOKENS:
        return False
    patch = _largest_patch(_whole(problem))
    return math.prod(patch) >= _LEAST_TILES and patch.heads * min(patch.rows, patch.columns) >= _LEAST_WALKS


def add_kernels(builder: AttentionBuilder, inputs: Argument) -> None:
    """After the passes that find `inputs` and delta."""
    problem, whole = builder.problem, _whole(builder.problem)
    largest = _largest_patch(whole)
    stored = {name: builder.workspace((*largest, TILE, TILE), "float32") for name in ("weights", "dscores")}
    maps = [parts_map(problem, inputs, name) for name in ("q", "k", "v", "dout")]
    q, k, _, dout = maps
    scores, sums = _module(builder, "panels/patch_scores.cu"), _module(builder, "panels/patch_sums.cu")
    head_tiles, value_tiles = ceil_div(problem.head_dim, TILE), ceil_div(problem.value_dim, TILE)

    firsts = [[n * part for n in range(ceil_div(length, part))] for length, part in zip(whole, largest, strict=True)]
    for first in itertools.product(*firsts):
        heads, rows, columns = (min(part, end - at) for part, end, at in zip(largest, whole, first, strict=True))
        patch = Argument(_PATCH, (*stored.values(), *first, heads, rows, columns))
        grid = rows * columns, heads
        builder.with_params(scores, "patch_scores", grid, _THREADS, [patch, inputs, *maps], _SHARED_BYTES, early=True)
        blocks = heads * (rows * head_tiles + columns * (head_tiles + value_tiles))
        builder.with_params(
            sums, "patch_sums", blocks, _THREADS, [patch, inputs, q, k, dout], _SHARED_BYTES, early=True
        )


def _module(builder: AttentionBuilder, source: str) -> Module:
    problem = builder.problem
    module = builder.module(source, HEAD_DIM=problem.head_dim, VALUE_DIM=problem.value_dim, SHARED_BYTES=_SHARED_BYTES)
    return module._replace(structs=(*module.structs, _PATCH))
