"""A launch plan: the kernels that a problem needs, with their grids and arguments, as plain values.

Each op's module has a pure function from a problem to a `LaunchPlan`. A plan names its arrays and holds none, and
`executor.py` runs it.
"""

import ctypes
import functools
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import UnsupportedError
from ...problems import SCALAR, Problem, Shape
from .shader import STRIDES, VIEW_AXES, Includes, Member, Shader

LANES = 32  # threads in a SIMD group
MAX_BUFFERS = 31


class Array(NamedTuple):
    """One of the problem's operands, or an output of one of the plan's steps."""

    name: str
    shape: Shape
    dtype: str
    token_major: bool = False  # of an output: lay [B, H, T, D] out as [B, T, H, D]
    into: str | None = None  # of an output: the operand that PyTorch fills instead of a new array
    view: Literal["reshape", "broadcast"] | None = None  # how the array of that name comes to have this shape

    def reshaped(self, *shape: int) -> "Array":
        return self._replace(shape=shape, view="reshape")

    def broadcast(self, *shape: int) -> "Array":
        return self._replace(shape=shape, view="broadcast")


class Table(NamedTuple):
    """A few constants that the host has worked out."""

    contents: bytes
    dtype: str

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Table":
        return cls(values.tobytes(), values.dtype.name)


class ScalarOperand(NamedTuple):
    """An operand that is a Python int, or with `axis` a size of an array. It may differ from call to call."""

    name: str
    dtype: str
    axis: int | None = None


Scalar = int | float | np.integer[Any] | ScalarOperand


class Piece(NamedTuple):
    """One launch. Most steps are a single piece; `attention/pieces.py` cuts those that could run for too long."""

    groups: tuple[int, int, int]
    window: tuple[range, ...] = ()  # the part that it writes of each output, along their first axes
    scalars: tuple[int, ...] = ()  # they follow the step's
    is_long: bool = False  # the command buffer ends after it


class Step(NamedTuple):
    """One kernel's work on whole arrays."""

    shader: Shader
    inputs: tuple[Array | Table, ...]  # one for each of `shader.inputs`
    outputs: tuple[Array, ...]
    scalars: tuple[int | ScalarOperand, ...]  # an int is the 64-bit word that carries the scalar
    pieces: tuple[Piece, ...]
    threads: int  # in a threadgroup
    starts_from_zero: bool = False  # the outputs are cleared first, for a kernel that adds to them

    def grid(self, piece: Piece) -> tuple[int, int, int]:
        """In threads."""
        return piece.groups[0] * self.threads, piece.groups[1], piece.groups[2]


class LaunchPlan(NamedTuple):
    name: str
    steps: tuple[Step, ...]
    results: tuple[Array | None, ...]

    @property
    def workspace_bytes(self) -> int:
        results = {result.name for result in self.results if result is not None}
        scratch = {output for step in self.steps for output in step.outputs if output.name not in results}
        return sum(math.prod(output.shape) * _ITEM_BYTES[output.dtype] for output in scratch)


_ITEM_BYTES = {"int64": 8, "float32": 4, "int32": 4, "uint32": 4, "float16": 2, "bfloat16": 2, "uint8": 1}


def operands_of(problem: Problem) -> Any:
    """The problem's operands, with an `Array` in the slot of each array and None in the others."""
    specs: Any = problem.operands
    return specs._make(
        None if spec in (None, SCALAR) else Array(name, spec.shape, spec.dtype)
        for name, spec in zip(specs._fields, specs, strict=True)
    )


def scalar_operand(problem: Problem, name: str, dtype: str) -> Scalar:
    """The operand of that name if it is a Python int, and otherwise a zero of the same type."""
    return ScalarOperand(name, dtype) if getattr(problem.operands, name) == SCALAR else np.dtype(dtype).type(0)


class Kernel(NamedTuple):
    """The function `ua::<function>(const thread Arguments&, Thread[, threadgroup <shared>&])` of a file in `metal/`."""

    file: str
    function: str
    shared: str | None = None  # the struct that it keeps in threadgroup memory

    def step(
        self,
        *,
        constants: Mapping[str, bool | int | str],
        views: Mapping[str, Array | None],
        buffers: Mapping[str, Array | Table | None] | None = None,
        outputs: Mapping[str, Array | None],
        scalars: Mapping[str, Scalar],
        groups: tuple[int, int, int] | list[Piece],
        threads: int,
        piece_scalars: tuple[str, ...] = (),
        appendix: str = "",
        includes: Includes = (),
        may_gather_strides: bool = False,
    ) -> Step:
        """A launch of `groups` threadgroups of `threads` threads, or one for each piece.

        Each of `constants` is compiled in: a bool, an int, or for the name of a dtype, a type. The rest become the
        members of `Arguments`, and only their dtypes and numbers of axes are compiled in:

        - `views` are read in place as `View<const T>`, and take two of Metal's 31 buffers each;
        - `buffers` are made contiguous and read as `const device T*`;
        - `outputs` are written as `View<T>`, every element of them;
        - of `scalars`, an int is an `int` and a float a `float`; the others have a type of their own;
        - `piece_scalars` name the ints that each piece brings.

        An array that is None is a null pointer to floats. No array may be empty.
        `appendix` is code to follow the file's, and `includes` choose the headers that it names by a macro.
        With `may_gather_strides`, views take one buffer each if two would be too many: see `strides.py`.
        """
        buffers = buffers or {}
        members = (
            *(_member(name, x, len(x.shape) if x else 0, is_output=False) for name, x in views.items()),
            *(_member(name, x, None, is_output=False) for name, x in buffers.items()),
            *(_member(name, x, len(x.shape) if x else 0, is_output=True) for name, x in outputs.items()),
        )
        scalar_types = tuple((name, _dtype_of(value)) for name, value in scalars.items())
        scalar_types += tuple((name, "int32") for name in piece_scalars)
        shader = _shader(*self, tuple(constants.items()), members, scalar_types, appendix, includes)
        if shader.buffer_count > MAX_BUFFERS and may_gather_strides:
            strides = Array(f"{self.function}_strides", (VIEW_AXES * len(shader.views),), "int64")
            buffers = {**buffers, STRIDES: strides}
            members += (_member(STRIDES, strides, None, is_output=False),)
            shader = _shader(*self, tuple(constants.items()), members, scalar_types, appendix, includes)
        if shader.buffer_count > MAX_BUFFERS:
            raise UnsupportedError(
                f"this call takes {shader.buffer_count} buffers and Metal has {MAX_BUFFERS}: "
                "let score_mod read fewer arrays, or leave out an option that is an array"
            )
        return Step(
            shader=shader,
            inputs=tuple(filter(None, (*views.values(), *buffers.values()))),
            outputs=tuple(filter(None, outputs.values())),
            scalars=tuple(map(_word, scalars.values())),
            pieces=tuple(groups) if isinstance(groups, list) else (Piece(groups),),
            threads=threads,
        )


# The launchers find a compiled shader by its identity, so equal ones have to be one object.
_shader = functools.cache(Shader)


def _member(name: str, array: Array | Table | None, axes: int | None, *, is_output: bool) -> Member:
    return Member(name, "float32" if array is None else array.dtype, axes, is_output, is_bound=array is not None)


def _dtype_of(value: Scalar) -> str:
    if isinstance(value, float):
        return "float32"
    return "int32" if isinstance(value, int) else str(value.dtype)


def _word(value: Scalar) -> int | ScalarOperand:
    if isinstance(value, ScalarOperand):
        return value
    if isinstance(value, float):
        return int.from_bytes(ctypes.c_float(value), "little")
    if isinstance(value, int) and not -(2**31) <= value < 2**31:
        raise UnsupportedError(f"a size of {value} is too large for the Metal kernels: split the call")
    return int(value)
