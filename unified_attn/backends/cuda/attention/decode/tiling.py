"""The shapes of the kernels that `few_queries.py` and `short.py` choose, and the shared memory that they take."""

from typing import NamedTuple

from .....dtypes import itemsize
from .....integers import ceil_div, power_of_two_from
from .....problems import KV_BITS, AttentionProblem
from ...device import Device
from ..common import kv_cache
from ..common.gradient_parts import MOST_PARTS
from ..common.split_kv import SPLIT_GROUP

_MOST_WIDE_SPLITS = 32
_LEAST_SHARED_STEPS = 6  # in 16 bits, where adding up the parts takes as long as two of them
_MOST_ROWS = 2**24  # of a call with splits: the kernels that add them up count elements in 32 bits


def fits(problem: AttentionProblem, device: Device, widest: int) -> bool:
    """What these kernels ask of any problem. `widest` is the largest head dim that the caller has registers for.

    Packed sequences have only a forward kernel here, and float32's backward pass must round as its forward pass does.
    """
    return (
        device.multiplies(problem.dtype)
        and problem.tiles is None
        and (not problem.packed or (not problem.backward and (problem.dtype != "float32" or kv_cache.is_in(problem))))
        and max(problem.head_dim, problem.value_dim) <= widest
        and query_rows(problem) < 2**31
    )


def widest_forward(problem: AttentionProblem) -> int:
    """The head dim whose sums a warp of the forward kernel has registers for."""
    return 512 // itemsize(problem.dtype)


def query_rows(problem: AttentionProblem) -> int:
    return (1 if problem.packed else problem.batch) * problem.heads * problem.q_len


def may_split(problem: AttentionProblem) -> bool:
    return query_rows(problem) < _MOST_ROWS


def typical(problem: AttentionProblem) -> AttentionProblem:
    """To choose by. The lengths of packed sequences are on the GPU, so each counts as one of average length."""
    if not problem.packed:
        return problem
    kv_len = problem.kv_len if problem.paged else ceil_div(problem.kv_len, problem.batch)
    return problem.with_lengths(problem.operands, ceil_div(problem.q_len, problem.batch), kv_len)


def row_tiles_of_head(problem: AttentionProblem, rows: int) -> int:
    """As `GroupRows::numbered` counts them."""
    group_rows = problem.group * problem.q_len
    return group_rows // rows + problem.batch + 1 if problem.packed else ceil_div(group_rows, rows)


def has_score_options(problem: AttentionProblem) -> bool:
    """Whether a score takes more registers than its own."""
    operands = problem.operands
    has_arrays = operands.mask or operands.mask_blocks or operands.bias or operands.alibi_slopes
    return bool(has_arrays or problem.softcap or problem.score_mod or problem.dropout)


def tile_for(size: int, most: int) -> int:
    """The least power of two that holds `size`, up to `most`. It is compiled in, so it need not stay traced."""
    return int(min(power_of_two_from(size), most))


def padded_dims(problem: AttentionProblem) -> tuple[int, int]:
    return 16 * ceil_div(problem.head_dim, 16), 16 * ceil_div(problem.value_dim, 16)


def key_bytes(problem: AttentionProblem) -> int:
    """Of one key and its value in shared memory."""
    return sum(padded_dims(problem)) * itemsize(problem.dtype)


def keeps_codes(problem: AttentionProblem) -> bool:
    """Whether the forward kernel has `CodeMatrix`es. They add in another order, which `invariant` does not allow."""
    return kv_cache.has_vectors_of_codes(problem) and not problem.invariant


def staged_bytes(problem: AttentionProblem) -> int:
    """Of one key and its value in a stage of the forward kernel."""
    scales = problem.operands.k_scales
    if not (keeps_codes(problem) and problem.kv_format and scales):
        return key_bytes(problem)
    bits = KV_BITS[problem.kv_format]
    group_bytes = 4 if problem.kv_format != "fp8" and scales.dtype == problem.dtype else 8
    codes = sum(32 * ceil_div(dim * bits, 256) for dim in padded_dims(problem))
    return codes + group_bytes * sum(kv_cache.groups(problem))


class ForwardTiling(NamedTuple):
    row_warps: int  # of 16 rows each
    key_warps: int
    warp_keys: int
    stages: int
    registers: int | None = None
    split_keys: int = 0  # a split is begun for every so many keys; 0 if the kernel never splits
    most_splits: int = 1
    per_team: int = 1  # splits that a team takes: one, a group or all
    eagerness: int = 1  # the splits of the first group are begun so many times as often
    one_tile: bool = False  # there is never a second tile of keys

    def splits(self, keys: int) -> int:
        """As `GroupRows::count_splits`."""
        if not self.split_keys:
            return 1
        if self.eagerness > 1:
            keys = max(keys, min(keys * self.eagerness, SPLIT_GROUP * self.split_keys))
        return min(self.most_splits, ceil_div(keys, self.split_keys))

    def shared_bytes(self, problem: AttentionProblem) -> int:
        (head_dim, value_dim), rows = padded_dims(problem), 16 * self.row_warps
        traded_rows = rows * self.key_warps if self.key_warps > 1 else 0
        keys = self.key_warps * self.warp_keys
        stage = max(keys * staged_bytes(problem), 4 * traded_rows * value_dim)
        return rows * head_dim * itemsize(problem.dtype) + self.stages * stage + 8 * traded_rows

    def row_tiles(self, problem: AttentionProblem) -> int:
        """Of one sequence."""
        return problem.kv_heads * ceil_div(problem.group * problem.q_len, 16 * self.row_warps)


def split_for_wide_decoding(problem: AttentionProblem, tiling: ForwardTiling, least_keys: int) -> ForwardTiling:
    """By a sequence's own keys alone. Many rows get long splits, as their sums are as large as many keys."""
    keys = 1024 if problem.group * typical(problem).q_len > 64 else least_keys
    return tiling._replace(split_keys=keys, most_splits=_MOST_WIDE_SPLITS if may_split(problem) else 1)


class BackwardTiling(NamedTuple):
    key_warps: int  # of 16 keys each
    queries: int  # in a step
    stages: int
    registers: int | None = None

    def shared_bytes(self, problem: AttentionProblem) -> int:
        size = itemsize(problem.dtype)
        stage = self.queries * (key_bytes(problem) + padded_dims(problem)[1] * size + 8)
        dscore_parts = 2 if self.queries == 16 and size == 2 and self.splits(problem) > 1 else 1
        return 16 * self.key_warps * (key_bytes(problem) + dscore_parts * self.queries * size) + self.stages * stage

    def splits(self, problem: AttentionProblem) -> int:
        return ceil_div(problem.kv_len, 16 * self.key_warps)

    def steps(self, problem: AttentionProblem) -> int:
        return problem.group * ceil_div(problem.q_len, self.queries)


def step_shares(problem: AttentionProblem, tiling: BackwardTiling, device: Device) -> int:
    """The teams that share the steps for a tile of keys: as many as the GPU runs at once."""
    steps, is_half = tiling.steps(problem), problem.dtype != "float32"
    if steps < (_LEAST_SHARED_STEPS if is_half else 2):
        return 1
    by_registers = 2048 // ((tiling.registers or 256) * tiling.key_warps)
    resident = max(min(device.shared_bytes // tiling.shared_bytes(problem), by_registers), 1)
    room = resident * device.sms // (problem.batch * problem.kv_heads * tiling.splits(problem))
    return ceil_div(steps, ceil_div(steps, max(min(room, MOST_PARTS), 1)))
