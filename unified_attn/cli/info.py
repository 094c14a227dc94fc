"""Show the hardware, the versions and the state of each backend."""

import argparse
import os
import platform
from importlib import metadata

from .. import __version__
from ..backends import NAMES, backend_named

_PACKAGES = ("numpy", "ml_dtypes", "cupy-cuda12x", "cupy-cuda13x", "cuda-bindings", "torch", "mlx")


def versions() -> dict[str, str]:
    found = {"unified_attn": __version__, "python": platform.python_version()}
    return found | {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}


def hardware(backend: str) -> str:
    """What an available backend runs on."""
    if backend == "cpu":
        return f"{platform.machine()} CPU, {os.cpu_count()} cores"
    library = backend_named(backend).home()
    if backend == "cuda":
        from ..backends.cuda import driver

        gpu = driver.describe(library.index)
        return f"{gpu.name} (sm_{gpu.arch}, {gpu.sms} SMs, {gpu.shared_bytes // 1024} KB of shared memory a block)"
    if library.name != "mlx":
        return "Apple GPU"
    import mlx.core as mx

    return str(mx.device_info().get("device_name", "Apple GPU"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(arguments: argparse.Namespace) -> int:
    lines = {"system": platform.platform(), **versions()}
    for name in NAMES:
        absence = backend_named(name).absence()
        lines[f"{name} backend"] = f"unavailable: {absence}" if absence else f"available: {hardware(name)}"
        if name == "cuda" and not absence:
            from ..backends.cuda import cache, compiler

            lines |= {"NVRTC": ".".join(map(str, compiler.version())), "kernel cache": str(cache.folder())}
    lines |= {name: value for name, value in os.environ.items() if name.startswith("UNIFIED_ATTN_")}
    width = max(map(len, lines))
    print("\n".join(f"{name:{width}}  {value}" for name, value in lines.items()))
    return 0
