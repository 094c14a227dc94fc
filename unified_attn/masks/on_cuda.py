"""The table and the bits of a traced mask function, from the CUDA backend's kernels."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

from ..arrays import Library
from ..backends import cuda
from ..dispatch import planned
from ..errors import UnsupportedError
from ..expressions import Graph
from ..functions.tracer import Trace
from ..problems import BIT_BLOCK, MaskBuildingProblem, Shape, dense_strides

_MOST_COPIED = 2**24  # elements of a view, which may be broadcast from far fewer


def has_kernels(library: Library) -> bool:
    """They fill arrays in place, which MLX does not allow."""
    return library.name != "mlx" and cuda.works_on(library) and cuda.absence() is None


def build(
    library: Library, graph: Graph, trace: Trace, arrays: Sequence[Any], shape: Shape, table: Shape, waits: bool
) -> tuple[Any, Any]:
    """Unless it `waits`, every block has room for bits. Raises `UnsupportedError` before it has started a kernel."""
    kinds, operands = tuple([(library.dtype(x), x.ndim) for x in arrays]), list[Any](shape[2:])
    for x in arrays:
        operands += [_dense(library, x), *x.shape]
    operands += [*trace.integers, *(ctypes.c_float(x).value for x in trace.reals)]  # `struct` would not round to inf

    def run(stage: str, *tables: Any) -> tuple[Any, ...]:
        problem = MaskBuildingProblem(kinds, graph, len(trace.integers), len(trace.reals), table, stage)
        return planned(cuda, problem, library)((*operands, *tables))

    blocks, second = run("count" if waits else "whole")
    if not waits:
        return blocks, second
    if not (count := second.item()):
        return blocks, None
    bits = library.allocator((count, BIT_BLOCK, 2), "int32")()
    run("fill", blocks, bits)
    return blocks, bits


def _dense(library: Library, x: Any) -> Any:
    if resolve := library.plain("a captured array", x):
        x = resolve(x)
    shape, _, strides, _ = library.spec(x)
    if (count := math.prod(shape)) > _MOST_COPIED:
        axes = zip(shape, strides or (), dense_strides(shape), strict=True)
        if count >= 2**31 or any(size > 1 and stride != dense for size, stride, dense in axes):
            raise UnsupportedError("the kernels that build a mask read dense arrays of fewer than 2^31 elements")
    return library.dense(x)
