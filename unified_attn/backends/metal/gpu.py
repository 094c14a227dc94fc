"""What planning knows of the GPU."""

import re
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
    generation: int = 1  # 3 for an M3
    has_tensors: bool = False  # Metal 4's tensor operations reach accelerators, and work as our kernels assume

    @property
    def has_fixed_registers(self) -> bool:
        """Before M3 a thread keeps its kernel's peak of registers throughout, and that limits the threads on a core."""
        return self.generation < 3

    @property
    def has_accelerators(self) -> bool:
        """Earlier GPUs run the tensor operations too, but with another layout and no quicker."""
        return self.generation >= 5


def named(name: str) -> Gpu:
    """From Metal's name, such as "Apple M2 Max". An unknown GPU is taken for a base M1."""
    generation = re.match(r"Apple M(\d+)\b", name)
    piece_flops = _PIECE_FLOPS * _SIZES.get(name.rpartition(" ")[2], 1)
    return Gpu(piece_flops=piece_flops, generation=int(generation[1]) if generation else 1)
