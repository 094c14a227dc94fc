"""The size of a tile of scores, and the memory that follows from it."""

from ....problems import AttentionProblem
from ..blocks import BLOCK_ELEMENTS, wide_dtype

# A tile of scores fills one block. It is wider than tall because a row's maximum, sum and rescaling are paid per tile.
TILE_KEYS = 512
TILE_ROWS = BLOCK_ELEMENTS // TILE_KEYS  # a row is one query of one of the heads that share a KV head
INVARIANT_KEYS = 256  # every tile is padded to this, and each query reads it anew


def tile_shape(problem: AttentionProblem) -> tuple[int, int]:
    """Queries and keys."""
    if problem.invariant:
        return max(TILE_ROWS // problem.group, 1), INVARIANT_KEYS
    if problem.tiles and not problem.backward:
        return problem.tiles.block_q, problem.tiles.block_kv
    return max(TILE_ROWS // problem.group, 1), TILE_KEYS


def tile_elements(problem: AttentionProblem, q_len: int, kv_len: int) -> int:
    """Scores, queries, keys, values and outputs of one KV head's tile."""
    tile_queries, tile_keys = tile_shape(problem)
    rows, keys = problem.group * min(q_len, tile_queries), tile_keys if problem.invariant else min(kv_len, tile_keys)
    return rows * keys + (rows + keys) * (problem.head_dim + problem.value_dim)


def workspace_bytes(problem: AttentionProblem) -> int:
    """The tiles of one `SequenceGroup` and, in the backward pass, its sums for dk and dv. Temporaries are left out."""
    elements = tile_elements(problem, problem.q_len, problem.kv_len)
    kv_heads = min(max(BLOCK_ELEMENTS // elements, 1), problem.batch * problem.kv_heads)
    if problem.backward:
        elements = 2 * elements + problem.kv_len * (problem.head_dim + problem.value_dim)
    return kv_heads * elements * wide_dtype(problem.dtype).itemsize
