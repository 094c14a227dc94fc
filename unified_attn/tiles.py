"""The caller's say in how attention is tiled."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TileConfig:
    """Queries and keys in one tile of an attention kernel."""

    block_q: int
    block_kv: int
