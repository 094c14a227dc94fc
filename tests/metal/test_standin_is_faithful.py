"""Kernels that Apple wrote, and that are known to work on Macs, give the right results on the stand-in.

They are read from the installed MLX package.
"""

import re
import struct

import ml_dtypes
import numpy as np
import pytest

from tests.metal_standin.compiler import MLX_KERNELS, compile_shader, mlx_include
from tests.metal_standin.dispatch import Memory, dispatch
from unified_attn import oracle
from unified_attn.backends.metal.shader import METAL_TYPES

from .helpers import assert_close, normal, standin_only

pytestmark = [standin_only, pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])]


def shipped(file, **function_constants):
    return re.sub(
        r"(constant \w+ (\w+)) \[\[function_constant\(\d+\)\]\];",
        lambda match: f"{match[1]} = {function_constants.get(match[2], 0)};",
        (mlx_include() / MLX_KERNELS / file).read_text(),
    )


def run_shipped(file, function, out, arguments, grid, threadgroup, **function_constants):
    """Buffers that `arguments` does not name are ones that the function constants switch off."""
    source = shipped(file, **function_constants)
    shader = compile_shader(source, function.format(T=METAL_TYPES[out.dtype.name]), mlx_prelude=True)
    memories = [
        Memory.of(out, initialised=False)
        if buffer.name in ("out", "O")
        else Memory.of(np.asarray(arguments.get(buffer.name, [])))
        for buffer in shader.buffers
    ]
    dispatch(shader, memories, grid, threadgroup)
    return out


def test_softmax(dtype):
    x = normal((8, 1001), dtype)
    arguments = {"in": x, "axis_size": np.int32(1001)}
    y = run_shipped("softmax.h", "softmax_single_row<{T}, float>", np.empty_like(x), arguments, (8 * 256,), (256,))
    assert_close(y, oracle.softmax(x))


def test_decode_attention(dtype):
    q, k, v = (normal((2, tokens, 64), dtype, seed) for seed, tokens in enumerate((1, 77, 77)))
    arguments = {"queries": q, "keys": k, "values": v, "gqa_factor": np.int32(1), "N": np.int32(77)}
    arguments |= {f"{name}_head_stride": np.int64(77 * 64) for name in "kv"}
    arguments |= {f"{name}_seq_stride": np.int64(64) for name in "kv"} | {"scale": np.float32(0.125)}
    out = run_shipped("sdpa_vector.h", "sdpa_vector<{T}, 64>", np.empty_like(q), arguments, (2 * 1024,), (1024,))
    assert_close(out, oracle.attention(q, k, v))


def run_tiled(file, function, q, k, v, rows, columns, **function_constants):
    """One of MLX's kernels with four SIMD groups, on one sequence."""
    (heads, queries, dim), keys = q.shape, k.shape[1]
    tiles = [-(-queries // rows), -(-keys // columns), queries // rows, keys // columns, queries % rows, keys % columns]
    strides = [stride for n in (queries, keys, keys, queries) for stride in (heads * n * dim, n * dim, dim)]
    params = struct.pack("6if7i12q", 1, heads, dim, queries, keys, 1, dim**-0.5, *tiles, keys - queries, *strides)
    return run_shipped(
        f"steel/attn/kernels/{file}",
        f"{function}<{{T}}, {rows}, {columns}, {dim}, {dim}, 4, 1, float>",
        np.empty_like(q),
        {"Q": q, "K": k, "V": v, "params": np.frombuffer(params, np.int64)},
        grid=(tiles[0] * 32, heads * 4),
        threadgroup=(32, 4),
        **function_constants,
    )


def test_tiled_attention(dtype):
    q, k, v = (normal((2, tokens, 64), dtype, seed) for seed, tokens in enumerate((45, 77, 77)))
    out = run_tiled("steel_attention.h", "attention", q, k, v, 32, 32, do_causal=1)
    assert_close(out, oracle.attention(q, k, v, causal=True))
