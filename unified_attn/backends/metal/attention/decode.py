"""When threadgroups share a row's keys, and in how many KV splits. `metal/attention/decode/split_kv.h` cuts them."""

from ....integers import ceil_div
from ....problems import AttentionProblem

MAX_DECODING_QUERIES = 8  # one token, or the few of speculative decoding
MAX_KV_SPLITS = 64  # with 8 KV heads, six threadgroups for each core of the largest GPU, and little to merge


def is_decoding(problem: AttentionProblem) -> bool:
    """It may not depend on the batch or the number of keys: a sequence's bits would change with them."""
    return problem.q_len <= MAX_DECODING_QUERIES and not problem.packed


def min_split_keys(tile_rows: int) -> int:
    """Whole tiles, and enough of them that a split's float32 results are a sixteenth of the 16-bit cache it reads."""
    return 16 * max(tile_rows, 8)


def kv_splits(problem: AttentionProblem, tile_rows: int) -> int:
    """The most that any sequence of the problem can have."""
    return min(ceil_div(problem.reach, min_split_keys(tile_rows)), MAX_KV_SPLITS)
