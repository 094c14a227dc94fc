"""Launches through `torch.mps.compile_shader`, on PyTorch's own queue."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...problems import dense_strides
from . import device
from .executor import RunStep, word_maker
from .plan import Array, Piece, Step, Table
from .shader import Shader, source_of


@functools.cache
def compiled(shader: Shader) -> Any:
    return getattr(torch.mps.compile_shader(source_of(shader)), shader.function)


@functools.lru_cache(maxsize=64)
def upload(table: Table) -> torch.Tensor:
    """An upload waits for the GPU, so plans share it."""
    return torch.tensor(np.frombuffer(table.contents, table.dtype), device=device.torch_device())


def prepare(step: Step) -> RunStep:
    kernel, members, group_size = compiled(step.shader), step.shader.inputs, (step.threads, 1, 1)
    words_of, allocators = word_maker(step.scalars, list), [*map(_allocator, step.outputs)]
    buffers = [slot for slot, x in enumerate(step.inputs) if members[slot].axes is None and isinstance(x, Array)]
    # From the last, as each one's strides go behind it.
    views = [] if step.shader.gathers_strides else [slot for slot, x in enumerate(members) if x.axes][::-1]
    has_destination = any(x.into for x in step.outputs)
    dense = [stride for x in step.outputs for stride in dense_strides(x.shape, x.token_major)]
    pieces = [(piece, step.grid(piece)) for piece in step.pieces]

    def run(arguments: list[Any], operands: Any) -> list[Any]:
        results = [allocate(operands) for allocate in allocators]
        if step.starts_from_zero:
            results = [result.zero_() for result in results]
        strides = [stride for result in results for stride in result.stride()] if has_destination else dense
        for slot in buffers:
            arguments[slot] = arguments[slot].contiguous()
        for slot in views:
            arguments.insert(slot + 1, arguments[slot].stride())
        scalars = words_of(operands)
        for piece, grid in pieces:
            parts = results if len(pieces) == 1 else [_part(result, piece) for result in results]
            kernel(*arguments, [*strides, *scalars, *piece.scalars], *parts, threads=grid, group_size=group_size)
            if piece.is_long:
                _event().record()
        return results

    return run


def _part(result: torch.Tensor, piece: Piece) -> torch.Tensor:
    return result[tuple(slice(span.start, span.stop) for span in piece.window)]


@functools.cache
def _event() -> Any:
    """Recording it commits the command buffer, and waits for nothing."""
    return torch.mps.Event()


def _allocator(output: Array) -> Callable[[Any], torch.Tensor]:
    if output.into is not None:
        return operator.attrgetter(output.into)
    strides, dtype = dense_strides(output.shape, output.token_major), getattr(torch, output.dtype)
    shape, gpu = output.shape, device.torch_device()
    return lambda operands: torch.empty_strided(shape, strides, dtype=dtype, device=gpu)
