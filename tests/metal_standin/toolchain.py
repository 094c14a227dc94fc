"""The compilers, and a cache on disk of what they build."""

import functools
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from .errors import CompileError

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "unified_attn" / "metal-standin"
TARGET = ["--target=x86_64-linux-gnu", "-march=x86-64-v3", "-fPIC", "-fno-strict-aliasing", "-fno-stack-protector"]
FREESTANDING = ["-x", "c++", "-nostdinc", "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"]


def installed_path(distribution: str, path: str) -> Path:
    return Path(str(metadata.distribution(distribution).locate_file(path)))


def run(*command: str | Path) -> str:
    """Run a compiler and give its warnings."""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line or "note: candidate" in line]
        raise CompileError("\n".join(errors[:16]) or result.stderr)
    return result.stderr


@functools.cache
def zig() -> Path:
    return installed_path("ziglang", "ziglang/zig")


def clang(*arguments: str | Path) -> str:
    return run(zig(), "clang", *TARGET, *arguments)


def link(object_file: Path, library: Path) -> None:
    run(zig(), "ld.lld", "-shared", "--threads=1", "-Bsymbolic", "-s", object_file, "-o", library)


@functools.cache
def fingerprint(*patterns: str) -> str:
    """A digest of some of the stand-in's own files, and of the packages that it builds with."""
    digest = hashlib.sha256(f"{metadata.version('ziglang')} {metadata.version('mlx')}".encode())
    for pattern in ("toolchain.py", *patterns):
        for path in sorted(HERE.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def cached(key: str, build: Callable[[Path], None]) -> Path:
    """The file that `build(path)` writes, built once per key. It may put other files beside that path.

    The file appears under its final name only when it is whole, so processes can share the cache.
    """
    path = CACHE / hashlib.sha256(key.encode()).hexdigest()[:32]
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            built = Path(folder) / "built"
            build(built)
            built.replace(path)
    return path
