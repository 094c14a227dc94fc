"""Whether there is an NVIDIA GPU, and the packages to drive it."""

import ctypes
import functools
import importlib.util
import os
import warnings

_OLDEST_DRIVER = 12000


def _driver_version() -> int | None:
    """Such as 13000 for CUDA 13.0; None unless there is a driver and it sees a GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    count, version = ctypes.c_int(), ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    failed = failed or driver.cuDriverGetVersion(ctypes.byref(version))
    return None if failed or not count.value else version.value


def extra() -> str | None:
    """The extra of this package that suits the driver, if there is a GPU."""
    version = _driver_version()
    return None if version is None or version < _OLDEST_DRIVER else "cuda13" if version >= 13000 else "cuda12"


@functools.cache
def absence() -> str | None:
    if (name := extra()) is None:
        return (
            "found no NVIDIA GPU with a driver for CUDA 12 or later. "
            'On a machine that has one: pip install "unified_attn[cuda13]", or [cuda12] for an older driver'
        )
    try:
        missing = [package for package in ("cupy", "cuda.bindings") if importlib.util.find_spec(package) is None]
    except ModuleNotFoundError:
        missing = ["cuda.bindings"]
    if not missing:
        return None
    reason = f'found an NVIDIA GPU, but not {" or ".join(missing)}: pip install "unified_attn[{name}]"'
    warnings.warn(f"unified_attn {reason}", stacklevel=2)
    return reason
