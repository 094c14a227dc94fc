"""`merge_attention`: attention over the union of key sets, from attention over each."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import NUMPY, Library, library_of
from ..dispatch import Form, Layout, Results
from ..dtypes import accumulator
from ..problems import MergeOperands, MergeProblem
from . import merge_tangents, scalars
from .definition import Apply, Call, Derivative, Op, Saved
from .heads import LAYOUTS, Heads
from .operands import Operands, chain, reshaper


class MergeOptions(NamedTuple):
    layout: str
    backward: bool


def describe_merge_attention(outs: Any, lses: Any, *, layout: str = "bhtd", backend: str | None = None) -> Call:
    """Combine the `(out, lse)` of the same queries over disjoint sets of keys into those over all of them.

    `outs` and `lses` are sequences with an array for each part, or arrays with the parts along the first axis.
    """
    operands = (_stacked("outs", outs), _stacked("lses", lses), None, None)
    return MERGE, operands, MergeOptions(layout, False), backend, tuple


def _stacked(name: str, parts: Any) -> Any:
    if not isinstance(parts, (list, tuple)):  # Dynamo cannot trace a union in PyTorch 2.9
        return parts
    if not parts:
        raise ValueError(f"{name} must hold at least one array, got none")
    library = library_of(parts[0])
    for part in parts[1:]:
        if str(library_of(part)) != str(library) or getattr(part, "dtype", None) != getattr(parts[0], "dtype", None):
            raise TypeError(f"{name} must hold arrays of one library, device and dtype")
        if np.shape(part) != np.shape(parts[0]):
            shapes = f"{tuple(np.shape(parts[0]))} and {tuple(np.shape(part))}"
            raise ValueError(f"{name} must hold arrays of one shape, got {shapes}")
    return parts if library is NUMPY and not isinstance(parts[0], np.ndarray) else library.stack(parts)


def _analyse(library: Library, given: Sequence[Any], options: MergeOptions) -> Form:
    layout, backward = options
    operands = Operands(library, MergeOperands(*given))
    outs = operands.array("outs")
    part = Heads.of("each of outs", outs.shape[1:], scalars.choice("layout", layout, LAYOUTS))
    parts, rows, wide = outs.shape[:1], part.canonical[:3], accumulator(outs.dtype)
    if parts == (0,):
        raise ValueError("outs must hold at least one array, got none")
    operands.then("outs", part.view(library, parts))
    lses = operands.floats("lses", [parts + part.rows], parts + rows, wide)
    if backward:
        operands.then("dout", part.view(library))
        if operands.has("dlse"):
            operands.floats("dlse", [part.rows], rows, wide)

    stacked = parts if backward else ()
    unview = part.unview(library, stacked)
    narrow = (lambda x: library.astype(x, lses.dtype)) if backward else None
    unview_lse = chain(reshaper(library, stacked + rows, stacked + part.rows), narrow)

    def trivial(_: Any) -> Results:
        return library.full(stacked + part.canonical, 0, outs.dtype), library.full(stacked + rows, 0, wide)

    return operands.form(
        lambda specs: MergeProblem(specs, backward, outs.dtype, part.token_major(outs)),
        lambda results, given, canonical: (unview(results[0]), unview_lse(results[1])),
        trivial if 0 in part.canonical else None,
    )


def _layouts(library: Library, operands: Sequence[Any], options: MergeOptions) -> list[Layout]:
    outs, lses = operands[:2]
    dtype = library.dtype(outs)
    if options.backward:
        return [(tuple(outs.shape), dtype, False), (tuple(lses.shape), library.dtype(lses), False)]
    return [(tuple(outs.shape[1:]), dtype, False), (tuple(lses.shape[1:]), accumulator(dtype), False)]


def _gradient(apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]) -> dict[int, Any]:
    outs, lses = saved.operands[:2]
    dout, dlse = cotangents
    if dout is None:
        library = library_of(outs)
        dout = library.full(tuple(outs.shape[1:]), 0, library.dtype(outs))
    options = MergeOptions(saved.options.layout, True)
    return dict(enumerate(apply(MERGE_BACKWARD, (outs, lses, dout, dlse), options, saved.backend)))


# Neither has a `fold`: their first axis counts the parts.
MERGE = Op(
    "merge_attention",
    MergeOperands._fields,
    MergeOptions,
    ("out", "lse"),
    _analyse,
    _layouts,
    Derivative((0, 1), _gradient, merge_tangents.tangent),
)
MERGE_BACKWARD = Op(
    "merge_attention_backward",
    MergeOperands._fields,
    MergeOptions,
    ("douts", "dlses"),
    _analyse,
    _layouts,
    Derivative((0, 1, 2, 3), merge_tangents.gradient_of_backward, merge_tangents.tangent_of_backward),
)
