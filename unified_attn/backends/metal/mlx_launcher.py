"""Launches through `mx.fast.metal_kernel`, which only adds a node to MLX's lazy graph."""

import functools
from typing import Any

import mlx.core as mx
import numpy as np

from .launch import Dispatch, Output
from .shader import Shader

# MLX passes an array of fewer elements in the `constant` address space, and our kernels take `device` pointers.
_MIN_DEVICE_ELEMENTS = 8


@functools.cache
def compiled(shader: Shader) -> Any:
    return mx.fast.metal_kernel(
        name=shader.name,
        input_names=[*(member.buffer for member in shader.inputs), "words"],
        output_names=[member.buffer for member in shader.outputs],
        header=shader.header,
        source=shader.body,
        ensure_row_contiguous=False,
    )


def run(dispatch: Dispatch) -> list[mx.array]:
    filled = [output for output in dispatch.outputs if 0 not in output.shape]
    if not filled or 0 in dispatch.grid:
        return [_zeros(output) for output in dispatch.outputs]
    inputs = [
        array if member.axes is not None else _contiguous(array)
        for member, array in zip(dispatch.shader.inputs, dispatch.inputs, strict=True)
    ]
    words = mx.array(dispatch.words + [0] * _MIN_DEVICE_ELEMENTS, mx.int64)
    results = compiled(dispatch.shader)(
        inputs=[*map(_in_device_space, inputs), words],
        output_shapes=[_shape_in_memory(output) for output in filled],
        output_dtypes=[getattr(mx, output.dtype) for output in filled],
        grid=dispatch.grid,
        threadgroup=(dispatch.threads, 1, 1),
        init_value=0 if dispatch.zeroed else None,
    )
    in_memory_order = iter(results)
    return [
        _zeros(output) if 0 in output.shape else _in_order(next(in_memory_order), output) for output in dispatch.outputs
    ]


def _contiguous(array: Any) -> mx.array:
    return mx.array(array) if isinstance(array, np.ndarray) else mx.contiguous(array)


def _in_device_space(array: mx.array) -> mx.array:
    """A tiny array gets one more axis, of stride 0. That copies nothing and leaves its own strides as they are."""
    if array.size >= _MIN_DEVICE_ELEMENTS:
        return array
    return mx.broadcast_to(mx.expand_dims(array, -1), (*array.shape, _MIN_DEVICE_ELEMENTS))


def _in_order(result: mx.array, output: Output) -> mx.array:
    return result.swapaxes(1, 2) if output.token_major else result


def _shape_in_memory(output: Output) -> list[int]:
    return [output.shape[axis] for axis in (0, 2, 1, 3)] if output.token_major else list(output.shape)


def _zeros(output: Output) -> mx.array:
    return mx.zeros(output.shape, getattr(mx, output.dtype))
