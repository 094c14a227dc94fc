"""Launches through `mx.fast.metal_kernel`, which only adds a node to MLX's lazy graph."""

import functools
import itertools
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
    # A plan also serves caches of fewer tokens, so only a last axis is sure to be as long as it says.
    maybe_tiny = [slot for slot, x in enumerate(step.inputs) if _last_axis(x) < _MIN_DEVICE_ELEMENTS]
    if len(launches) == 1 and not buffers and not maybe_tiny:
        return launches[0]

    def run(inputs: list[Any], operands: Any) -> list[Any]:
        for slot in buffers:
            inputs[slot] = mx.contiguous(inputs[slot])
        for slot in maybe_tiny:
            if inputs[slot].size < _MIN_DEVICE_ELEMENTS:
                inputs[slot] = _in_device_space(inputs[slot])
        if len(launches) == 1:
            return launches[0](inputs, operands)
        by_piece = [launch(inputs.copy(), operands) for launch in launches]
        return [_joined(list(zip(step.pieces, parts, strict=True))) for parts in zip(*by_piece, strict=True)]

    return run


def _last_axis(x: Array | Table) -> int:
    return len(x.contents) // np.dtype(x.dtype).itemsize if isinstance(x, Table) else x.shape[-1] if x.shape else 1


def _prepare_piece(step: Step, piece: Piece) -> RunStep:
    """A kernel's outputs are always new arrays, so each piece gets its own."""
    kernel, grid, group = compiled(step.shader), step.grid(piece), (step.threads, 1, 1)
    outputs = [x._replace(shape=(*map(len, piece.window), *x.shape[len(piece.window) :])) for x in step.outputs]
    strides = [stride for x in outputs for stride in dense_strides(x.shape, x.token_major)]
    shapes, dtypes = [*map(_shape_in_memory, outputs)], [getattr(mx, output.dtype) for output in outputs]
    swapped = [index for index, output in enumerate(outputs) if output.token_major]
    is_long = piece.is_long
    if step.starts_from_zero:
        kernel = functools.partial(kernel, init_value=0)
    words_of = word_maker([*strides, *step.scalars, *piece.scalars, *_PADDING], mx.array)

    def launch(inputs: list[Any], operands: Any) -> list[Any]:
        words = words_of(operands)
        inputs.append(_ending_command_buffer(words) if is_long else words)
        results = kernel(inputs=inputs, output_shapes=shapes, output_dtypes=dtypes, grid=grid, threadgroup=group)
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
    return mx.broadcast_to(mx.expand_dims(array, -1), (*array.shape, _MIN_DEVICE_ELEMENTS))


def _shape_in_memory(output: Array) -> list[int]:
    return [output.shape[axis] for axis in (0, 2, 1, 3)] if output.token_major else list(output.shape)
