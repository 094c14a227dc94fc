"""When threadgroups share a row's keys, and in how many KV splits. `metal/attention/decode/split_kv.h` cuts them."""

from ....integers import ceil_div
from ....problems import AttentionProblem, Spec

MAX_DECODING_QUERIES = 8  # one token, or the few of speculative decoding
MAX_KV_SPLITS = 64  # with 8 KV heads, six threadgroups for each core of the largest GPU, and little to merge


def is_decoding(problem: AttentionProblem) -> bool:
    """It may not depend on the batch or the number of keys: a sequence's bits would change with them."""
    return problem.q_len <= MAX_DECODING_QUERIES and not problem.packed


def for_any_nearby_length(problem: AttentionProblem) -> AttentionProblem:
    """A problem whose plan serves this one, and is the same while a cache grows by up to 128 keys.

    The forward kernel takes the number of keys from `k` when it is launched, and an empty KV split changes no bit.
    """
    specs = problem.operands
    if problem.backward or not is_decoding(problem) or specs.mask or specs.bias or specs.mask_blocks:
        return problem
    kv_len = ceil_div(problem.kv_len, min_split_keys(1)) * min_split_keys(1)
    k, v = (
        Spec((*x.shape[:2], kv_len, x.shape[3]), x.dtype, x.strides and (0, 0, 0, x.strides[3]))
        for x in (specs.k, specs.v)
    )
    return problem.with_lengths(specs._replace(k=k, v=v), problem.q_len, kv_len)


def min_split_keys(tile_rows: int) -> int:
    """Whole tiles, and enough of them that a split's float32 results are a sixteenth of the 16-bit cache it reads."""
    return 16 * max(tile_rows, 8)


def kv_splits(problem: AttentionProblem, tile_rows: int) -> int:
    """The most that any sequence of the problem can have."""
    return min(ceil_div(problem.reach, min_split_keys(tile_rows)), MAX_KV_SPLITS)
