"""MLX's CUDA launchers on the stand-in. Calls stay lazy, and learn addresses and strides only when they run."""

import ctypes
import json
import struct

import mlx.core as mx
import numpy as np

from tests.cuda.mock_driver import KernelCall
from tests.metal_standin.mlx_front import _callback, _cpp_arrays, _primitive

from .launch import run

_ALIGNMENT = 256
_modules = {}  # by hash


def _record(inputs, shapes, dtypes, launch):
    outputs = [mx.zeros(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    assert mx.float64 not in [x.dtype for x in (*inputs, *outputs)], "float64 is not supported on the GPU"
    arrays = [(x.shape, x.itemsize) for x in (*inputs, *outputs)]
    description = json.dumps([arrays, len(inputs), launch]).encode()
    _primitive().standin_record(_evaluate, description, *_cpp_arrays(inputs), *_cpp_arrays(outputs))
    return outputs


def precompiled_cuda_kernel(
    *, name, compiled_source, inputs, output_shapes, output_dtypes, scalars, grid, threadgroup, shared_memory, stream
):
    _modules[hash(compiled_source)] = compiled_source.partition(b"\0")[0]
    blocks = [-(-threads // group) for threads, group in zip(grid, threadgroup, strict=True)]
    launch = hash(compiled_source), name, blocks, threadgroup, shared_memory, scalars
    return _record(inputs, output_shapes, output_dtypes, launch)


def strides_kernel(count):
    return lambda inputs, output_shapes, output_dtypes, **_: _record(inputs, output_shapes, output_dtypes, None)


class _OnTheGpu:
    """A copy of an array's memory. On the CPU MLX puts a header before each array, which spoils its alignment."""

    def __init__(self, view, shape, item_bytes):
        reaches = [(size - 1) * view.strides[axis] * item_bytes for axis, size in enumerate(shape)]
        first, last = sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches)
        self.home = np.ctypeslib.as_array(
            (ctypes.c_uint8 * (last - first + item_bytes)).from_address(view.data + first)
        )
        room = np.empty(self.home.size + _ALIGNMENT, np.uint8)
        self.bytes = room[(view.offset + first - room.ctypes.data) % _ALIGNMENT :][: self.home.size]
        self.bytes[:] = self.home
        self.address = self.bytes.ctypes.data - first
        self.span = self.bytes.ctypes.data, self.bytes.ctypes.data + self.bytes.size


def _run(description, views):
    layouts, inputs, launch = json.loads(description)
    arrays = [_OnTheGpu(views[n], *layout) for n, layout in enumerate(layouts)]
    for x in arrays[inputs:]:
        x.bytes[:] = 0xFF  # NaN
    if launch is None:
        arrays[inputs].bytes.view(np.int64)[:] = [views[n].strides[axis] for n in range(inputs) for axis in range(4)]
    else:
        module, name, grid, block, shared_bytes, scalars = launch
        arguments = [*(struct.pack("Q", x.address) for x in arrays), *(struct.pack("i", x) for x in scalars)]
        run(KernelCall(_modules[module], name, grid, block, shared_bytes, 0, [], arguments), [x.span for x in arrays])
    for x in [x for x in arrays if not np.array_equal(x.home, x.bytes)]:
        x.home[:] = x.bytes


_evaluate = _callback(_run)
