"""The shapes of the kernels in `cuda/attention/panels/`, and the shared memory that they take."""

import math
from typing import NamedTuple

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ...tracing import search
from ..common.blocks import heads_and_tiles
from ..common.f16x2 import WIDEST_WHOLE_HEAD
from ..common.small_calls import DECODED_QUERIES
from ..decode.tiling import ForwardTiling, may_split, tile_for, typical

WARPS, STEP = 8, 16  # as in panel.cuh

_TF32_QUERIES = 128  # with more, each key is used often enough to pay for the pass that converts it to f16x2
_MOST_FORWARD_ROWS, _MOST_BACKWARD_ROWS = 64, 32
_SPLIT_KEYS = 64  # the fewest in a split. Fetching 64 queries and leaving their sums takes as long as two steps
_DECODED_KEYS_PER_ROW = 8  # the fewest in a split, so that leaving its sums adds an eighth at most
_FULL = 0.8  # of the room for blocks
_MOST_WAVES = 4  # that keys are split for
_SPLIT_STEPS = 8  # the fewest in a split of the backward pass
_STORING_WAVES = 1.5  # of the backward pass's blocks, beyond which dq is worth a kernel of its own


class Tiling(NamedTuple):
    rows: int  # that a block owns
    in_registers: bool  # whether they are kept there
    blocks_per_sm: int = 1  # that registers must leave room for

    def shared_bytes(self, problem: AttentionProblem) -> int:
        """As `Shared` in forward.cu and backward.cu."""
        head, value, exchange = _row_bytes(problem.head_dim), _row_bytes(problem.value_dim), _exchange_bytes(self.rows)
        own = 0 if self.in_registers else self.rows
        if problem.backward:
            return (own + STEP) * (head + value) + 2 * exchange
        return own * head + STEP * (head + value) + exchange + _in_lines(12 * self.rows)


def delta_shared_bytes(problem: AttentionProblem) -> int:
    return 2 * STEP * _row_bytes(problem.value_dim) + _exchange_bytes(STEP)


def dq_shared_bytes(problem: AttentionProblem) -> int:
    return 2 * STEP * _row_bytes(problem.head_dim)


def _row_bytes(dim: int) -> int:
    return 4 * 16 * WARPS * ceil_div(dim, 16 * WARPS)


def _exchange_bytes(rows: int) -> int:
    return 4 * WARPS * rows * STEP + _in_lines(4 * rows)


def _in_lines(nbytes: int) -> int:
    return ceil_div(nbytes, 128) * 128


def in_tf32(problem: AttentionProblem) -> bool:
    """Both passes agree on it, so that they round the logits alike."""
    return typical(problem).q_len <= _TF32_QUERIES


def _first_fitting(problem: AttentionProblem, device: Device, most_rows: int, *tilings: Tiling) -> Tiling:
    return next(x for x in tilings if x.rows <= most_rows and x.shared_bytes(problem) <= device.shared_bytes)


def forward_tiling(problem: AttentionProblem, device: Device) -> Tiling:
    """The more rows a block has, the less L2 must deliver: at 32 rows that, and not the tensor cores, sets the pace."""
    sizes = typical(problem)
    group_rows = problem.group * sizes.q_len
    tall_blocks = problem.batch * problem.kv_heads * ceil_div(group_rows, 64) * ceil_div(sizes.reach, _SPLIT_KEYS)
    most = tile_for(max(group_rows, 16), 32 if in_tf32(problem) or tall_blocks < device.sms else _MOST_FORWARD_ROWS)
    pairs_fit = 2 * Tiling(16, True).shared_bytes(problem) < device.shared_bytes  # one computes while the other waits
    return _first_fitting(problem, device, most, Tiling(64, False), Tiling(32, True), Tiling(16, True, 1 + pairs_fit))


def forward_splits(problem: AttentionProblem, device: Device, tiling: Tiling) -> ForwardTiling:
    """In decoding the splits follow from a sequence's own keys, so that its bits do not depend on its batch."""
    sizes, shape = typical(problem), ForwardTiling(tiling.rows // 16, 1, STEP, 1)
    row_tiles, room = shape.row_tiles(sizes), tiling.blocks_per_sm * device.sms
    if not may_split(problem):
        return shape
    if sizes.q_len <= DECODED_QUERIES:
        keys = _DECODED_KEYS_PER_ROW * tiling.rows
        return shape._replace(split_keys=keys, most_splits=max(device.sms // row_tiles, 1))
    return shape._replace(split_keys=_SPLIT_KEYS, most_splits=_filling_splits(room, problem.batch * row_tiles))


@search
def _filling_splits(room: int, tiles: int) -> int:
    """As many as fit in the fewest waves of blocks that they fill well."""
    counts = (max(waves * room // tiles, 1) for waves in range(1, _MOST_WAVES + 1))
    return next((n for n in counts if n * tiles >= _FULL * room * ceil_div(n * tiles, room)), 1)


def backward_tiling(problem: AttentionProblem, device: Device) -> Tiling:
    """32 rows halve what L2 must deliver, but are worth it only if they still fill the GPU."""
    fills = 2 * sum(x.tiles for x in _blocks(problem, 32)) > device.sms
    spills = in_tf32(problem) and max(problem.head_dim, problem.value_dim) > WIDEST_WHOLE_HEAD
    most = _MOST_BACKWARD_ROWS if fills and not spills else 16
    return _first_fitting(problem, device, most, Tiling(32, False), Tiling(16, True))


class Blocks(NamedTuple):
    """Those of the backward pass that own keys, or those that own queries."""

    tiles: int  # a block for each, unless their walks are split
    steps: int  # of a walk
    products: int  # in a step
    splits: int = 1

    @property
    def work(self) -> int:
        """Of one block."""
        return self.steps * self.products // self.splits


def _blocks(problem: AttentionProblem, rows: int) -> tuple[Blocks, Blocks]:
    sizes = typical(problem)
    key_blocks, query_blocks = (math.prod(heads_and_tiles(problem, owns_keys, rows)) for owns_keys in (True, False))
    return (
        Blocks(key_blocks, problem.group * ceil_div(sizes.q_len, STEP), 4),
        Blocks(query_blocks, ceil_div(sizes.reach, STEP), 3),
    )


def stores_dscores(problem: AttentionProblem, device: Device, tiling: Tiling) -> bool:
    """That saves two products of seven. The workspace is then at most as large as q and dout together."""
    are_small = in_tf32(problem) and not problem.packed and problem.kv_len <= problem.head_dim + problem.value_dim
    return are_small and sum(x.tiles for x in _blocks(problem, tiling.rows)) > int(_STORING_WAVES * device.sms)


def backward_blocks(problem: AttentionProblem, device: Device, tiling: Tiling) -> tuple[Blocks, Blocks]:
    """Those that own keys, and those that own queries. A walk beyond an SM's share is cut into halves of that."""
    of_keys, of_queries = _blocks(problem, tiling.rows)
    if stores_dscores(problem, device, tiling):
        of_queries = Blocks(0, 0, 0)
    share = ceil_div(of_keys.tiles * of_keys.work + of_queries.tiles * of_queries.work, device.sms)

    def split(blocks: Blocks) -> Blocks:
        if blocks.work <= share:
            return blocks
        return blocks._replace(splits=max(min(2 * blocks.work // share, blocks.steps // _SPLIT_STEPS), 1))

    return split(of_keys), split(of_queries)
