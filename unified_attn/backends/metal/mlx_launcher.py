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
    inputs = [
        array if member.axes is not None else _contiguous(array)
        for member, array in zip(dispatch.shader.inputs, dispatch.inputs, strict=True)
    ]
    words = mx.array(dispatch.words + [0] * _MIN_DEVICE_ELEMENTS, mx.int64)
    results = compiled(dispatch.shader)(
        inputs=[*map(_in_device_space, inputs), words],
        output_shapes=[_shape_in_memory(output) for output in dispatch.outputs],
        output_dtypes=[getattr(mx, output.dtype) for output in dispatch.outputs],
        grid=dispatch.grid,
        threadgroup=(dispatch.threads, 1, 1),
    )
    return [x.swapaxes(1, 2) if output.token_major else x for x, output in zip(results, dispatch.outputs, strict=True)]


def _contiguous(array: Any) -> mx.array:
    return mx.array(array) if isinstance(array, np.ndarray) else mx.contiguous(array)


def _in_device_space(array: mx.array) -> mx.array:
    """A tiny array gets one more axis, of stride 0. That copies nothing and leaves its own strides as they are."""
    if array.size >= _MIN_DEVICE_ELEMENTS:
        return array
    return mx.broadcast_to(mx.expand_dims(array, -1), (*array.shape, _MIN_DEVICE_ELEMENTS))


def _shape_in_memory(output: Output) -> list[int]:
    return [output.shape[axis] for axis in (0, 2, 1, 3)] if output.token_major else list(output.shape)
