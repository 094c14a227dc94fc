"""Planning and compiling CUDA kernels on a machine that has no GPU."""

import re
from dataclasses import replace

import numpy as np
import pytest

from unified_attn.backends.cuda import compiler
from unified_attn.backends.cuda.device import Device
from unified_attn.backends.cuda.planning import plan_for
from unified_attn.dtypes import numpy_dtype
from unified_attn.plans import prepared
from unified_attn.problems import SCALAR, Spec, dense_strides

KB = 1024
DEVICES = {
    75: Device("T4", 75, 40, 64 * KB, 4 * KB * KB),
    80: Device("A100", 80, 108, 163 * KB, 40 * KB * KB),
    86: Device("RTX 3090", 86, 82, 99 * KB, 6 * KB * KB),
    89: Device("RTX 4090", 89, 128, 99 * KB, 72 * KB * KB),
    90: Device("H100", 90, 132, 227 * KB, 50 * KB * KB),
    100: Device("B200", 100, 148, 227 * KB, 126 * KB * KB),
    120: Device("RTX 5080", 120, 84, 99 * KB, 64 * KB * KB),
}


def shaped(*shape, dtype="bfloat16"):
    """An array of any size that takes no memory. Plans treat it as dense."""
    return np.broadcast_to(np.zeros((), numpy_dtype(dtype)), shape)


def problem_of(op, *args, **options):
    """With dense arrays."""
    problem = prepared(op, *args, backend="cpu", **options).problem
    specs = [s if s in (None, SCALAR) else Spec(s.shape, s.dtype, dense_strides(s.shape)) for s in problem.operands]
    return replace(problem, operands=type(problem.operands)(*specs))


def planned(arch, op, *args, **options):
    """The plan that `op(*args, **options)` gets on a GPU of this architecture, and its kernels."""
    plan = plan_for(problem_of(op, *args, **options), DEVICES[arch])
    return plan, plan.kernels


def build(arch, module):
    return compiler.compile_text(module.text(arch), arch)


def spilled_bytes(log):
    if compiler.version() != (13, 0):
        pytest.skip("registers are tuned for NVRTC 13.0, which the nvrtc extra installs")
    return sum(int(count) for count in re.findall(r"(\d+) bytes spill stores", log))
