"""What planning knows of the GPU."""

from typing import NamedTuple

# Half a second of the slowest Apple GPU, a base M1, if it reaches 1.1 of its 2.3 TFLOP/s. macOS allows about five.
_PIECE_FLOPS = 2**39

# How many times the cores of a base M1, at the least, and so how much more work it takes to keep them all busy.
_SIZES = {"Pro": 2, "Max": 3, "Ultra": 6}


class TunedTile(NamedTuple):
    """The tile that was quickest for one of attention's kernels, where values are as wide as keys."""

    kernel: str  # "forward", "dq" or "dkv"
    dtype: str
    head_dim: int
    rows: int
    columns: int


class Gpu(NamedTuple):
    has_matrices: bool = True  # `simdgroup_matrix` works as our kernels assume
    piece_flops: int = _PIECE_FLOPS  # the most work for one launch
    tiles: tuple[TunedTile, ...] = ()


def piece_flops_of(name: str) -> int:
    return _PIECE_FLOPS * _SIZES.get(name.rpartition(" ")[2], 1)
