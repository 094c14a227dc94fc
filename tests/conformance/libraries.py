"""Moves NumPy arrays to each array library and back, without the package's own adapters."""

import contextlib
import importlib

import ml_dtypes
import numpy as np


class NumPy:
    module = "numpy"
    device = "cpu"
    takes_negative_strides = True
    is_mutable = True

    def __init__(self):
        self.xp = importlib.import_module(self.module)

    def owns(self, x):
        return isinstance(x, np.ndarray)

    def upload(self, x):
        return x.copy()

    def download(self, x):
        return x.copy()

    def view(self, buffer, offset, shape, strides):
        """`offset` and `strides` count elements of the flat `buffer`."""
        return np.lib.stride_tricks.as_strided(buffer[offset:], shape, [s * buffer.itemsize for s in strides])

    def fresh_memory_is_nan(self):
        return contextlib.nullcontext()

    def release_memory(self):
        pass


class CuPy(NumPy):
    module = "cupy"
    device = "cuda"

    def owns(self, x):
        return isinstance(x, self.xp.ndarray)

    def upload(self, x):
        return self.xp.asarray(x)

    def download(self, x):
        return x.get()

    def view(self, buffer, offset, shape, strides):
        size = buffer.itemsize
        return self.xp.ndarray(shape, buffer.dtype, buffer.data + offset * size, tuple(s * size for s in strides))

    def fresh_memory_is_nan(self):
        def allocate(size):
            memory = self.xp.get_default_memory_pool().malloc(size)
            memory.memset_async(0xFF, size)
            return memory

        return self.xp.cuda.using_allocator(allocate)

    def release_memory(self):
        self.xp.get_default_memory_pool().free_all_blocks()

    def free_bytes(self):
        return self.xp.cuda.Device().mem_info[0]


class Torch(NumPy):
    module = "torch"
    takes_negative_strides = False

    def __init__(self, device):
        super().__init__()
        self.device = device

    def owns(self, x):
        return isinstance(x, self.xp.Tensor) and x.device.type == self.device

    def upload(self, x):
        if x.dtype == ml_dtypes.bfloat16:
            return self.upload(x.view(np.int16)).view(self.xp.bfloat16)
        return self.xp.from_numpy(x.copy()).to(self.device)

    def download(self, x):
        if x.dtype == self.xp.bfloat16:
            return self.download(x.detach().view(self.xp.int16)).view(ml_dtypes.bfloat16)
        if x.dtype == self.xp.float8_e4m3fn:
            return self.download(x.detach().view(self.xp.uint8)).view(ml_dtypes.float8_e4m3fn)
        return x.detach().cpu().numpy().copy()

    def view(self, buffer, offset, shape, strides):
        return buffer.as_strided(shape, strides, offset)

    def vjp(self, function, primals, cotangents):
        primals = [x.requires_grad_() for x in primals]
        return self.xp.autograd.grad(function(*primals), primals, cotangents)


class MLX(NumPy):
    module = "mlx.core"
    device = "unified"
    is_mutable = False

    def owns(self, x):
        return isinstance(x, self.xp.array)

    def upload(self, x):
        if x.dtype == ml_dtypes.bfloat16:
            return self.xp.array(x.astype(np.float32)).astype(self.xp.bfloat16)
        return self.xp.array(x, dtype=self.xp.float64 if x.dtype == np.float64 else None)

    def download(self, x):
        if x.dtype == self.xp.bfloat16:
            return np.array(x.astype(self.xp.float32)).astype(ml_dtypes.bfloat16)
        return np.array(x)

    def view(self, buffer, offset, shape, strides):
        return self.xp.as_strided(buffer, shape, strides, offset)

    def release_memory(self):
        self.xp.clear_cache()

    def free_bytes(self):
        if self.xp.cuda.is_available():
            return self.xp.device_info()["free_memory"]
        return self.xp.device_info()["max_recommended_working_set_size"] - self.xp.get_active_memory()

    def vjp(self, function, primals, cotangents):
        return self.xp.vjp(function, primals, cotangents)[1]
