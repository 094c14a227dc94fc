"""Launches through `torch.mps.compile_shader`, on PyTorch's own queue."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...problems import dense_strides
from . import device
from .plan import Array, Step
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


def run(step: Step, inputs: list[Any], scalars: list[int], arrays: Mapping[str, Any]) -> list[torch.Tensor]:
    results = [_allocate(output) if output.into is None else arrays[output.into] for output in step.outputs]
    words = [stride for result in results for stride in result.stride()] + scalars
    arguments: list[Any] = []
    for member, array in zip(step.shader.inputs, inputs, strict=True):
        arguments.append(array if member.axes is not None else _contiguous(array))
        if member.axes:
            arguments.append(array.stride())
    kernel = compiled(step.shader)
    kernel(*arguments, words, *results, threads=step.grid, group_size=(step.threads, 1, 1))
    return results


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
