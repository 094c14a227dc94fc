"""Counts what attention kernels do on the stand-in. `python -m tests.metal.attention_counts` prints the docs' rows."""

import mlx.core as mx
import numpy as np

import unified_attn as ua
from tests import metal_standin
from tests.conformance.inputs import FLOAT16, Shape
from tests.metal_standin import dispatch
from unified_attn.backends.metal.attention.tiling import Footprint, choose, default_tiling
from unified_attn.backends.metal.gpu import Gpu

from .helpers import gpu_named
from .test_standin_is_faithful import run_shipped, run_tiled

TOKENS = 64
DECODING = Shape(1, 4, 1, 1, 256, 128)
FLOPS_PER_MULTIPLY = 2 * 8**3


def work_of(q, k, v, dout=None, **options):
    """By kernel: "forward", and with a `dout` also "delta", "dq", "dkv" and the like.

    `dout` is taken as zeros. Then delta has no error, for which dq would read some keys again after its walk.
    """
    arrays = [mx.array(x) for x in (q, k, v)]
    options = {name: mx.array(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    with dispatch.counted() as launches:
        results = ua.attention(*arrays, return_lse=True, **options)
        mx.eval(results)
        if dout is not None:
            gradients = ua.attention_backward(mx.array(np.zeros_like(dout)), *arrays, *results, **options)
            mx.eval([x for x in gradients if x is not None])
    return {
        work.name.partition("attention_")[2].partition("_")[0]: work for work in launches if "attention_" in work.name
    }


def row(name, head_dim, tile, work, registers, streamed):
    loaded = sum(work.bytes_read[buffer] for buffer in streamed)
    intensity = work.multiplies * FLOPS_PER_MULTIPLY / loaded
    cells = name, head_dim, tile, work.threads, work.threadgroup_bytes, *registers, f"{intensity:g}"
    return f"| {' | '.join(map(str, cells))} |"


def our_row(kernel, head_dim, work, name=None, **rows):
    footprint = Footprint.of(kernel, "float16", head_dim, head_dim)
    tiling = choose(footprint, **rows) if rows else default_tiling(kernel, footprint, Gpu())
    registers = footprint.accumulator_registers(tiling), footprint.operand_registers(tiling)
    tile = f"{tiling.rows} x {tiling.columns}" + f", {tiling.dim_slices} slices" * (tiling.dim_slices > 1)
    streamed = ("in_q", "in_dout") if kernel == "dkv" else ("in_k", "in_v")
    return row(name or kernel, head_dim, tile, work, registers, streamed)


def our_rows(head_dim):
    work = work_of(*Shape(1, 1, 1, TOKENS, TOKENS, head_dim).arrays(FLOAT16))
    return [our_row(kernel, head_dim, work[kernel]) for kernel in ("forward", "dq", "dkv")]


def our_decoding_row():
    work = work_of(*DECODING.arrays(FLOAT16)[:3])["forward"]
    return our_row("forward", DECODING.head_dim, work, "decoding", rows=8)


def mlx_row(head_dim):
    """With the tile that MLX's host code picks. Each of 4 SIMD groups holds 8 rows of out, and q stays in memory."""
    rows, columns = 32, 32 if head_dim < 128 else 16
    arrays = [x[0] for x in Shape(1, 1, 1, TOKENS, TOKENS, head_dim).arrays(FLOAT16)[:3]]
    with dispatch.counted() as launches:
        run_tiled("steel_attention.h", "attention", *arrays, rows, columns, align_Q=1, align_K=1)
    return row("MLX `attention`", head_dim, f"{rows} x {columns}", launches[0], (head_dim // 4, 0), "KV")


def mlx_decoding_row():
    """Each SIMD group takes one key at a time, with a 32nd of q and of out in each lane, both as floats."""
    q, k, v, _ = DECODING.arrays(FLOAT16)
    arguments = {"queries": q, "keys": k, "values": v, "scale": np.float32(1)}
    arguments |= {"gqa_factor": np.int32(DECODING.heads), "N": np.int32(DECODING.keys)}
    for name in "kv":
        arguments |= {f"{name}_head_stride": np.int64(k.size), f"{name}_seq_stride": np.int64(DECODING.head_dim)}
    function, grid = f"sdpa_vector<{{T}}, {DECODING.head_dim}>", (DECODING.heads * 1024,)
    with dispatch.counted() as launches:
        run_shipped("sdpa_vector.h", function, np.empty_like(q), arguments, grid, (1024,))
    streamed, registers = ("keys", "values"), (DECODING.head_dim // 32,) * 2
    passes = sum(launches[0].bytes_read[name] for name in streamed) / (k.nbytes + v.nbytes)
    return row("MLX `sdpa_vector`", DECODING.head_dim, "1 x 32", launches[0], registers, streamed), passes


def tensor_row(name, head_dim, work, streamed):
    loaded = sum(work.bytes_read[buffer] for buffer in streamed)
    return f"| {name} | {head_dim} | {work.threadgroup_bytes} | {work.tensor_multiplies} | {loaded} |"


def our_tensor_rows(head_dim):
    with gpu_named("Apple M5"):
        work = work_of(*Shape(1, 1, 1, TOKENS, TOKENS, head_dim).arrays(FLOAT16))
    inputs = {"forward": ("q", "k", "v"), "dq": ("q", "k", "v", "dout"), "dkv": ("q", "k", "v", "dout")}
    return [tensor_row(name, head_dim, work[name], [f"in_{x}" for x in inputs[name]]) for name in inputs]


def mlx_tensor_row(head_dim):
    arrays = [x[0] for x in Shape(1, 1, 1, TOKENS, TOKENS, head_dim).arrays(FLOAT16)[:3]]
    with dispatch.counted() as launches:
        run_tiled("steel_attention_nax.h", "attention_nax", *arrays, 64, 32, align_Q=1, align_K=1)
    return tensor_row("MLX `attention_nax`", head_dim, launches[0], "QKV")


if __name__ == "__main__":
    with metal_standin.installed():
        for dim in (64, 128, 256):
            print(*our_rows(dim), *([mlx_row(dim)] if dim <= 128 else []), sep="\n")
        print(our_decoding_row(), "{}\nMLX's kernel read the cache {:g} times.".format(*mlx_decoding_row()), sep="\n")
        for dim in (64, 128):
            print(*our_tensor_rows(dim), mlx_tensor_row(dim), sep="\n")
