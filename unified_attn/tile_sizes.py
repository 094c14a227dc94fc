"""The tiles that a caller asks of attention's forward kernel, as a backend sees them."""

from dataclasses import dataclass

from .errors import UnsupportedError


@dataclass(frozen=True)
class TileSizes:
    block_q: int
    block_kv: int
    threads: int | None = None


class TilesTooLargeError(UnsupportedError):
    needed: int  # bytes of shared memory


def check_fit(tiles: TileSizes, threads: int, shared_bytes: int, device: str, most_shared_bytes: int) -> None:
    """For a backend: refuse the caller's tiles unless the kernel that they make suits them and the device."""
    name = f"tiles of {tiles.block_q} x {tiles.block_kv}"
    if shared_bytes > most_shared_bytes:
        sizes = f"need {shared_bytes} bytes of shared memory, and {device} has {most_shared_bytes}"
        error = TilesTooLargeError(f"{name} {sizes}: use smaller tiles")
        error.needed = shared_bytes
        raise error
    if tiles.threads not in (None, threads):
        raise UnsupportedError(f"{name} take {threads} threads on {device}, not {tiles.threads}: leave threads out")
