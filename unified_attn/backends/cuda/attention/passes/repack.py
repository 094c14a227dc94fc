"""Kernels read rows in 16-byte vectors. Other arrays are copied, padded with zeros, through the workspace."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

from .....dtypes import itemsize
from .....integers import ceil_div
from .....problems import AttentionProblem, Shape, Spec, dense_strides
from ...compiler import Module
from ...plan import View
from ...structs import Argument, Struct, strided
from ..common import kv_cache
from ..common.builder import AttentionBuilder
from ..common.params import result_shapes

_THREADS = 256
_ROWS = ("q", "k", "v", "dout", "out")
_VIEW = strided("Element")
_SIZES = Struct("Sizes", **dict.fromkeys(("batch", "heads", "tokens", "dim", "source_dim"), "i64"))


def padded(dim: int, dtype: str) -> int:
    vector = 16 // itemsize(dtype)
    return ceil_div(dim, vector) * vector


def _is_in_vectors(spec: Spec) -> bool:
    vector = 16 // itemsize(spec.dtype)
    *outer, (dim, dim_stride) = zip(spec.shape, spec.strides or (), strict=True)
    whole = all(size == 1 or (stride >= 0 and stride % vector == 0) for size, stride in outer)
    return spec.aligned and whole and dim % vector == 0 and dim_stride == 1


def in_vectors(problem: AttentionProblem) -> AttentionProblem:
    """The problem that the kernels get: its q, k, v, out and dout have aligned rows of whole vectors."""
    dtype, copies = problem.dtype, {}
    for name in _ROWS:
        if name in ("k", "v") and kv_cache.is_in(problem):  # which `gather.py` copies, if anything does
            continue
        if (spec := getattr(problem.operands, name)) and not _is_in_vectors(spec):
            shape = (*spec.shape[:3], padded(spec.shape[3], dtype))
            copies[name] = Spec(shape, dtype, dense_strides(shape))
    dims = padded(problem.head_dim, dtype), padded(problem.value_dim, dtype)
    if not copies and dims == (problem.head_dim, problem.value_dim):
        return problem
    return replace(problem, operands=problem.operands._replace(**copies), head_dim=dims[0], value_dim=dims[1])


def module_for(dtype: str) -> Module:
    return Module.of("attention/passes/repack.cu", _SIZES, Element=dtype)


def _add_copy(builder: AttentionBuilder, source: View, source_dim: int, target: View, shape: Shape) -> None:
    blocks = min(ceil_div(math.prod(shape), _THREADS), 64 * builder.device.sms)
    arguments = Argument(_VIEW, source), Argument(_VIEW, target), Argument(_SIZES, (*shape, source_dim))
    builder.kernel(module_for(builder.problem.dtype), "repack", blocks, _THREADS, arguments)


@contextlib.contextmanager
def copies_around(builder: AttentionBuilder, given: AttentionProblem) -> Iterator[None]:
    """The kernels that are added inside work on copies, wherever the builder's problem differs from `given`."""
    in_kernels, dtype, token_major = builder.problem, given.dtype, given.token_major

    def move_to_workspace(name: str, shape: Shape, token_major: bool = False) -> View:
        workspace = builder.workspace(shape, dtype)
        builder.params[name] = builder.params[name]._replace(address=workspace)
        return View(workspace, dense_strides(shape, token_major))

    for name in _ROWS:
        spec, copy = getattr(given.operands, name), getattr(in_kernels.operands, name)
        if copy is not spec:
            source = View(builder.operand(name), spec.strides)
            _add_copy(builder, source, spec.shape[3], move_to_workspace(name, copy.shape), copy.shape)
    shapes, results = result_shapes(given), {}
    for name, shape in result_shapes(in_kernels).items():
        if shape[3] != shapes[name][3]:
            results[name] = move_to_workspace(name, shape, token_major), shape[3]
    yield
    for name, (source, dim) in results.items():
        shape = shapes[name]
        target = View(builder.named_result(name, shape, dtype, token_major), dense_strides(shape, token_major))
        _add_copy(builder, source, dim, target, shape)
