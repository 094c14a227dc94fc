"""The stand-in for `mx.fast.metal_kernel`. MLX itself writes the shader, and calls stay lazy."""

import contextlib
import ctypes
import functools
import json
import re
import traceback
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np

from . import toolchain
from .compiler import Shader, compile_shader, mlx_include
from .dispatch import Memory, check_launch, commit, dispatch
from .errors import KernelError

_MAX_MEBI_ELEMENTS = 50  # MLX ends a command buffer whose arrays span more, on any GPU

_real_metal_kernel = mx.fast.metal_kernel
_shaders: dict[str, Shader] = {}


def metal_kernel(name, input_names, output_names, source, header="", ensure_row_contiguous=True, **options):
    real = _real_metal_kernel(name, input_names, output_names, source, header, ensure_row_contiguous, **options)
    variants = {}

    def call(*, inputs, output_shapes, output_dtypes, grid, threadgroup, template=None, init_value=None):
        inputs = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
        launch = {
            "output_shapes": output_shapes,
            "output_dtypes": output_dtypes,
            "grid": grid,
            "threadgroup": threadgroup,
        }
        check_launch(grid, threadgroup)
        if max(grid) >= 2**31:
            raise KernelError(f"MLX cannot launch the grid {grid}")
        # All that the text of the shader depends on: arrays of under 8 elements are `constant`, 0-d ones references.
        variant = repr(([(x.dtype, x.size < 8, x.ndim == 0) for x in inputs], output_dtypes, template))
        if variant not in variants:
            variants[variant] = _compile(functools.partial(real, template=template, **launch), inputs)
        shader = variants[variant]
        _shaders[shader.library.name] = shader

        if ensure_row_contiguous:
            inputs = [mx.contiguous(x) for x in inputs]
        outputs = [mx.zeros(shape, dtype) for shape, dtype in zip(output_shapes, output_dtypes, strict=True)]
        names = [*input_names, *output_names]
        arrays = [(name, x.shape, x.itemsize) for name, x in zip(names, inputs + outputs, strict=True)]
        fills = [None if init_value is None else _bytes_of(init_value, dtype) for dtype in output_dtypes]
        description = json.dumps([shader.library.name, arrays, fills, grid, threadgroup]).encode()
        _primitive().standin_record(_evaluate, description, *_cpp_arrays(inputs), *_cpp_arrays(outputs))
        return outputs

    return call


@contextlib.contextmanager
def default_device_without_float64():
    """As on a Mac, where that is the GPU. `mx.cpu` names another stream here, and the error waits for `mx.eval`."""
    on_the_gpu, real_eval = mx.zeros(2), mx.eval

    def evaluate(*arrays):
        if _primitive().standin_has_float64(*_cpp_arrays([on_the_gpu]), *_cpp_arrays(arrays)):
            raise ValueError("float64 is not supported on the GPU")
        real_eval(*arrays)

    with mock.patch.multiple(mx, cpu=mx.new_stream(mx.cpu), eval=evaluate):
        yield


def _compile(kernel, inputs) -> Shader:
    """Off a Mac a kernel can be called only while it is being exported. The export holds the text of the shader."""
    events = []
    mx.export_function(
        events.append, lambda *xs: kernel(inputs=list(xs)), *[mx.zeros(x.shape, x.dtype) for x in inputs]
    )
    function, source = next(event for event in events if event.get("name") == "CustomKernel")["arguments"][:2]
    instance = re.search(r"^template \[\[host_name.*decltype\((.*?)\)", source, re.MULTILINE)
    return compile_shader(source, instance[1] if instance else function, mlx_prelude=True)


@functools.cache
def _bytes_of(value: float, dtype: mx.Dtype) -> list[int]:
    return mx.array([value], dtype).view(mx.uint8).tolist()


class _ArrayView(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_int64),
        ("data_size", ctypes.c_size_t),
    )


def _run(description: bytes, views) -> None:
    shader_name, arrays, fills, grid, threadgroup = json.loads(description)
    memories = {}
    for index, (name, shape, item_bytes) in enumerate(arrays):
        address, strides = views[index].data or 0, views[index].strides[: len(shape)]
        output = index - len(arrays) + len(fills)
        initialised = output < 0 or fills[output] is not None
        memories[name] = Memory(address, item_bytes, shape, strides, initialised, views[index].offset)
        if output >= 0:
            contents = np.ctypeslib.as_array((ctypes.c_uint8 * memories[name].extent[1]).from_address(address))
            contents.reshape(-1, item_bytes)[:] = fills[output] or 255  # all ones is a NaN
        memories[f"{name}_shape"] = Memory.of(np.array(shape, np.int32))
        memories[f"{name}_strides"] = Memory.of(np.array(strides, np.int64))
        memories[f"{name}_ndim"] = Memory.of(np.array(len(shape), np.int32))
    shader = _shaders[shader_name]
    dispatch(shader, [memories[buffer.name] for buffer in shader.buffers], grid, threadgroup)
    if max(views[index].data_size for index in range(len(arrays))) >> 20 > _MAX_MEBI_ELEMENTS:
        commit()


def _callback(run):
    """A Python exception cannot pass through MLX, so the primitive raises a RuntimeError in its place."""

    @ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.POINTER(_ArrayView))
    def evaluate(description, views) -> bool:
        try:
            run(description, views)
        except BaseException as error:
            _primitive().standin_set_failure("".join(traceback.format_exception_only(error)).encode())
            return False
        return True

    return evaluate


_evaluate = _callback(_run)


def _cpp_arrays(arrays):
    """The C++ objects behind some arrays. A nanobind instance tells the offset of its own after the Python header."""
    addresses = [id(x) + ctypes.c_int32.from_address(id(x) + object.__basicsize__).value for x in arrays]
    return (ctypes.c_void_p * len(arrays))(*addresses), len(arrays)


@functools.cache
def _primitive() -> ctypes.PyDLL:
    """MLX is built against the system's C++ library, so this needs the system's compiler, as mx.compile does."""

    def build(library: Path) -> None:
        source = toolchain.HERE / "runtime" / "primitive.cpp"
        toolchain.run("c++", "-std=c++20", "-shared", "-fPIC", "-isystem", mlx_include(), source, "-o", library)

    ctypes.CDLL(str(mlx_include().parent / "lib" / "libmlx.so"), ctypes.RTLD_GLOBAL)
    return ctypes.PyDLL(str(toolchain.cached(toolchain.fingerprint("runtime/primitive.cpp"), build)))
