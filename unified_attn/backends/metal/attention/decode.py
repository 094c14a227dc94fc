"""When threadgroups share a row's keys, and in how many KV splits. `metal/attention/decode/split_kv.h` cuts them."""

from ....integers import ceil_div
from ....problems import AttentionProblem, Spec

MAX_DECODING_QUERIES = 8  # one token, or the few of speculative decoding
MAX_KV_SPLITS = 64  # with 8 KV heads, six threadgroups for each core of the largest GPU, and little to merge

_SCALES = "k_scales", "k_biases", "v_scales", "v_biases"


def has_few_queries(problem: AttentionProblem) -> bool:
    """It may not depend on the batch or the number of keys: a sequence's bits would change with them."""
    return problem.q_len <= MAX_DECODING_QUERIES and not problem.packed


def is_decoding(problem: AttentionProblem) -> bool:
    """An invariant row adds up its keys as it would among many queries, so they are not split."""
    return has_few_queries(problem) and not problem.invariant


def nearby_lengths(problem: AttentionProblem) -> range | None:
    """The 128 numbers of keys that one plan serves, if it serves more than one.

    The forward kernel takes the number of keys from `k` when it is launched, and an empty KV split changes no bit.
    """
    specs, step = problem.operands, min_split_keys(1)
    if problem.backward or problem.paged or not has_few_queries(problem):
        return None
    if specs.mask or specs.bias or specs.mask_blocks:
        return None
    longest = ceil_div(problem.kv_len, step) * step
    return range(longest - step + 1, longest + 1)


def for_any_nearby_length(problem: AttentionProblem) -> AttentionProblem:
    """A problem whose plan serves this one, and is the same at each of `nearby_lengths`."""
    if not (lengths := nearby_lengths(problem)):
        return problem
    specs, kv_len = problem.operands, lengths[-1]
    growing = {"k": specs.k, "v": specs.v}
    if problem.kv_format:
        growing |= {name: x for name in _SCALES if (x := getattr(specs, name)) and x.shape[2] > 1}
    longer = {
        name: Spec((*x.shape[:2], kv_len, x.shape[3]), x.dtype, x.strides and (0, 0, 0, x.strides[3]))
        for name, x in growing.items()
    }
    return problem.with_lengths(specs._replace(**longer), problem.q_len, kv_len)


def min_split_keys(tile_rows: int) -> int:
    """Whole tiles, and enough of them that a split's float32 results are a sixteenth of the 16-bit cache it reads."""
    return 16 * max(tile_rows, 8)


def kv_splits(problem: AttentionProblem, tile_rows: int) -> int:
    """The most that any sequence of the problem can have."""
    return min(ceil_div(problem.reach, min_split_keys(tile_rows)), MAX_KV_SPLITS)
