"""Launches through `mx.fast.metal_kernel`, which only adds a node to MLX's lazy graph."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from ...problems import dense_strides
from .executor import RunStep, word_maker
from .plan import Array, Piece, Step, Table
from .shader import Shader

# MLX passes an array of fewer elements in the `constant` address space, and our kernels take `device` pointers.
_MIN_DEVICE_ELEMENTS = 8
_PADDING = (0,) * _MIN_DEVICE_ELEMENTS

_COMMITTING_SPAN = 2**30  # elements. MLX's limit is 40 or 50 times 2^20, or MLX_MAX_MB_PER_BUFFER times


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


def upload(table: Table) -> mx.array:
    return mx.array(np.frombuffer(table.contents, table.dtype))


def prepare(step: Step) -> RunStep:
    launches = [_prepare_piece(step, piece) for piece in step.pieces]
    members = step.shader.inputs
    buffers = [slot for slot, x in enumerate(step.inputs) if members[slot].axes is None and isinstance(x, Array)]

    def run(inputs: list[Any], arrays: Mapping[str, Any]) -> list[Any]:
        for slot in buffers:
            inputs[slot] = mx.contiguous(inputs[slot])
        inputs = [*map(_in_device_space, inputs)]
        if len(launches) == 1:
            return launches[0](inputs, arrays)
        by_piece = [launch(inputs, arrays) for launch in launches]
        return [_joined(list(zip(step.pieces, parts, strict=True))) for parts in zip(*by_piece, strict=True)]

    return run


def _prepare_piece(step: Step, piece: Piece) -> RunStep:
    """A kernel's outputs are always new arrays, so each piece gets its own."""
    kernel = compiled(step.shader)
    outputs = [x._replace(shape=(*map(len, piece.window), *x.shape[len(piece.window) :])) for x in step.outputs]
    strides = [stride for x in outputs for stride in dense_strides(x.shape, x.token_major)]
    settings = {
        "output_shapes": [_shape_in_memory(output) for output in outputs],
        "output_dtypes": [getattr(mx, output.dtype) for output in outputs],
        "grid": step.grid(piece),
        "threadgroup": (step.threads, 1, 1),
        "init_value": 0 if step.starts_from_zero else None,
    }

    words_of = word_maker(step, lambda scalars: mx.array([*strides, *scalars, *piece.scalars, *_PADDING], mx.int64))
    swapped = [index for index, output in enumerate(outputs) if output.token_major]

    def launch(inputs: list[Any], arrays: Mapping[str, Any]) -> list[Any]:
        words = words_of(arrays)
        results = kernel(inputs=[*inputs, _ending_command_buffer(words) if piece.is_long else words], **settings)
        for index in swapped:
            results[index] = results[index].swapaxes(1, 2)
        return results

    return launch


def _ending_command_buffer(words: mx.array) -> mx.array:
    """The same words, as the first row of a view that claims to span many more. Nothing reads the second row.

    A lazy graph has no node that commits. But MLX ends a command buffer once the arrays bound in it span enough.
    """
    return mx.as_strided(words, (2, words.size), (_COMMITTING_SPAN, 1))


def _joined(parts: list[tuple[Piece, mx.array]], axis: int = 0) -> mx.array:
    """The pieces' windows form a regular grid, in row-major order."""
    if len(parts) == 1:
        return parts[0][1]
    groups = itertools.groupby(parts, lambda part: part[0].window[axis])
    return mx.concatenate([_joined(list(group), axis + 1) for _, group in groups], axis)


def _in_device_space(array: mx.array) -> mx.array:
    """A tiny array gets one more axis, of stride 0. That copies nothing and leaves its own strides as they are."""
    if array.size >= _MIN_DEVICE_ELEMENTS:
        return array
    return mx.broadcast_to(mx.expand_dims(array, -1), (*array.shape, _MIN_DEVICE_ELEMENTS))


def _shape_in_memory(output: Array) -> list[int]:
    return [output.shape[axis] for axis in (0, 2, 1, 3)] if output.token_major else list(output.shape)
