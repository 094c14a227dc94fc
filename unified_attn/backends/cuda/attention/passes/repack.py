"""Kernels read rows in 16-byte vectors. Other arrays are copied, padded with zeros, through the workspace."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from .....dtypes import itemsize
from .....integers import ceil_div
from .....problems import AttentionProblem, Shape, Spec, dense_strides
from ...compiler import Module
from ...divisor import DIVISOR, divisor
from ...plan import Address, View
from ...structs import Argument, Struct, scalar, strided
from ..common import kv_cache
from ..common.builder import AttentionBuilder
from ..common.params import result_shapes

_THREADS = 256
_ROWS, _QUERY_ROWS = ("q", "k", "v", "dout", "out"), ("q", "dout", "out")
_VIEW = strided("Element")
_SIZES = Struct("Sizes", **dict.fromkeys(("outer", "middle", "inner", "dim", "source_dim"), "i64"))
_MOST_BIAS_BYTES = 2**30


def padded(dim: int, dtype: str) -> int:
    vector = 16 // itemsize(dtype)
    return ceil_div(dim, vector) * vector


def _is_in_vectors(spec: Spec) -> bool:
    vector = 16 // itemsize(spec.dtype)
    *outer, (dim, dim_stride) = zip(spec.shape, spec.strides or (), strict=True)
    whole = all(size == 1 or (stride >= 0 and stride % vector == 0) for size, stride in outer)
    return spec.aligned and whole and dim % vector == 0 and dim_stride == 1


def copies_of(operands: Any, names: Iterable[str]) -> dict[str, Spec]:
    """For those of these operands that are not aligned rows of whole vectors."""
    copies = {}
    for name in names:
        if (spec := getattr(operands, name)) and not _is_in_vectors(spec):
            shape = (*spec.shape[:3], padded(spec.shape[3], spec.dtype))
            copies[name] = Spec(shape, spec.dtype, dense_strides(shape))
    return copies


def in_vectors(problem: AttentionProblem) -> AttentionProblem:
    """The problem that the kernels get: its q, k, v, out and dout have aligned rows of whole vectors."""
    names = _QUERY_ROWS if kv_cache.is_in(problem) else _ROWS  # `gather.py` copies a cache, if anything does
    dtype, copies = problem.dtype, copies_of(problem.operands, names)
    dims = padded(problem.head_dim, dtype), padded(problem.value_dim, dtype)
    if not copies and dims == (problem.head_dim, problem.value_dim):
        return problem
    return replace(problem, operands=problem.operands._replace(**copies), head_dim=dims[0], value_dim=dims[1])


def with_aligned_bias(problem: AttentionProblem) -> AttentionProblem:
    """With a bias whose rows start on vectors, so that Hopper's copy engine can fetch it."""
    bias = problem.operands.bias
    shape = (*bias.shape[:3], padded(bias.shape[3], bias.dtype))
    if bias.dtype != problem.dtype or bias.shape[3] == 1 or math.prod(shape) * itemsize(bias.dtype) > _MOST_BIAS_BYTES:
        return problem
    return replace(problem, operands=problem.operands._replace(bias=Spec(bias.shape, bias.dtype, dense_strides(shape))))


def module_for(dtype: str) -> Module:
    return Module.of("attention/passes/repack.cu", _SIZES, DIVISOR, Element=dtype, THREADS=_THREADS)


def _add_copy(builder: AttentionBuilder, source: View, source_dim: int, target: Address, shape: Shape) -> None:
    """The target is dense."""
    dtype = builder.problem.dtype
    vectors, row_bytes = ceil_div(math.prod(shape) * itemsize(dtype), 16), shape[3] * itemsize(dtype)
    if source.strides[3] == 1 and row_bytes % 16 == 0 and vectors < 2**31:
        divisors = [Argument(DIVISOR, divisor(size)) for size in (row_bytes // 16, shape[2], shape[1])]
        name, sizes = "pad_rows", [scalar("u32", vectors), scalar("int", source_dim), *divisors]
    else:
        name, sizes = "repack", [Argument(_SIZES, (*shape, source_dim))]
    arguments = Argument(_VIEW, source), scalar("Element*", target), *sizes
    builder.kernel(module_for(dtype), name, ceil_div(vectors, _THREADS), _THREADS, arguments)


def _in_memory_order(axes: Shape, token_major: bool) -> Shape:
    return (axes[0], axes[2], axes[1], axes[3]) if token_major else axes


def copies_around(builder: AttentionBuilder, given: AttentionProblem) -> contextlib.AbstractContextManager[None]:
    """The kernels that are added inside work on copies, wherever the builder's problem differs from `given`."""
    names = (*_ROWS, "bias")
    pairs = {name: (getattr(given.operands, name), getattr(builder.problem.operands, name)) for name in names}
    shapes = result_shapes(given)
    return through_copies(
        builder, pairs, {name: (shapes[name], x) for name, x in result_shapes(builder.problem).items()}
    )


@contextlib.contextmanager
def through_copies(
    builder: AttentionBuilder, operands: dict[str, tuple[Spec, Spec]], results: dict[str, tuple[Shape, Shape]]
) -> Iterator[None]:
    """Each pair is an array as the caller has it, and as the kernels that are added inside do."""
    dtype, token_major = builder.problem.dtype, builder.problem.token_major

    def move_to_workspace(name: str, shape: Shape) -> Address:
        workspace = builder.workspace(shape, dtype)
        builder.params[name] = builder.params[name]._replace(address=workspace)
        return workspace

    for name, (spec, copy) in operands.items():
        if copy is not spec:
            source, shape = (
                View(builder.operand(name), spec.strides or ()),
                (*copy.shape[:3], padded(copy.shape[3], dtype)),
            )
            _add_copy(builder, source, spec.shape[3], move_to_workspace(name, shape), shape)
    sources = {name: move_to_workspace(name, wider) for name, (shape, wider) in results.items() if wider[3] != shape[3]}
    yield
    for name, workspace in sources.items():
        shape, wider = (_in_memory_order(x, token_major) for x in results[name])
        target = builder.named_result(name, results[name][0], dtype, token_major)
        _add_copy(builder, View(workspace, dense_strides(wider)), wider[3], target, shape)
