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
        if _is_private(entry.parent) and (cubin := _intact(entry.read_bytes())):
            return cubin
    cubin = build()
    with contextlib.suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(entry.parent):
            _write(entry, hashlib.sha256(cubin).digest() + cubin)
    return cubin


def _is_private(path: Path) -> bool:
    """Code is run from the folder, so nobody else may be able to write to it. Windows has no such bits."""
    status = path.stat()
    return os.name == "nt" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def _intact(contents: bytes) -> bytes | None:
    digest, cubin = contents[:_DIGEST_BYTES], contents[_DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def _write(entry: Path, contents: bytes) -> None:
    """Other processes see the whole entry or none."""
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        draft = Path(scratch, entry.name)
        draft.write_bytes(contents)
        draft.replace(entry)
