"""Runs the CUDA backend on x86-64 Linux without a GPU, by interpreting the PTX that NVRTC makes of its kernels.

It poses as an H100. docs/cuda-kernels.md says what it shows, and what it cannot.
"""

import contextlib
import ctypes
import functools
import importlib
import platform
import shutil
import sys
from collections import Counter

import pytest

from unified_attn.backends import cuda as backend
from unified_attn.backends.cuda import cache, compiler, wrappers
from unified_attn.dispatch import clear_plans

from .launch import KernelError, run

__all__ = ["KernelError", "installed"]


class Gpu:
    """Runs each call that the mock driver is given, at once."""

    def __init__(self):
        self.counts = Counter()  # of the times that a warp ran each instruction
        self._arrays, self._has_run = {}, False

    def address(self, tensor):
        """A kernel may touch only the arrays whose addresses its call has asked for."""
        if self._has_run:
            self._arrays, self._has_run = {}, False
        storage = tensor.untyped_storage()
        self._arrays[storage.data_ptr()] = storage.data_ptr() + storage.nbytes()
        return tensor.data_ptr()

    def append(self, call):
        self._has_run = True
        if hasattr(call, "kernel"):
            self.counts += run(call, list(self._arrays.items()))
        else:
            ctypes.memset(call.address, call.byte, call.count)


def ptx_of(target, text):
    fingerprint = compiler.fingerprint(f"// as PTX\n{text}", target)
    return cache.cached(fingerprint, lambda: compiler.compile_text(text, target, as_ptx=True).cubin.rstrip(b"\0"))


def _pose_as_mlx_on_nvidia(patch):
    mx = pytest.importorskip("mlx.core", reason="mlx is not installed")
    from . import mlx_front

    executor = importlib.import_module(f"{backend.__name__}.mlx_executor")
    patch.setattr(mx.fast, "precompiled_cuda_kernel", mlx_front.precompiled_cuda_kernel)
    patch.setattr(executor, "_strides_kernel", mlx_front.strides_kernel)
    patch.setattr(executor, "current_gpu", mx.default_device)
    patch.setattr(executor, "gpu_index", lambda: 0)
    patch.setattr(wrappers, "compiled", functools.partial(wrappers.compiled, as_ptx=True))
    patch.setattr("unified_attn.arrays.mlx._is_on_nvidia", lambda: True)
    patch.setattr(backend, "works_on", lambda other: other.name == "mlx")


@contextlib.contextmanager
def installed(mlx=False):
    """Within this block `backend="cuda"` works, and PyTorch's or MLX's arrays on the CPU stand for those on the GPU."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("c++"):
        pytest.skip("the CUDA stand-in needs x86-64 Linux and a C++ compiler")
    torch = pytest.importorskip("torch", reason="the CUDA stand-in needs PyTorch")
    pytest.importorskip("cuda.bindings", reason="the CUDA stand-in needs the nvrtc extra")
    from tests.cuda import mock_driver
    from unified_attn.arrays.torch import on_device

    library, gpu = on_device(torch.device("cpu")), Gpu()

    def filled_with_nan(shape, strides, dtype):
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    def dense_copy(x, shared=library.from_numpy):
        return shared(x).clone(memory_format=torch.contiguous_format)

    with mock_driver.installed() as machine, pytest.MonkeyPatch.context() as patch:
        machine.calls = gpu
        patch.setattr(backend.driver, "_cubin", ptx_of)
        patch.setattr(backend, "absence", lambda: None)
        patch.setattr(backend, "works_on", lambda other: other is library)
        patch.setattr(backend, "home", lambda: library)
        patch.setattr(library, "address", gpu.address)
        patch.setattr(library, "stream", lambda: 0, raising=False)
        patch.setattr(library, "_empty_strided", filled_with_nan)
        patch.setattr(library, "from_numpy", dense_copy)
        if mlx:
            _pose_as_mlx_on_nvidia(patch)
        clear_plans()
        try:
            yield gpu
        finally:
            clear_plans()
