"""Runs a kernel of `metal/` on MLX arrays or PyTorch tensors, whichever it is given."""

import ctypes
import functools
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from ...arrays import library_of
from ...errors import UnsupportedError
from ...problems import dense_strides
from .shader import Member, Shader

Array = Any
Scalar = int | float | np.integer[Any]
_Described = tuple[str, object, int]  # an array's name, dtype (None if it is absent) and number of axes

LANES = 32  # threads in a SIMD group


class Output(NamedTuple):
    """An array that a kernel fills."""

    shape: tuple[int, ...]
    dtype: str
    token_major: bool = False  # lay a [B, H, T, D] array out as [B, T, H, D]
    into: Array | None = None  # a PyTorch tensor to fill instead of a new one

    @property
    def strides(self) -> Sequence[int]:
        return dense_strides(self.shape, self.token_major) if self.into is None else tuple(self.into.stride())


class Dispatch(NamedTuple):
    shader: Shader
    inputs: list[Array]  # one for each of `shader.inputs`
    outputs: list[Output]
    words: list[int]
    grid: tuple[int, int, int]  # in threads
    threads: int


class Launcher(Protocol):
    def run(self, dispatch: Dispatch) -> list[Array]: ...


@dataclass(frozen=True)
class Kernel:
    """The function `ua::<function>(const thread Arguments&, Thread[, threadgroup <shared>&])` of a file in `metal/`."""

    file: str
    function: str
    shared: str | None = None  # the struct that it keeps in threadgroup memory

    def __call__(
        self,
        *,
        constants: Mapping[str, bool | int | str],
        views: Mapping[str, Array | None],
        buffers: Mapping[str, Array | None] | None = None,
        outputs: Mapping[str, Output | None],
        scalars: Mapping[str, Scalar],
        groups: tuple[int, int, int],
        threads: int,
    ) -> list[Array]:
        """Queue `groups` threadgroups of `threads` threads, and give the outputs, with None for None.

        Each of `constants` is compiled in: a bool, an int, or for the name of a dtype, a type. The rest become the
        members of `Arguments`, and only their dtypes and numbers of axes are compiled in:

        - `views` are read in place as `View<const T>`, and take two of Metal's 31 buffers each;
        - `buffers` are made contiguous and read as `const device T*`; they may be NumPy arrays;
        - `outputs` are written as `View<T>`, every element of them;
        - of `scalars`, an int is an `int`, a float a `float`, and a NumPy integer keeps its type.

        An array that is None is a null pointer to floats. No array may be empty.
        """
        arrays = {**views, **(buffers or {})}
        shader = _shader(
            self,
            tuple(constants.items()),
            tuple([(name, None, 0) if x is None else (name, x.dtype, x.ndim) for name, x in arrays.items()]),
            len(views),
            tuple([(name, None, 0) if x is None else (name, x.dtype, len(x.shape)) for name, x in outputs.items()]),
            tuple(zip(scalars, map(type, scalars.values()), strict=True)),
        )
        inputs = [x for x in arrays.values() if x is not None]
        wanted = [output for output in outputs.values() if output is not None]
        words = [stride for output in wanted for stride in output.strides]
        words += map(_word, scalars.values())
        grid = (groups[0] * threads, groups[1], groups[2])
        launcher = _launcher(library_of(inputs[0]).name)
        results = iter(launcher.run(Dispatch(shader, inputs, wanted, words, grid, threads)))
        return [None if output is None else next(results) for output in outputs.values()]


@functools.cache
def _launcher(library: str) -> Launcher:
    return cast(Launcher, importlib.import_module(f".{library}_launcher", __package__))


@functools.cache
def _shader(
    kernel: Kernel,
    constants: tuple[tuple[str, bool | int | str], ...],
    inputs: tuple[_Described, ...],
    views: int,
    outputs: tuple[_Described, ...],
    scalars: tuple[tuple[str, type], ...],
) -> Shader:
    """The first `views` inputs are views."""

    def member(name: str, dtype: object, axes: int | None, is_output: bool) -> Member:
        element = "float32" if dtype is None else str(dtype).rpartition(".")[2]  # of "torch.float16", say
        return Member(name, element, axes, is_output, is_bound=dtype is not None)

    members = [member(name, dtype, axes if i < views else None, False) for i, (name, dtype, axes) in enumerate(inputs)]
    members += [member(*output, True) for output in outputs]
    types = tuple((name, _scalar_dtype(kind)) for name, kind in scalars)
    return Shader(kernel.file, kernel.function, kernel.shared, constants, tuple(members), types)


def _scalar_dtype(kind: type) -> str:
    if issubclass(kind, np.integer):
        return np.dtype(kind).name
    return "float32" if issubclass(kind, float) else "int32"


def _word(value: Scalar) -> int:
    """The signed 64-bit integer that carries a scalar."""
    if isinstance(value, int):
        if not -(2**31) <= value < 2**31:
            raise UnsupportedError(f"a size of {value} is too large for the Metal kernels: split the call")
        return int(value)
    if isinstance(value, float):
        return int.from_bytes(ctypes.c_float(value), "little")
    return ctypes.c_int64(int(value)).value
