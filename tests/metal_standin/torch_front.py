"""The stand-in for `torch.mps.compile_shader`. Tensors on the CPU stand for tensors on MPS.

PyTorch does not tell which tensors are fresh, so an output that a kernel leaves unwritten is caught only through MLX.
"""

import functools

import numpy as np
import torch

from . import compiler
from .dispatch import Memory, commit, dispatch
from .errors import KernelError

MAX_INLINE_BYTES = 4096  # what Metal lets a launch pass by value


class ShaderLibrary:
    def __init__(self, source: str):
        self._source = source

    def __getattr__(self, name: str):
        return functools.partial(_launch, compiler.compile_shader(self._source, name))


class Event:
    def record(self) -> None:
        commit()


def _launch(shader: compiler.Shader, *arguments, threads, group_size) -> None:
    if len(threads) != len(group_size) or not 1 <= len(threads) <= 3:
        raise KernelError(f"threads {threads} and group_size {group_size} must have the same length, from 1 to 3")
    dispatch(shader, [_memory(arguments[buffer.slot]) for buffer in shader.buffers], threads, group_size)


def _memory(argument) -> Memory:
    if isinstance(argument, torch.Tensor):
        if argument.dtype == torch.float64:
            raise KernelError("MPS has no float64 tensors")
        size = argument.element_size()
        return Memory(
            argument.data_ptr(), size, argument.shape, argument.stride(), offset=argument.storage_offset() * size
        )
    values = argument if isinstance(argument, list | tuple) else [argument]
    if not values or not isinstance(values[0], int | float):
        raise KernelError(f"PyTorch cannot pass {argument!r} to a kernel")
    array = np.array(values, np.int64 if isinstance(values[0], int) else np.float32)
    if array.nbytes > MAX_INLINE_BYTES:
        raise KernelError(f"an argument of {array.nbytes} bytes, and the limit is {MAX_INLINE_BYTES}")
    return Memory.of(array)
