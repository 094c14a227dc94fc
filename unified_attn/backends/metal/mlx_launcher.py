"""Launches through `mx.fast.metal_kernel`, which only adds a node to MLX's lazy graph."""

import functools
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from .plan import Array, Step
from .shader import Shader

# MLX passes an array of fewer elements in the `constant` address space, and our kernels take `device` pointers.
_MIN_DEVICE_ELEMENTS = 8
_PADDING = (0,) * _MIN_DEVICE_ELEMENTS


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


def run(step: Step, inputs: list[Any], scalars: list[int], arrays: Mapping[str, Any]) -> list[mx.array]:
    inputs = [
        array if member.axes is not None else _contiguous(array)
        for member, array in zip(step.shader.inputs, inputs, strict=True)
    ]
    words = mx.array([*step.dense_strides, *scalars, *_PADDING], mx.int64)
    results = compiled(step.shader)(
        inputs=[*map(_in_device_space, inputs), words],
        output_shapes=[_shape_in_memory(output) for output in step.outputs],
        output_dtypes=[getattr(mx, output.dtype) for output in step.outputs],
        grid=step.grid,
        threadgroup=(step.threads, 1, 1),
    )
    return [x.swapaxes(1, 2) if output.token_major else x for x, output in zip(results, step.outputs, strict=True)]


def _contiguous(array: Any) -> mx.array:
    return mx.array(array) if isinstance(array, np.ndarray) else mx.contiguous(array)


def _in_device_space(array: mx.array) -> mx.array:
    """A tiny array gets one more axis, of stride 0. That copies nothing and leaves its own strides as they are."""
    if array.size >= _MIN_DEVICE_ELEMENTS:
        return array
    return mx.broadcast_to(mx.expand_dims(array, -1), (*array.shape, _MIN_DEVICE_ELEMENTS))


def _shape_in_memory(output: Array) -> list[int]:
    return [output.shape[axis] for axis in (0, 2, 1, 3)] if output.token_major else list(output.shape)
