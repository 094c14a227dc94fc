"""`quantize`: keys or values to the formats that attention reads."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..arrays import Library
from ..dispatch import Form, Layout, Results
from ..dtypes import accumulator
from ..problems import GROUP_SIZES, KV_BITS, MAX_HEAD_DIM, QuantizeOperands, QuantizeProblem
from . import scalars
from .definition import Call, Fold, Op
from .operands import Operands, reshaper
from .quantized import FORMATS, Quantized


class QuantizeOptions(NamedTuple):
    format: str
    group_size: int


def describe_quantize(x: Any, format: str = "int8", group_size: int = 64, *, backend: str | None = None) -> Call:
    """`x` as a `Quantized`, along its last axis. "fp8" has one scale for all of that axis, and ignores `group_size`."""
    return QUANTIZE, (x,), QuantizeOptions(format, group_size), backend, lambda results: Quantized(format, *results)


def _analyse(library: Library, given: Sequence[Any], options: QuantizeOptions) -> Form:
    operands = Operands(library, QuantizeOperands(*given))
    x, format = operands.array("x"), scalars.choice("format", options.format, FORMATS)
    group_size = scalars.integer("group_size", options.group_size)
    if not x.shape:
        raise ValueError("x must have at least one axis, got none")
    rows, dim = math.prod(x.shape[:-1]), x.shape[-1]
    if format == "fp8":
        group_size = dim
        if not 1 <= dim <= MAX_HEAD_DIM:
            raise ValueError(f"the last axis of x must be between 1 and {MAX_HEAD_DIM} in format 'fp8', got {dim}")
    elif group_size not in GROUP_SIZES:
        raise ValueError(f"group_size must be 32, 64 or 128, got {group_size}")
    elif dim == 0 or dim % group_size:
        raise ValueError(f"the last axis of x must be a positive multiple of group_size, {group_size}, got {dim}")

    dtype = "float32" if x.dtype == "float64" else x.dtype
    operands.then("x", (lambda x: library.astype(x, dtype)) if dtype != x.dtype else None)
    operands.then("x", reshaper(library, x.shape, (rows, dim)))
    data, *scales = _layouts(library, [operands.current("x")], options._replace(group_size=group_size))
    lead, scale_dtype = x.shape[:-1], accumulator(x.dtype) if format == "fp8" else x.dtype

    def finish(results: Results, given: Sequence[Any], canonical: Any) -> Results:
        parts = (
            library.view(results[0], data[1]),
            *[x if x is None else library.astype(x, scale_dtype) for x in results[1:]],
        )
        return tuple([x if x is None else library.reshape(x, (*lead, x.shape[-1])) for x in parts])

    def without_rows(canonical: Any) -> Results:
        stored = library.full(data[0], 0, "uint8" if format == "fp8" else "int32")
        return stored, *[layout and library.full(layout[0], 0, layout[1]) for layout in scales]

    def problem(specs: QuantizeOperands) -> QuantizeProblem:
        return QuantizeProblem(specs, False, dtype, format, group_size)

    return operands.form(problem, finish, None if rows else without_rows, only_views=dtype == x.dtype)


def _layouts(library: Library, operands: Sequence[Any], options: QuantizeOptions) -> list[Any]:
    (*lead, dim), dtype = operands[0].shape, library.dtype(operands[0])
    if scalars.choice("format", options.format, FORMATS) == "fp8":
        return [((*lead, dim), library.e4m3, False), ((*lead, 1), accumulator(dtype), False), None]
    groups: Layout = (*lead, dim // max(int(options.group_size), 1)), dtype, False
    return [((*lead, dim * KV_BITS[options.format] // 32), library.word, False), groups, groups]


QUANTIZE = Op(
    "quantize",
    QuantizeOperands._fields,
    QuantizeOptions,
    ("data", "scales", "biases"),
    _analyse,
    _layouts,
    fold=lambda operands, options: Fold(("x",), options) if operands[0].ndim else None,
    no_derivative="quantize has no derivative: train on the keys and values themselves",
)
