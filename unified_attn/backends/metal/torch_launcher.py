"""Launches through `torch.mps.compile_shader`, on PyTorch's own queue."""

import functools
from typing import Any

import numpy as np
import torch

from . import device
from .launch import Dispatch, Output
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


def run(dispatch: Dispatch) -> list[torch.Tensor]:
    results = [_allocate(output) if output.into is None else output.into for output in dispatch.outputs]
    arguments: list[Any] = []
    for member, array in zip(dispatch.shader.inputs, dispatch.inputs, strict=True):
        arguments.append(array if member.axes is not None else _contiguous(array))
        if member.axes:
            arguments.append(array.stride())
    kernel = compiled(dispatch.shader)
    kernel(*arguments, dispatch.words, *results, threads=dispatch.grid, group_size=(dispatch.threads, 1, 1))
    return results


def _contiguous(array: Any) -> torch.Tensor:
    if isinstance(array, np.ndarray):
        return _table(array.tobytes(), array.dtype)
    return array.contiguous()


@functools.lru_cache(maxsize=64)
def _table(contents: bytes, dtype: np.dtype[Any]) -> torch.Tensor:
    """An upload waits for the GPU, so a table from the host is uploaded once."""
    return torch.tensor(np.frombuffer(contents, dtype), device=device.torch_device())


def _allocate(output: Output) -> torch.Tensor:
    dtype = getattr(torch, output.dtype)
    return torch.empty_strided(output.shape, output.strides, dtype=dtype, device=device.torch_device())
