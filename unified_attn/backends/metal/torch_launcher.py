"""Launches through `torch.mps.compile_shader`, on PyTorch's own queue."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...problems import dense_strides
from . import device
from .executor import RunStep, scalar_words
from .plan import Array, Piece, Step
from .shader import ATTRIBUTES, Shader


@functools.cache
def compiled(shader: Shader) -> Any:
    """Writes the signature that MLX would."""
    buffers = []
    for member in shader.inputs:
        buffers.append(f"device {member.element}* {member.buffer}")
        if member.axes:
            buffers.append(f"constant int64_t* {member.buffer}_strides")
    buffers.append("constant int64_t* words")
    buffers += [f"device {member.element}* {member.buffer}" for member in shader.outputs]
    parameters = [f"{buffer} [[buffer({index})]]" for index, buffer in enumerate(buffers)]
    parameters += [f"{kind} {name} [[{name}]]" for name, kind in ATTRIBUTES.items()]
    source = f"{shader.header}kernel void {shader.function}({', '.join(parameters)}) {{\n{shader.body}}}\n"
    return getattr(torch.mps.compile_shader(source), shader.function)


def prepare(step: Step) -> RunStep:
    kernel, members, group_size = compiled(step.shader), step.shader.inputs, (step.threads, 1, 1)

    def run(inputs: list[Any], arrays: Mapping[str, Any]) -> list[Any]:
        results = [_allocate(output) if output.into is None else arrays[output.into] for output in step.outputs]
        if step.starts_from_zero:
            results = [result.zero_() for result in results]
        words = [stride for result in results for stride in result.stride()] + scalar_words(step, arrays)
        arguments: list[Any] = []
        for member, array in zip(members, inputs, strict=True):
            arguments.append(array if member.axes is not None else _contiguous(array))
            if member.axes:
                arguments.append(array.stride())
        for piece in step.pieces:
            parts = results if len(step.pieces) == 1 else [_part(result, piece) for result in results]
            kernel(*arguments, [*words, *piece.scalars], *parts, threads=step.grid(piece), group_size=group_size)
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


def _contiguous(array: Any) -> torch.Tensor:
    if isinstance(array, np.ndarray):
        return _table(array.tobytes(), array.dtype)
    return array.contiguous()


@functools.lru_cache(maxsize=64)
def _table(contents: bytes, dtype: np.dtype[Any]) -> torch.Tensor:
    """An upload waits for the GPU, so a table from the host is uploaded once."""
    return torch.tensor(np.frombuffer(contents, dtype), device=device.torch_device())


def _allocate(output: Array) -> torch.Tensor:
    strides, dtype = dense_strides(output.shape, output.token_major), getattr(torch, output.dtype)
    return torch.empty_strided(output.shape, strides, dtype=dtype, device=device.torch_device())
