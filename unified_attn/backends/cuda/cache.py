"""Compiled kernels on disk. The cache is disposable: whatever goes wrong with it costs only a compilation.

An entry is named by its fingerprint, and holds the SHA-256 of the cubin followed by the cubin.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("UNIFIED_ATTN_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "unified_attn"


def cached(fingerprint: str, build: Callable[[], bytes]) -> bytes:
    entry = folder() / f"{fingerprint}.cubin"
    with contextlib.suppress(OSError):
        if _is_private(entry.parent.stat()) and (cubin := _read(entry)):
            return cubin
    cubin = build()
    with contextlib.suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(entry.parent.stat()):
            _write(entry, hashlib.sha256(cubin).digest() + cubin)
    return cubin


def _is_private(status: os.stat_result) -> bool:
    """Code is run from the cache, so nobody else may be able to write to it. Windows has no such bits."""
    return os.name == "nt" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def _read(entry: Path) -> bytes | None:
    with entry.open("rb") as file:
        if not _is_private(os.fstat(file.fileno())):  # the folder may have been swapped since it was looked at
            return None
        digest, cubin = file.read(_DIGEST_BYTES), file.read()
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def _write(entry: Path, contents: bytes) -> None:
    """Other processes see the whole entry or none."""
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        draft = Path(scratch, entry.name)
        draft.touch(mode=0o600)
        draft.write_bytes(contents)
        draft.replace(entry)
