"""A backend that, like CUDA's, knows an array only by its address and by what the problem says of it."""

import contextlib
import ctypes
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from unified_attn import dispatch
from unified_attn.arrays import NUMPY
from unified_attn.backends import cpu
from unified_attn.backends.base import Launch
from unified_attn.dtypes import itemsize, numpy_dtype
from unified_attn.problems import SCALAR, Spec, dense_strides


def _at(address, spec):
    size = itemsize(spec.dtype)
    span = size * (1 + sum((length - 1) * stride for length, stride in zip(spec.shape, spec.strides, strict=True)))
    memory = (ctypes.c_char * span).from_address(address)
    return np.ndarray(spec.shape, numpy_dtype(spec.dtype), memory, strides=[size * x for x in spec.strides])


@contextlib.contextmanager
def installed():
    """In place of the cpu backend, for attention on tensors. Gives the problems that it `prepared` and `resized`."""
    log, on_numpy = SimpleNamespace(prepared=[], resized=[], declines=False), cpu.prepare

    def run_of(problem, library, allocators):
        specs = problem.operands
        hosted = type(specs)(*(x if x in (None, SCALAR) else Spec(x.shape, x.dtype) for x in specs))
        compute = on_numpy(replace(problem, operands=hosted), NUMPY).run

        def run(operands):
            pairs = zip(operands, specs, strict=False)
            arrays = [x if spec in (None, SCALAR) else _at(library.address(x), spec) for x, spec in pairs]
            results = tuple(allocate and allocate() for allocate in allocators)
            for result, values in zip(results, compute(type(specs)(*arrays)), strict=True):
                if result is not None:
                    assert result.numel() == values.size
                    strides = dense_strides(values.shape, problem.token_major and values.ndim == 4)
                    _at(library.address(result), Spec(values.shape, library.dtype(result), strides))[...] = values
            return results

        return run

    def prepare(problem, library):
        def resize(other, allocators):
            if log.declines:
                return None
            log.resized.append(other)
            return run_of(other, library, allocators)

        log.prepared.append(problem)
        return Launch(None, "addresses", "float32", by_address=lambda x: run_of(problem, library, x), resize=resize)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "prepare", prepare)
        patch.setattr(cpu, "works_on", lambda library: True)
        patch.setenv("UNIFIED_ATTN_BACKEND", "cpu")
        dispatch.clear_plans()
        try:
            yield log
        finally:
            dispatch.clear_plans()
