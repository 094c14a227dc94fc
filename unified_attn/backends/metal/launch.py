"""Runs a kernel of `metal/` on MLX arrays or PyTorch tensors, whichever it is given."""

import importlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from ...problems import dense_strides
from .shader import Member, Shader

Array = Any
Scalar = int | float | np.integer[Any]

LANES = 32  # threads in a SIMD group


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def dtype_name(dtype: object) -> str:
    """A dtype of any library by its NumPy name, such as "float16"."""
    return str(dtype).rpartition(".")[2]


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
    outputs: list[Output]  # the empty ones too, which the shader lacks
    words: list[int]
    grid: tuple[int, int, int]  # in threads
    threads: int
    zeroed: bool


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
        zeroed: bool = False,
    ) -> list[Array]:
        """Queue `groups` threadgroups of `threads` threads, and give the outputs, with None for None.

        Each of `constants` is compiled in: a bool, an int, or for the name of a dtype, a type. The rest become the
        members of `Arguments`, and only their dtypes and numbers of axes are compiled in:

        - `views` are read in place as `View<const T>`, and take two of Metal's 31 buffers each;
        - `buffers` are made contiguous and read as `const device T*`; they may be NumPy arrays;
        - `outputs` are written as `View<T>`, and start as zeros if `zeroed`;
        - of `scalars`, an int is an `int`, a float a `float`, and a NumPy integer keeps its type.

        An array that is None is a null pointer to floats.
        """
        arrays = {**views, **(buffers or {})}
        members = [_input_member(name, array, is_view=name in views) for name, array in arrays.items()]
        members += [_output_member(name, output) for name, output in outputs.items()]
        types = tuple((name, _scalar_dtype(value)) for name, value in scalars.items())
        shader = Shader(self.file, self.function, self.shared, tuple(constants.items()), tuple(members), types)

        wanted = [output for output in outputs.values() if output is not None]
        words = [stride for output in wanted if math.prod(output.shape) for stride in output.strides]
        words += [_word(value) for value in scalars.values()]
        inputs = [arrays[member.name] for member in shader.inputs]
        grid = (groups[0] * threads, groups[1], groups[2])
        launcher = _launcher(next(array for array in views.values() if array is not None))
        results = iter(launcher.run(Dispatch(shader, inputs, wanted, words, grid, threads, zeroed)))
        return [None if output is None else next(results) for output in outputs.values()]


def _launcher(array: Array) -> Launcher:
    library = "mlx" if type(array).__module__.startswith("mlx.") else "torch"
    return cast(Launcher, importlib.import_module(f".{library}_launcher", __package__))


def _input_member(name: str, array: Array | None, *, is_view: bool) -> Member:
    if array is None:
        return Member(name, "float32", 0 if is_view else None, is_output=False, is_bound=False)
    axes = array.ndim if is_view else None
    return Member(name, dtype_name(array.dtype), axes, is_output=False, is_bound=0 not in array.shape)


def _output_member(name: str, output: Output | None) -> Member:
    if output is None:
        return Member(name, "float32", 0, is_output=True, is_bound=False)
    return Member(name, output.dtype, len(output.shape), is_output=True, is_bound=0 not in output.shape)


def _scalar_dtype(value: Scalar) -> str:
    if isinstance(value, np.integer):
        return str(value.dtype)
    return "float32" if isinstance(value, float) else "int32"


def _word(value: Scalar) -> int:
    """The signed 64-bit integer that carries a scalar."""
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            return int(np.float32(value).view(np.uint32))
    if isinstance(value, np.integer):
        return int(value.astype(np.int64))
    if not -(2**31) <= value < 2**31:
        raise OverflowError(f"the Metal kernels count in 32 bits here, and {value} does not fit")
    return int(value)
