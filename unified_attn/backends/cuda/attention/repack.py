"""Kernels read rows in 16-byte pieces. Arrays that do not allow that are copied, zero-padded, around the launch."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ....arrays import Library
from ....dtypes import itemsize
from ....integers import ceil_div
from ....problems import AttentionOperands, AttentionProblem, Shape, Spec, dense_strides
from ...base import Launch
from ..compiler import Module
from .params import Strided, result_shapes

if TYPE_CHECKING:
    from ..driver import Gpu

_THREADS = 256


def _padded(dim: int, dtype: str) -> int:
    vector = 16 // itemsize(dtype)
    return ceil_div(dim, vector) * vector


def _in_vectors(spec: Spec) -> bool:
    vector = 16 // itemsize(spec.dtype)
    *outer, (dim, dim_stride) = zip(spec.shape, spec.strides or (), strict=True)
    whole = all(size == 1 or (stride >= 0 and stride % vector == 0) for size, stride in outer)
    return spec.aligned and whole and dim % vector == 0 and dim_stride == 1


def _copier(source: Spec, dim: int, token_major: bool, library: Library, gpu: "Gpu") -> Callable[[Any], Any]:
    """Returns what copies an array like `source` into a new one whose head dim is `dim`."""
    shape: Shape = (*source.shape[:3], dim)
    origin, target = Strided(0, source.strides), Strided(0, dense_strides(shape, token_major))
    sizes = (ctypes.c_int64 * 5)(*shape, source.shape[3])
    blocks = min(ceil_div(math.prod(shape), _THREADS), 64 * gpu.device.sms)
    module = Module.of("attention/passes/repack.cu", Element=source.dtype)
    launch = gpu.kernel(module, "repack", blocks, _THREADS, (origin, target, sizes))
    allocate = library.allocator(shape, source.dtype, token_major)

    def copy(x: Any) -> Any:
        result = allocate()
        origin.data, target.data = library.address(x), library.address(result)
        launch(library.stream())
        return result

    return copy


def prepare_in_vectors(
    problem: AttentionProblem, library: Library, gpu: "Gpu", prepare: Callable[[AttentionProblem], Launch]
) -> Launch:
    """`prepare` gets a problem whose q, k, v, out and dout have aligned rows of whole 16-byte vectors."""
    specs, dtype = problem.operands._asdict(), problem.dtype
    awkward = [name for name in ("q", "k", "v", "dout", "out") if specs[name] and not _in_vectors(specs[name])]
    if not awkward:
        return prepare(problem)

    copy_in, copies = {}, {}
    for name in awkward:
        shape = (*specs[name].shape[:3], _padded(specs[name].shape[3], dtype))
        copy_in[name] = _copier(specs[name], shape[3], False, library, gpu)
        copies[name] = Spec(shape, dtype, dense_strides(shape))
    inner = replace(
        problem,
        operands=problem.operands._replace(**copies),
        head_dim=_padded(problem.head_dim, dtype),
        value_dim=_padded(problem.value_dim, dtype),
    )
    launch, copy_out = prepare(inner), {}
    shapes = [spec.shape for spec in copies.values()]
    for slot, (shape, wanted) in enumerate(zip(*(result_shapes(p).values() for p in (inner, problem)), strict=True)):
        if shape != wanted:
            source = Spec(shape, dtype, dense_strides(shape, problem.token_major))
            copy_out[slot] = _copier(source, wanted[3], problem.token_major, library, gpu)
            shapes.append(shape)

    def run(operands: AttentionOperands) -> tuple[Any, ...]:
        results = launch.run(
            operands._replace(**{name: copy(getattr(operands, name)) for name, copy in copy_in.items()})
        )
        return tuple(copy_out[slot](x) if slot in copy_out else x for slot, x in enumerate(results))

    copied_bytes = sum(map(math.prod, shapes)) * itemsize(dtype)
    return replace(launch, run=run, workspace_bytes=launch.workspace_bytes + copied_bytes, by_address=None)
