"""Cuts the work of a tiled kernel into launches that end before macOS's watchdog would kill them.

A piece is a box of the kernel's outputs. Each row is computed as it would be in a single launch, so no bit changes.
`metal/attention/common/piece.h` is the kernels' side.
"""

import itertools
import math

from ....errors import UnsupportedError
from ....integers import ceil_div
from ....problems import AttentionProblem, Shape
from ..gpu import Gpu
from ..plan import LANES, Piece
from .tiling import Tiling

PIECE_SCALARS = "first_entry", "first_head", "end_head", "first_token", "end_token", "first_slot", "end_slot"

# Costs are in the FLOPs of 16-bit matrices that would take as long. They are estimates, and err on the slow side.
_SOFTMAX_FLOPS = 128  # of a score, beside its products
_NODE_FLOPS = 16  # of an operation of `score_mod`
_ATOMIC_FLOPS = 8192  # of a term of an exact sum that many threads add to
_DEQUANTIZE_FLOPS = 32  # of an element of k or v, which all rows of a tile on the matrix path share
_LOOKUP_FLOPS = 4096  # of a key's page and addresses, likewise
_FLOAT32_FACTOR = 4  # large scores are summed again
_PLAIN_FACTOR = 16
_SHORT_LAUNCHES = 128  # so many of the launches that leave a command buffer open make one piece's work


def score_flops(problem: AttentionProblem, tiling: Tiling, products: int, atomics: int = 0) -> int:
    """Of a kernel that multiplies each tile so many times, and adds each score to so many exact sums."""
    dim = max(problem.head_dim, problem.value_dim)
    if tiling.matrix:
        dim, factor = tiling.padded(dim), _FLOAT32_FACTOR if problem.dtype == "float32" else 1
    else:
        dim, factor = max(dim, 4 * LANES), _PLAIN_FACTOR
    nodes = len(problem.score_mod.graph.nodes) * tiling.dim_slices if problem.score_mod else 0
    key_flops = (2 * dim * _DEQUANTIZE_FLOPS if problem.kv_format else 0) + (_LOOKUP_FLOPS if problem.paged else 0)
    others = nodes * _NODE_FLOPS + atomics * _ATOMIC_FLOPS + key_flops // (tiling.rows if tiling.matrix else 1)
    return factor * (2 * products * dim + _SOFTMAX_FLOPS) + others


def of_queries(problem: AttentionProblem, gpu: Gpu, tiling: Tiling, flops: int, splits: int = 1) -> list[Piece]:
    """A threadgroup for each `QueryTile` and KV split. `flops` are those of one score."""
    shape = splits * problem.operands.q.shape[0], problem.heads, problem.q_len
    keys = ceil_div(_seen(problem, problem.kv_len, tiling), splits)
    return _of_rows(problem, gpu, tiling, shape, problem.group, keys * flops)


def of_keys(problem: AttentionProblem, gpu: Gpu, tiling: Tiling, flops: int) -> list[Piece]:
    """A threadgroup for each `KeyTile`."""
    shape = problem.operands.q.shape[0], problem.kv_heads, problem.kv_len
    return _of_rows(problem, gpu, tiling, shape, 1, problem.group * _seen(problem, problem.q_len, tiling) * flops)


def of_bias(gpu: Gpu, tiling: Tiling, shape: Shape, flops: int) -> list[Piece]:
    """A threadgroup for each tile of an array of this shape. `flops` are those of all."""
    pieces = []
    for window in _windows(shape, (1, 1, tiling.rows, tiling.columns), flops, gpu.piece_flops):
        entries, heads, queries, keys = window
        slots = range(keys.start // tiling.columns, ceil_div(keys.stop, tiling.columns))
        groups = len(slots), ceil_div(len(queries), tiling.rows), len(entries) * len(heads)
        pieces.append(_piece(gpu, groups, window, slots, flops))
    return pieces


def _seen(problem: AttentionProblem, columns: int, tiling: Tiling) -> int:
    """The most columns that a tile of rows visits. What only the device knows, such as lengths, is not counted."""
    left, right = problem.window
    seen = columns if left is None or right is None else min(columns, left + right + tiling.rows)
    return max(seen, 0) + tiling.columns


def _of_rows(
    problem: AttentionProblem, gpu: Gpu, tiling: Tiling, shape: Shape, rows_per_token: int, row_flops: int
) -> list[Piece]:
    tiles = ceil_div(shape[2] * rows_per_token, tiling.rows)
    spare = problem.batch if problem.packed else 0  # `locate_tile` deals out one more slot for each packed sequence
    if (tiles + spare) * tiling.threads >= 2**31:
        rows = shape[2] * rows_per_token
        raise UnsupportedError(f"a KV head has {rows} rows of queries or keys, too many for one Metal grid: split them")
    flops = shape[0] * problem.kv_heads * tiles * tiling.rows * row_flops
    grains = 1, rows_per_token, tiling.rows // math.gcd(tiling.rows, rows_per_token)
    pieces = []
    for window in _windows(shape, grains, flops, gpu.piece_flops):
        entries, heads, tokens = window
        first = max(tokens.start * rows_per_token // tiling.rows - problem.packed, 0)
        slots = range(first, ceil_div(tokens.stop * rows_per_token, tiling.rows) + spare)
        pieces.append(_piece(gpu, (len(slots), len(heads) // rows_per_token, len(entries)), window, slots, flops))
    return pieces


def _piece(gpu: Gpu, groups: tuple[int, int, int], window: tuple[range, ...], slots: range, step_flops: int) -> Piece:
    entries, heads, tokens = window[:3]
    scalars = entries.start, heads.start, heads.stop, tokens.start, tokens.stop, slots.start, slots.stop
    return Piece(groups, window, scalars, is_long=step_flops * _SHORT_LAUNCHES > gpu.piece_flops)


def _windows(shape: Shape, grains: Shape, flops: int, limit: int) -> list[tuple[range, ...]]:
    """Boxes of at most `limit` FLOPs, or of one grain. An axis is cut only if cutting those before it is not enough."""
    if flops <= limit:
        return [tuple(map(range, shape))]
    cuts = []
    for size, grain in zip(shape, grains, strict=True):
        count = ceil_div(size, grain)
        boxes = ceil_div(count, max(limit * count // flops, 1))
        taken = ceil_div(count, boxes)
        cuts.append([range(start, min(start + taken * grain, size)) for start in range(0, size, taken * grain)])
        flops = ceil_div(flops * taken, count)
    return list(itertools.product(*cuts))
