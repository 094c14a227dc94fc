"""Registers by the proxy compiler. `python -m tests.metal.register_counts` prints the docs' rows."""

import dataclasses

import numpy as np

import unified_attn as ua
from tests.conformance.inputs import FLOAT16, Shape
from tests.metal_standin import proxy
from unified_attn.backends import metal
from unified_attn.backends.metal.gpu import Gpu
from unified_attn.backends.metal.shader import source_of
from unified_attn.plans import prepared
from unified_attn.problems import dense_strides

from .test_standin_is_faithful import shipped

KERNELS = "forward", "dq", "dkv"
HEAD_DIMS = 64, 128, 256
M1, M3 = Gpu(), Gpu(generation=3)


def our_counts(kernel, head_dim, knows_strides, gpu=M1):
    """PyTorch tells an array's strides in advance, and MLX does not."""
    q, k, v, dout = Shape(1, 2, 1, 64, 64, head_dim).arrays(FLOAT16)
    call = (ua.attention_backward, dout, q, k, v, dout, np.zeros(q.shape[:3], np.float32))
    problem = prepared(*((ua.attention, q, k, v) if kernel == "forward" else call), backend="cpu").problem
    specs = problem.operands._make(
        x and x._replace(strides=dense_strides(x.shape) if knows_strides else None) for x in problem.operands
    )
    problem = dataclasses.replace(problem, operands=specs)
    (shader,) = (x.shader for x in metal.choose(problem, gpu).steps if x.shader.function == f"attention_{kernel}")
    return proxy.counts_of(source_of(shader), shader.function)


def mlx_counts(head_dim):
    function = f"attention<half, 32, {32 if head_dim < 128 else 16}, {head_dim}, {head_dim}, 4, 1, float>"
    source = shipped("steel/attn/kernels/steel_attention.h", do_causal=1)
    return proxy.counts_of(source, function, mlx_prelude=True, types="using T = half; using MaskType = float;")


def our_row(kernel, gpu=M1, knows_strides=False):
    return row(kernel, [our_counts(kernel, dim, knows_strides, gpu) for dim in HEAD_DIMS])


def row(name, counts):
    return f"| {name} | {' | '.join(str(x.registers) for x in counts)} |"


if __name__ == "__main__":
    print(row("MLX `attention`", map(mlx_counts, HEAD_DIMS[:2])))
    for title, options in {"M1": {}, "M1, strides known": {"knows_strides": True}, "M3": {"gpu": M3}}.items():
        print(title, *(our_row(kernel, **options) for kernel in KERNELS), sep="\n")
    for known in (False, True):
        print(f"wide products, strides known: {known}", [our_counts(x, 128, known).wide_products for x in KERNELS])
