"""What is particular to Metal's attention: each kernel through both launchers, and the borders between its paths."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.checks import FORWARD, GRADIENT, assert_close, assert_same_bits, check_attention, run_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, FLOAT32, OPTIONS, Shape, int32, normal, one_head, option_values
from tests.conformance.test_varlen import every_option, pack
from unified_attn.backends import metal
from unified_attn.backends.metal import gpu, mlx_launcher
from unified_attn.backends.metal.attention.decode import MAX_KV_SPLITS
from unified_attn.backends.metal.attention.tiling import MAX_MATRIX_DIM, Footprint, choose, default_tiling

from .helpers import gpu_named
from .test_plans import problem_of

pytestmark = pytest.mark.one_in(3)

SMALL = Shape(2, 2, 1, 40, 70)


@pytest.mark.parametrize(
    ("kernel", "dtype", "shape"),
    [
        ("attention_matrix", FLOAT16, SMALL),
        ("attention_matrix_decode", FLOAT16, Shape(3, 8, 2, 2, 300, 128)),
        ("attention_matrix_decode", BFLOAT16, Shape(1, 16, 1, 2, 150, 576, 512)),
        ("attention_plain", FLOAT32, Shape(2, 2, 1, 11, 70, 261, 7)),
        ("attention_plain_decode", FLOAT32, Shape(2, 2, 1, 3, 200, 261, 7)),
    ],
    ids=str,
)
def test_each_path_with_every_option(metal_target, kernel, dtype, shape):
    arrays = shape.arrays(dtype)
    assert ua.plan(ua.attention, *map(metal_target.put, arrays[:3]), backend="metal").kernel == kernel
    check_attention(metal_target, *arrays, **option_values(OPTIONS, shape, dtype))


@pytest.mark.parametrize(("dtype", "head_dim"), [(FLOAT16, 64), (BFLOAT16, 600)], ids=str)
def test_more_packed_sequences_than_a_simd_group_has_lanes(metal_target, dtype, head_dim):
    arrays = pack([1, 0, 3, 35] + [2, 1] * 20, [5, 2, 0, 40] + [33, 1] * 20, dtype, head_dim)
    check_attention(metal_target, *arrays, **every_option(arrays))


@pytest.mark.parametrize("shape", [(1, 1), (40, 1), (2, 1, 1), (70,), (40, 70), (9, 1, 40, 70)], ids=str)
def test_dbias_summed_in_stripes(metal_target, shape):
    """A bias that is the same for every key has a gradient only through the sinks."""
    problem = SMALL._replace(batch=9)
    options = option_values(["sinks", "causal"], problem, FLOAT32)
    check_attention(metal_target, *problem.arrays(FLOAT32), bias=normal(FLOAT32, shape)[0], **options)


def test_merge_backward(metal_target):
    outs, lses, dout, dlse = normal(FLOAT32, (3, 2, 2, 19, 37), (3, 2, 2, 19), (2, 2, 19, 37), (2, 2, 19))
    lses[0, 0], outs[0, 0] = -np.inf, np.nan
    lses[:, 1, 0, 0] = -np.inf

    def gradients(backend):
        outs_, lses_, dout_, dlse_ = map(metal_target.put, (outs, lses, dout, dlse))
        if isinstance(outs_, mx.array):
            return mx.vjp(lambda *x: ua.merge_attention(*x, backend=backend), (outs_, lses_), (dout_, dlse_))[1]
        results = ua.merge_attention(outs_.requires_grad_(), lses_.requires_grad_(), backend=backend)
        return metal_target.library.xp.autograd.grad(results, (outs_, lses_), (dout_, dlse_))

    for actual, expected in zip(gradients("metal"), gradients("cpu"), strict=True):
        assert_close(metal_target.get(actual), metal_target.get(expected), GRADIENT[FLOAT32])


def test_kv_splits_that_grow_with_a_long_cache_ignore_its_padding(metal_target):
    length = 128 * MAX_KV_SPLITS + 700
    q, k, v, _ = Shape(2, 2, 1, 1, length + 3000, 16).arrays(FLOAT32)
    padded = check_attention(metal_target, q, k, v, kv_lengths=int32([length, 130]))
    for b, keys in enumerate((length, 130)):
        alone = run_attention(metal_target, q[b : b + 1], k[b : b + 1, :, :keys], v[b : b + 1, :, :keys])
        assert_same_bits(alone[:2], (padded.out[b : b + 1], padded.lse[b : b + 1]))


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_a_short_cache_in_one_launch_has_the_bits_of_a_padded_one(metal_target, dtype):
    shape = Shape(3, 4, 1, 2, 300)
    q, k, v, _ = shape.arrays(dtype)
    options = option_values(["sinks", "dropout"], shape, dtype) | {"kv_lengths": int32([128, 0, 5]), "scale": 1.5}
    short = check_attention(metal_target, q, k[:, :, :128], v[:, :, :128], **options)
    assert_same_bits(short[:2], run_attention(metal_target, q, k, v, **options)[:2])


@pytest.mark.parametrize(
    ("name", "head_dim", "tiles"),
    [
        ("Apple M2 Ultra", 64, [(16, 128), (16, 128)]),
        ("Apple M2 Ultra", 128, [(16, 256), (16, 256)]),
        ("Apple M3", 64, [(32, 128), (32, 128)]),
        ("Apple M4 Pro", 128, [(16, 128), (16, 256)]),
    ],
    ids=str,
)
def test_backward_tiles_follow_the_family(metal_target, name, head_dim, tiles):
    shape = SMALL._replace(head_dim=head_dim)
    _, *steps = metal.choose(problem_of(shape, backward=True), gpu.named(name)).steps
    assert [(dict(x.shader.constants)["kTileColumns"], x.threads) for x in steps] == tiles
    with gpu_named(name):
        check_attention(metal_target, *shape.arrays(FLOAT16), causal=True)


def test_new_lengths_and_batches_compile_nothing():
    def step(batch, queries, keys):
        q, k, v, dout = map(mx.array, Shape(batch, 2, 1, queries, keys).arrays(FLOAT16))
        ua.attention_backward(dout, q, k, v, *ua.attention(q, k, v, causal=True, return_lse=True), causal=True)

    step(1, 1, 1), step(1, 1, 129), step(1, 9, 9)
    compiled = mlx_launcher.compiled.cache_info().misses
    for sizes in itertools.product((1, 5), (1, 4, 32, 1000), (1, 128, 129, 20_000)):
        step(*sizes)
    assert mlx_launcher.compiled.cache_info().misses == compiled


def test_a_seed_on_the_device_drops_the_same_weights():
    q, k, v, _ = SMALL.arrays(FLOAT16)
    out = ua.attention(*map(mx.array, (q, k, v)), dropout=0.3, seed=mx.array([-5], mx.int64))
    assert_close(np.array(out), ua.oracle.attention(q, k, v, dropout=0.3, seed=-5), FORWARD[FLOAT16])


def test_invalid_cu_seqlens_are_read_as_their_running_maximum():
    *arrays, _, _ = pack([50], [50])
    wild, clamped = int32([4, 10, -3, 7, 30, 2**31 - 1, 20]), int32([0, 10, 10, 10, 30, 50, 50])
    out = ua.varlen_attention(*map(mx.array, (*arrays[:3], wild, wild)))
    assert_close(np.array(out), ua.oracle.varlen_attention(*arrays[:3], clamped, clamped), FORWARD[FLOAT16])


@pytest.mark.parametrize("tiles", [(8, 32), (64, 8)], ids=str)
@pytest.mark.parametrize("queries", [1, 70])
def test_tiles_as_asked(metal_target, tiles, queries):
    check_attention(metal_target, *one_head(queries, 150).arrays(FLOAT16), causal=True, tiles=ua.TileConfig(*tiles))


@pytest.mark.parametrize(
    ("head_dim", "tiles", "message"),
    [
        (64, (32, 64), r"block_kv in \(8, 16, 32\)"),
        (256, (64, 8), r"block_q in \(8, 16, 32\) "),
        (256, (32, 32), "bytes.*32768"),
        (64, (32, 32, 64), "take 128 threads"),
        (640, (8, 8), "leave it out"),
    ],
)
def test_tiles_that_do_not_fit_are_refused(head_dim, tiles, message):
    with pytest.raises(ua.UnsupportedError, match=message):
        ua.attention(*one_head(9, 9, head_dim).arrays(FLOAT16)[:3], tiles=ua.TileConfig(*tiles), backend="metal")


def test_more_rows_than_a_grid_holds_are_refused():
    q, k = mx.broadcast_to(mx.zeros(1), (1, 64, 2**24, 1)), mx.zeros((1, 1, 1, 1))
    with pytest.raises(ua.UnsupportedError, match="too many"):
        ua.attention(q, k, k)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_every_tiling_is_within_metals_limits(dtype):
    dims = range(16, MAX_MATRIX_DIM[np.dtype(dtype).itemsize] + 1, 16)
    kernels = [("forward", rows) for rows in (8, 16, 32, 64)] + [(name, 32) for name in ("dq", "dkv", "dbias")]
    kernels += [("dq", None), ("dkv", None)]  # as on M1
    for (kernel, rows), head_dim, value_dim in itertools.product(kernels, dims, dims):
        footprint = Footprint.of(kernel, dtype, head_dim, value_dim)
        tiling = choose(footprint, rows) if rows else default_tiling(kernel, footprint, gpu.Gpu())
        assert tiling.threads in (128, 256)
        assert footprint.shared_bytes(tiling) <= 32 * 1024
        most = 64 if kernel == "forward" or max(head_dim, value_dim) <= 256 else 108
        assert footprint.operand_registers(tiling) + footprint.accumulator_registers(tiling) <= most
