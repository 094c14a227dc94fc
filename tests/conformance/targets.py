"""A target is a backend, the array library that calls it and, on CUDA, the attention path that is forced."""

import contextlib
import importlib
import os
import sys
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from unified_attn import Quantized, dispatch
from unified_attn.backends import backend_named

from . import libraries
from .inputs import Reading

ON_A_MAC = sys.platform == "darwin"

# MLX raises once a process has run 800 CUDA graphs of different shapes. It reads this when it first uses a stream.
os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")


class Spec(NamedTuple):
    backend: str
    library: str
    is_main: bool = False
    cuda_path: str | None = None


SPECS = {
    "cpu-numpy": Spec("cpu", "numpy", is_main=True),
    "cpu-torch": Spec("cpu", "torch"),
    "cpu-mlx": Spec("cpu", "mlx"),
    "cuda-cupy": Spec("cuda", "cupy", is_main=True),
    "cuda-mma": Spec("cuda", "cupy", cuda_path="mma"),
    "cuda-turing": Spec("cuda", "cupy", cuda_path="turing"),
    "cuda-plain": Spec("cuda", "cupy", cuda_path="plain"),
    "cuda-torch": Spec("cuda", "torch"),
    "cuda-numpy": Spec("cuda", "numpy"),
    "cuda-mlx": Spec("cuda", "mlx", is_main=True),
    "metal-mlx": Spec("metal", "mlx", is_main=True),
    "metal-torch": Spec("metal", "torch"),
    "metal-numpy": Spec("metal", "numpy"),
}


def runs(name, test):
    """Main targets run every test, and the others the tests that are marked for them."""
    spec = SPECS[name]
    if name == "cuda-mlx" and test.path.parent.name == "cuda":  # those look at the other executor and its plans
        return False
    if test.get_closest_marker("autograd"):
        return spec.library in ("torch", "mlx")
    return spec.is_main or test.get_closest_marker("every_path" if spec.cuda_path else "every_library") is not None


def address(x):
    return x.__array_interface__["data"][0]


class Target:
    """Runs the public functions on NumPy arguments, and checks on the way what holds for every call."""

    def __init__(self, backend, library, cuda_stand_in=None):
        self.backend, self.library = backend, library
        self.is_stand_in = cuda_stand_in is not None or (backend == "metal" and not ON_A_MAC)
        self.cuda_stand_in = cuda_stand_in
        self.is_mlx_on_cuda = backend == "cuda" and isinstance(library, libraries.MLX)
        # Lengths and offsets on the host are checked. Those on a device are left to the kernels to clamp.
        self.reads_values = library.device == "cpu"

    def serves(self, dtype):
        return dtype != np.float64 or not (self.backend == "metal" or self.is_mlx_on_cuda)

    def kernels_built(self):
        if self.backend == "cpu":
            pytest.skip("the cpu backend compiles nothing")
        if self.is_mlx_on_cuda:
            return len(importlib.import_module("unified_attn.backends.cuda.mlx_executor")._compiled)
        if self.backend == "cuda":
            return len(importlib.import_module("unified_attn.backends.cuda.driver")._modules)
        return importlib.import_module("unified_attn.backends.metal.mlx_launcher").compiled.cache_info().misses

    def put(self, x):
        """The library's array with the values, strides and offset of the NumPy view `x`."""
        return self._put(x)[0]

    def _put(self, x):
        """Also returns the buffer that the array is a view of."""
        if not self.serves(x.dtype):
            pytest.skip("neither Metal nor MLX on a GPU has float64")
        root = x
        while isinstance(root.base, np.ndarray):
            root = root.base
        is_reversed = min(x.strides, default=0) < 0
        is_whole = x.flags.c_contiguous and x.size == root.size
        if is_whole or x.size == 0 or (is_reversed and not self.library.takes_negative_strides):
            array = self.library.upload(np.array(x, order="C"))
            return array, array
        flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in x.strides)
        x = x[(*flips, ...)]
        buffer = self.library.upload(root.ravel(order="K").view(x.dtype))
        strides = tuple(stride // x.itemsize for stride in x.strides)
        view = self.library.view(buffer, (address(x) - address(root)) // x.itemsize, x.shape, strides)
        return view[flips] if is_reversed else view, buffer

    def get(self, result):
        if result is None or isinstance(result, str):
            return result
        if isinstance(result, tuple):
            parts = [self.get(part) for part in result]
            if getattr(result, "dcaptured", ()):
                return SimpleNamespace(**result._make(parts)._asdict(), dcaptured=self.get(result.dcaptured))
            return result._make(parts) if hasattr(result, "_make") else tuple(parts)
        assert self.library.owns(result), f"the result is a {type(result)}, or on another device"
        return self.library.download(result)

    def call(self, op, *args, **options):
        """NumPy arrays go to the target's library and device; numbers and lists of numbers stay on the host."""
        inputs = []

        def put(x):
            if isinstance(x, list):
                return [put(item) for item in x]
            if isinstance(x, Quantized):
                return Quantized(*map(put, x))
            if isinstance(x, Reading):
                return x.on(put)
            if not isinstance(x, np.ndarray):
                return x
            array, buffer = self._put(x)
            inputs.append((buffer, self.library.download(buffer).tobytes()))
            return array

        args, options = [put(x) for x in args], {name: put(x) for name, x in options.items()}
        with self.library.fresh_memory_is_nan():
            result = op(*args, **options, backend=self.backend)
        result = self.get(result)
        assert all(self.library.download(array).tobytes() == before for array, before in inputs), "an input was written"
        return result


def load_library(spec):
    if spec.library != "torch":
        return {"numpy": libraries.NumPy, "cupy": libraries.CuPy, "mlx": libraries.MLX}[spec.library]()
    device = {"cuda": "cuda", "metal": "mps" if ON_A_MAC else "cpu", "cpu": "cpu"}[spec.backend]
    library = libraries.Torch(device)
    if not getattr(library.xp, device).is_available():
        pytest.skip(f"this PyTorch has no {device} device")
    return library


@contextlib.contextmanager
def forced_cuda_path(path):
    with mock.patch.dict(os.environ, UNIFIED_ATTN_CUDA_PATH=path):
        dispatch.clear_plans()
        try:
            yield
        finally:
            dispatch.clear_plans()


@contextlib.contextmanager
def opened(name, may_stand_in=False):
    """The target of that name, or a skip that says what is missing. `may_stand_in` is for CUDA without a GPU."""
    spec, gpu = SPECS[name], None
    with contextlib.ExitStack() as stack:
        if spec.backend == "cuda" and may_stand_in and backend_named("cuda").absence():
            from tests import cuda_standin

            gpu = stack.enter_context(cuda_standin.installed(mlx=spec.library == "mlx"))
            spec = spec._replace(library="torch" if spec.library == "cupy" else spec.library)
        if spec.backend == "metal" and not ON_A_MAC:
            for module in ("mlx.core", "ziglang"):
                pytest.importorskip(module, reason=f"not a Mac, and the Metal stand-in needs {module}")
            from tests import metal_standin

            stack.enter_context(metal_standin.installed())
        if reason := backend_named(spec.backend).absence():
            pytest.skip(reason)
        pytest.importorskip(spec.library, reason=f"{spec.library} is not installed")
        if name == "cuda-mlx" and not gpu and not importlib.import_module("mlx.core").cuda.is_available():
            pytest.skip("this MLX is not built for CUDA")
        if name == "cpu-mlx":  # on a Mac MLX's default device is the GPU, which makes no views of float64
            mx = importlib.import_module("mlx.core")
            stack.enter_context(mx.stream(mx.cpu))
        if spec.cuda_path:
            stack.enter_context(forced_cuda_path(spec.cuda_path))
        yield Target(spec.backend, load_library(spec._replace(backend="cpu") if gpu else spec), gpu)
