"""The caller's say in how attention's forward pass is tiled."""

import numbers
from dataclasses import dataclass, field
from typing import Any

from .dtypes import float_name
from .integers import ceil_div
from .tile_sizes import TileSizes, TilesTooLargeError

_WARP, _MAX_THREADS = 32, 1024
_GRAIN, _MAX_BLOCK = 8, 256  # Metal's matrices have 8 rows, and Hopper's at most 256 columns


def _multiple(name: str, value: Any, step: int, low: int, high: float) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value % step or not low <= int(value) <= high:
        expected = f"a multiple of {step} from {low} to {high}" if step > 1 else f"at least {low}"
        raise ValueError(f"{name} must be {expected}, got {value}")
    return int(value)


def _count(tokens: int, block: int) -> int:
    return ceil_div(_multiple("n", tokens, 1, 0, float("inf")), block)


@dataclass(frozen=True)
class TileConfig(TileSizes):
    """Queries and keys in one tile. `threads` of a block follow from them unless given.

    `device` names the GPU that `shared_memory_bytes` speaks of. A call is always checked against the GPU that runs it.
    """

    device: str | None = field(default=None, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("block_q", "block_kv"):
            object.__setattr__(self, name, _multiple(name, getattr(self, name), _GRAIN, _GRAIN, _MAX_BLOCK))
        if self.threads is not None:
            object.__setattr__(self, "threads", _multiple("threads", self.threads, _WARP, _WARP, _MAX_THREADS))

    def __repr__(self) -> str:
        more = [f"{name}={value!r}" for name in ("threads", "device") if (value := getattr(self, name))]
        return f"TileConfig({', '.join([str(self.block_q), str(self.block_kv), *more])})"

    @classmethod
    def for_device(cls, name: str) -> "TileConfig":
        """Tiles that fit this GPU for head dims up to 128."""
        from .backends import known_devices

        known = known_devices.named(name)
        return cls(*known.tiles, device=known.name)

    def num_q_tiles(self, n: int) -> int:
        return _count(n, self.block_q)

    def num_kv_tiles(self, n: int) -> int:
        return _count(n, self.block_kv)

    def shared_memory_bytes(self, head_dim: int, dtype: Any = "float16") -> int:
        """Of a block of the forward kernel on `device`, else on this machine's GPU, else on an A100."""
        from .backends import known_devices

        try:
            head_dim = _multiple("head_dim", head_dim, 1, 1, float("inf"))
            return known_devices.shared_bytes(self, self.device, head_dim, float_name(dtype))
        except TilesTooLargeError as error:
            return error.needed
