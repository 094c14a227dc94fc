"""The tiles of the mma.sync kernels, and the shared memory that they take. Nothing here needs a GPU."""

from typing import NamedTuple

from .....dtypes import itemsize
from .....errors import UnsupportedError
from .....integers import ceil_div
from .....problems import AttentionProblem
from .....tile_sizes import TileSizes, check_fit
from ...device import Device
from ..common.f16x2 import F16X2_TOKENS, WIDEST_WHOLE_HEAD


class Tiles(NamedTuple):
    block_q: int
    block_kv: int
    warps: int
    blocks_per_sm: int = 1  # that registers must leave room for


class BackwardTiling(NamedTuple):
    """Of a kernel that includes sm80/dq.cuh."""

    tiles: Tiles
    stages: int  # of the tiles of q
    columns: int  # of a tile of q
    shared_bytes: int


# By bytes in an element and then by the largest head dim served, best first; a device takes the first that fits.
# Loads from shared memory limit these kernels, so a warp gets as many sums as its registers hold without spilling.
# Four warps beat eight where two such blocks share an SM, as one then multiplies while the other is at its softmax.
_FORWARD = {
    2: {
        64: [Tiles(128, 128, 4)],
        128: [Tiles(128, 64, 4)],
        256: [Tiles(64, 64, 4)],
    },
    4: {
        64: [Tiles(128, 32, 4)],
        128: [Tiles(64, 32, 4)],
        256: [Tiles(64, 32, 4), Tiles(64, 16, 4)],
    },
}
_BACKWARD = {
    2: {
        64: [Tiles(64, 64, 4, 3)],
        128: [Tiles(64, 64, 4)],  # wider heads have a kernel of their own
    },
    4: {
        64: [Tiles(32, 64, 4)],
        128: [Tiles(32, 64, 8), Tiles(32, 32, 4)],
        256: [Tiles(32, 32, 8), Tiles(16, 16, 4)],
    },
}
# An SM of Turing has 64 KB. Its copies are not asynchronous, so two blocks share it wherever they can.
_TURING_FORWARD = {
    2: {64: [Tiles(128, 64, 4)], 256: [Tiles(64, 32, 4)]},
    4: {64: [Tiles(64, 32, 4)], 128: [Tiles(64, 16, 4)]},
}
_TURING_BACKWARD = {
    2: {64: [Tiles(64, 64, 8)], 128: [Tiles(32, 64, 8)], 256: [Tiles(16, 32, 8)]},
    4: {64: [Tiles(32, 32, 4)], 128: [Tiles(16, 32, 4)]},
}


def tile_columns(dim: int) -> int:
    """As in sm80/tiles.cuh."""
    return 16 if dim <= 16 else ceil_div(dim, 32) * 32 if dim <= WIDEST_WHOLE_HEAD else ceil_div(dim, 64) * 64


def forward_shared_bytes(block_q: int, block_kv: int, head_dim: int, value_dim: int, dtype: str) -> int:
    """A tile each of q, k and v."""
    return ((block_q + block_kv) * tile_columns(head_dim) + block_kv * tile_columns(value_dim)) * itemsize(dtype)


def backward_shared_bytes(block_q: int, block_kv: int, head_dim: int, value_dim: int, dtype: str) -> int:
    """A tile each of q, k, v, dout, the weights and their gradient, and one line for what the warps tell each other."""
    columns = tile_columns(head_dim) + tile_columns(value_dim)
    return ((block_q + block_kv) * columns + 2 * block_q * block_kv) * itemsize(dtype) + 128


def shared_bytes(problem: AttentionProblem, tiles: Tiles) -> int:
    measure = backward_shared_bytes if problem.backward else forward_shared_bytes
    return measure(tiles.block_q, tiles.block_kv, problem.head_dim, problem.value_dim, problem.dtype)


def choose(problem: AttentionProblem, device: Device) -> Tiles:
    """The caller's tiles are for the forward pass: the backward pass holds twice as much, and keeps to its own."""
    if problem.tiles and not problem.backward:
        return _requested(problem, problem.tiles, device)
    tables = (_FORWARD, _BACKWARD) if device.arch >= 80 else (_TURING_FORWARD, _TURING_BACKWARD)
    table = tables[problem.backward][itemsize(problem.dtype)]
    candidates = next(row for dim, row in table.items() if max(problem.head_dim, problem.value_dim) <= dim)
    return next(tiles for tiles in candidates if shared_bytes(problem, tiles) <= device.shared_bytes)


def needs_wide_backward(problem: AttentionProblem, device: Device) -> bool:
    is_wide = 128 < max(problem.head_dim, problem.value_dim) <= WIDEST_WHOLE_HEAD
    return is_wide and problem.dtype != "float32" and device.arch >= 80


def backward_tiling(problem: AttentionProblem, device: Device) -> BackwardTiling:
    if needs_wide_backward(problem, device):
        return _wide_backward_tiling(problem)
    widest = max(problem.head_dim, problem.value_dim)
    if widest > WIDEST_WHOLE_HEAD:  # a warp sums 64 columns of dk and of dv
        warps = ceil_div(widest, 64)
        keys = 32 if warps <= 8 else 16  # more warps have fewer registers each
        shapes = (Tiles(*sides, warps) for sides in ((32, keys), (16, keys), (16, 16)))
        tiles = next(tiles for tiles in shapes if shared_bytes(problem, tiles) <= device.shared_bytes)
    else:
        tiles = choose(problem, device)
    return BackwardTiling(tiles, 1, tile_columns(problem.head_dim), shared_bytes(problem, tiles))


def _wide_backward_tiling(problem: AttentionProblem) -> BackwardTiling:
    """The sizes mirror sm80/wide_backward.cu. Each panel of a head has a warp, and four more find the scores."""
    block_q, block_kv, panel = 32, 64, 64
    head, value = (ceil_div(dim, panel) * panel for dim in (problem.head_dim, problem.value_dim))
    overlaid = max(block_kv * value, block_q * (head + value))
    nbytes = 2 * ((block_kv + block_q) * head + overlaid + 2 * block_q * block_kv) + 128
    return BackwardTiling(Tiles(block_q, block_kv, 4 + (head + value) // panel), 2, head, nbytes)


def _requested(problem: AttentionProblem, wanted: TileSizes, device: Device) -> Tiles:
    block_q, block_kv = wanted.block_q, wanted.block_kv
    is_f16x2 = problem.dtype == "float32"
    sizes = [size for size in range(16, 257, 16) if not is_f16x2 or F16X2_TOKENS % size == 0]
    if block_q not in sizes or block_kv not in sizes:
        raise UnsupportedError(
            f"tiles of {block_q} x {block_kv} do not suit {problem.dtype} on {device.name}: each side must be one of "
            + ", ".join(map(str, sizes))
        )
    two_slabs = block_q >= 128 and block_q % 32 == 0 and tile_columns(problem.value_dim) + block_kv <= 192
    tiles = Tiles(block_q, block_kv, block_q // (32 if two_slabs else 16))
    check_fit(wanted, 32 * tiles.warps, shared_bytes(problem, tiles), device.name, device.shared_bytes)
    return tiles
