"""Whether there is an NVIDIA GPU, and the packages to drive it. `./run` executes this file before any is installed."""

import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import re
import sys
import warnings
from pathlib import Path

OLDEST_ARCH = 75
_OLDEST_DRIVER = 12000
OLDEST_NVRTC = (12, 4)
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


def open_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _driver_version() -> int | None:
    """Such as 13000 for CUDA 13.0; None unless there is a driver and it sees a GPU that the kernels can run on."""
    try:
        driver = open_driver()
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


def torch_extra() -> str | None:
    """The extra for the CUDA that the installed PyTorch was built with. Importing PyTorch would take seconds."""
    spec = importlib.util.find_spec("torch")
    if not (spec and spec.origin and (file := Path(spec.origin).with_name("version.py")).is_file()):
        return None
    major = re.search(r"""^cuda\b.*= *['"](1[23])\.""", file.read_text("utf-8"), re.MULTILINE)
    return f"cuda{major[1]}" if major else None


def extra() -> str | None:
    """The extra of this package that suits PyTorch and the driver, if there is a GPU."""
    version = _driver_version()
    if version is None or version < _OLDEST_DRIVER:
        return None
    return "cuda12" if version < 13000 else torch_extra() or "cuda13"


def _fault(*modules: str, too_new: tuple[int, ...] | None = None) -> str | None:
    """What is wrong with NVRTC or these modules."""
    try:
        for module in modules:
            importlib.import_module(module)
        version = importlib.import_module("cuda.bindings.nvrtc").nvrtcVersion()[1:]
    except (ImportError, RuntimeError) as error:  # the latter from a package that misses its shared library
        return f"{'CuPy or ' if 'cupy' in modules else ''}NVRTC does not load ({' '.join(str(error).split())[:200]})"
    name = f"NVRTC {version[0]}.{version[1]}"
    if version < OLDEST_NVRTC:
        return f"{name} is too old (the kernels need {OLDEST_NVRTC[0]}.{OLDEST_NVRTC[1]}, which PyTorch has from 2.5)"
    return f"{name} is too new for its driver" if too_new and version >= too_new else None


def _pip(extra: str) -> str:
    return f'pip install "unified_attn[{extra}]"'


def pip_line() -> str:
    return _pip(extra() or torch_extra() or "nvrtc")


@functools.cache
def has_only_mlx() -> bool:
    """Whether MLX's CUDA build is installed and CuPy is not. MLX's arrays do not need CuPy."""
    if sys.modules.get("cupy") or importlib.util.find_spec("cupy"):
        return False
    return any(list(importlib.metadata.distributions(name=f"mlx-cuda-{major}")) for major in (12, 13))


def compiler_absence() -> str | None:
    """Why kernels cannot be compiled, which needs neither a GPU nor CuPy, and what would fix that."""
    fault = _fault()
    return fault and f"{fault}: {pip_line()}"


@functools.cache
def _absence(process: int) -> str | None:
    if (name := extra()) is None:
        advice = _pip(name) if (name := torch_extra()) else f"{_pip('cuda13')}, or [cuda12] for an older driver"
        return (
            "found no NVIDIA GPU from Turing on, with a driver for CUDA 12 or later, that this process can use. "
            f"On a machine that has one: {advice}"
        )
    modules = () if has_only_mlx() else ("cupy",)
    if (fault := _fault(*modules, too_new=((_driver_version() or 0) // 1000 + 1,))) is None:
        return None
    advice = _pip(name)
    if torch_extra() not in (None, name):
        advice = f"PyTorch is built for CUDA 13, so update the driver; or get a PyTorch for CUDA 12, then: {advice}"
    reason = f"found an NVIDIA GPU, but {fault}: {advice}"
    warnings.warn(f"unified_attn {reason}", stacklevel=2)
    return reason


def absence() -> str | None:
    """Each process looks for itself: the driver refuses one that was forked after its parent had used the GPU."""
    return _absence(os.getpid())
