"""Whether there is an NVIDIA GPU, and the packages to drive it. `./run` executes this file before any is installed."""

import ctypes
import functools
import importlib
import os
import warnings

OLDEST_ARCH = 75
_OLDEST_DRIVER = 12000
_OLDEST_NVRTC = (12, 8)
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


def _driver_version() -> int | None:
    """Such as 13000 for CUDA 13.0; None unless there is a driver and it sees a GPU that the kernels can run on."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        return 0 if getattr(driver, function)(ctypes.pointer(answer), *arguments) else answer.value

    def arch(index: int) -> int:
        device, attribute = ask("cuDeviceGet", index), "cuDeviceGetAttribute"
        return 10 * ask(attribute, _CAPABILITY_MAJOR, device) + ask(attribute, _CAPABILITY_MINOR, device)

    if driver.cuInit(0) or all(arch(index) < OLDEST_ARCH for index in range(ask("cuDeviceGetCount"))):
        return None
    return ask("cuDriverGetVersion")


def extra() -> str | None:
    """The extra of this package that suits the driver, if there is a GPU."""
    version = _driver_version()
    return None if version is None or version < _OLDEST_DRIVER else "cuda13" if version >= 13000 else "cuda12"


def _fault(extra: str) -> str | None:
    """What is wrong with the installed packages."""
    try:
        importlib.import_module("cupy")
        version = importlib.import_module("cuda.bindings.nvrtc").nvrtcVersion()[1:]
    except (ImportError, RuntimeError) as error:  # the latter from a package that misses its shared library
        return f"CuPy or NVRTC does not load ({' '.join(str(error).split())[:200]})"
    if version < _OLDEST_NVRTC or (extra == "cuda12" and version >= (13, 0)):
        return f"NVRTC {version[0]}.{version[1]} is too {'old' if version < _OLDEST_NVRTC else 'new for its driver'}"
    return None


@functools.cache
def _absence(process: int) -> str | None:
    if (name := extra()) is None:
        return (
            "found no NVIDIA GPU from Turing on, with a driver for CUDA 12 or later, that this process can use. "
            'On a machine that has one: pip install "unified_attn[cuda13]", or [cuda12] for an older driver'
        )
    if (fault := _fault(name)) is None:
        return None
    reason = f'found an NVIDIA GPU, but {fault}: pip install "unified_attn[{name}]"'
    warnings.warn(f"unified_attn {reason}", stacklevel=2)
    return reason


def absence() -> str | None:
    """Each process looks for itself: the driver refuses one that was forked after its parent had used the GPU."""
    return _absence(os.getpid())
