"""The caller's say in how attention's forward pass is tiled."""

import numbers
from dataclasses import dataclass, field
from typing import Any

from .dtypes import float_name
from .errors import UnsupportedError
from .integers import ceil_div

_WARP, _MAX_THREADS = 32, 1024
_GRAIN, _MAX_BLOCK = 8, 256  # Metal's matrices have 8 rows, and Hopper's at most 256 columns


class TilesTooLargeError(UnsupportedError):
    needed: int  # bytes of shared memory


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
class TileConfig:
    """Queries and keys in one tile. `threads` of a block follow from them unless given.

    `device` names the GPU that `shared_memory_bytes` speaks of. A call is always checked against the GPU that runs it.
    """

    block_q: int
    block_kv: int
    threads: int | None = None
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
            return known_devices.shared_bytes(
                self, _multiple("head_dim", head_dim, 1, 1, float("inf")), float_name(dtype)
            )
        except TilesTooLargeError as error:
            return error.needed


def check_fit(tiles: TileConfig, threads: int, shared_bytes: int, device: str, most_shared_bytes: int) -> None:
    """For a backend: refuse the caller's tiles unless the kernel that they make suits them and the device."""
    name = f"tiles of {tiles.block_q} x {tiles.block_kv}"
    if shared_bytes > most_shared_bytes:
        sizes = f"need {shared_bytes} bytes of shared memory, and {device} has {most_shared_bytes}"
        error = TilesTooLargeError(f"{name} {sizes}: use smaller tiles")
        error.needed = shared_bytes
        raise error
    if tiles.threads not in (None, threads):
        raise UnsupportedError(f"{name} take {threads} threads on {device}, not {tiles.threads}: leave threads out")
