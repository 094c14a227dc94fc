"""Attention across dtypes, sizes, head dims, layouts and strides.

float16 does most of the work: its tolerance is the tightest that tensor cores are held to, so it shows one wrong key.
Each new combination of dtype, head dim and options compiles a kernel, and new sizes do not.
"""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import unified_attn as ua
from unified_attn import oracle

from .checks import FORWARD, assert_close, assert_same_bits, check_attention, run_attention
from .inputs import BFLOAT16, DTYPES, FEW_QUERIES, FLOAT16, FLOAT32, SMALL, VIEWS, Shape, normal, one_head

pytestmark = [pytest.mark.every_path, pytest.mark.one_in(3)]


@pytest.mark.every_library
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(target, dtype):
    check_attention(target, *Shape().arrays(dtype))


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        *[(n, n) for n in (1, 63, 64, 65, 127, 128, 129, 191, 192, 193, 257)],
        *[(1, 257), (257, 1), (63, 193), (193, 63), (128, 129), (129, 128), (65, 192), (192, 65), (33, 700), (700, 33)],
    ],
)
def test_tile_edges(target, queries, keys, causal):
    check_attention(target, *one_head(queries, keys).arrays(FLOAT16), causal=causal)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "causal"),
    [
        (BFLOAT16, 64, True),
        (BFLOAT16, 128, False),
        (BFLOAT16, 256, False),
        (FLOAT16, 128, True),
        (FLOAT16, 256, True),
        (FLOAT32, 64, True),
        (FLOAT32, 128, True),
    ],
    ids=str,
)
@pytest.mark.parametrize(("queries", "keys"), [(129, 193), (193, 79)])
def test_tuned_head_dims(target, dtype, head_dim, causal, queries, keys):
    check_attention(target, *one_head(queries, keys, head_dim).arrays(dtype), causal=causal)


@pytest.mark.large
@pytest.mark.parametrize(
    ("dtype", "head_dim", "causal"),
    [(FLOAT16, 64, False), (FLOAT16, 64, True), (FLOAT16, 128, True), (FLOAT16, 256, True), (FLOAT32, 64, True)],
    ids=str,
)
def test_several_tiles(target, dtype, head_dim, causal):
    check_attention(target, *Shape(2, 2, 1, 777, 901, head_dim).arrays(dtype), causal=causal)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "value_dim"),
    [
        *[(FLOAT16, head_dim, None) for head_dim in (1, 16, 20, 32, 40, 80)],
        *[(BFLOAT16, head_dim, None) for head_dim in (96, 512)],
        *[(FLOAT32, head_dim, None) for head_dim in (2, 4, 80)],
        (FLOAT16, 192, 128),
        (FLOAT16, 33, 72),
        (FLOAT32, 1024, None),
    ],
    ids=str,
)
def test_other_head_dims(target, dtype, head_dim, value_dim):
    queries, keys = (70, 133) if head_dim <= 256 else (19, 37)
    check_attention(target, *Shape(1, 2, 1, queries, keys, head_dim, value_dim).arrays(dtype))


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (6, 2), (5, 1)])
def test_grouped_heads(target, heads, kv_heads):
    check_attention(target, *Shape(2, heads, kv_heads, 67, 130).arrays(FLOAT16), causal=True)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(Shape(2, 8, 2, 1, 333, 128), marks=pytest.mark.every_library),
        Shape(1, 1, 1, 1, 1, 128),
        Shape(1, 2, 2, 1, 2100, 128),
        Shape(3, 3, 1, 2, 129, 128),
        Shape(1, 8, 2, 5, 513, 128),
        Shape(1, 4, 1, 8, 600, 128),
        Shape(1, 24, 1, 3, 70, 128),
        Shape(1, 2, 1, 9, 257, 128),
    ],
    ids=str,
)
def test_decoding(target, shape):
    check_attention(target, *shape.arrays(FLOAT16), causal=True)


def test_a_growing_cache_does_not_compile_at_each_step(target):
    arrays = one_head(1, 400).arrays(FLOAT16)[:3]
    (q, k, v), before = map(target.put, arrays), target.kernels_built()
    for length in range(1, 401):
        out = ua.attention(q, k[:, :, :length], v[:, :, :length], causal=True, backend=target.backend)
    assert_close(target.get(out), oracle.attention(*arrays), FORWARD[FLOAT16])
    assert target.kernels_built() - before <= 4


@pytest.mark.parametrize(("queries", "keys"), [(50, 1500), (64, 257), (20, 131)])
def test_few_queries_against_many_keys(target, queries, keys):
    check_attention(target, *one_head(queries, keys).arrays(FLOAT16))


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        pytest.param(BFLOAT16, Shape(9, 8, 8, 32, 32, 16), marks=pytest.mark.every_library),
        (FLOAT32, Shape(9, 8, 8, 32, 32, 16)),
        (FLOAT32, Shape(7, 3, 3, 19, 30, 16)),
        (FLOAT16, Shape(37, 3, 3, 8, 8, 16)),
        (FLOAT16, Shape(5, 4, 2, 17, 31, 16)),
        (FLOAT16, Shape(3, 2, 2, 64, 64, 32)),
        (FLOAT16, Shape(3, 1, 1, 128, 128, 64)),
    ],
    ids=str,
)
def test_many_short_sequences(target, dtype, shape):
    check_attention(target, *map(packed, shape.arrays(dtype)), num_heads=shape.heads)


def packed(x):
    return x.swapaxes(-2, -3).reshape(*x.shape[:-3], x.shape[-2], -1).copy()


@pytest.mark.every_library
@pytest.mark.parametrize(
    ("convert", "options"),
    [
        pytest.param(lambda x: x.swapaxes(1, 2).copy(), {"layout": "bthd"}, id="bthd"),
        pytest.param(packed, {"num_heads": 2}, id="packed"),
        pytest.param(lambda x: packed(x[0]), {"num_heads": 2}, id="packed-unbatched"),
        pytest.param(lambda x: x[0], {}, id="htd"),
        pytest.param(lambda x: x[0].swapaxes(0, 1).copy(), {"layout": "bthd"}, id="thd"),
        pytest.param(lambda x: x[0, 0], {}, id="td"),
        pytest.param(lambda x: x.reshape(2, 2, *x.shape[1:]), {}, id="two-batch-axes"),
        pytest.param(lambda x: x.reshape(2, 2, *x.shape[1:]).swapaxes(0, 1), {}, id="batch-axes-swapped"),
    ],
)
def test_layouts(target, convert, options):
    check_attention(target, *map(convert, SMALL._replace(batch=4).arrays(FLOAT16)), **options)


@pytest.mark.every_library
@pytest.mark.parametrize("view", VIEWS)
def test_strides(target, view):
    check_attention(target, *map(VIEWS[view], SMALL.arrays(FLOAT16)))


@pytest.mark.parametrize("view", ["transposed", "misaligned", "slice-of-fused", "prefix"])
@pytest.mark.parametrize(
    ("dtype", "shape", "causal"),
    [
        (FLOAT32, SMALL, False),
        (FLOAT16, FEW_QUERIES._replace(batch=1), False),
        (FLOAT16, Shape(2, 8, 2, 1, 133, 128), True),
        (BFLOAT16, Shape(3, 2, 2, 32, 32, 16), False),
    ],
    ids=["float32", "few-queries", "decoding", "short"],
)
def test_strides_on_the_other_kernels(target, dtype, shape, causal, view):
    check_attention(target, *map(VIEWS[view], shape.arrays(dtype)), causal=causal)


@pytest.mark.parametrize("which", range(4), ids=["q", "k", "v", "dout"])
def test_one_array_in_another_layout(target, which):
    arrays = SMALL._replace(kv_heads=2).arrays(FLOAT16)
    arrays[which] = VIEWS["transposed" if which == 3 else "outer-axes-swapped"](arrays[which])
    check_attention(target, *arrays)


def test_backward_takes_out_and_lse_with_any_strides(target):
    q, k, v, dout = SMALL.arrays(FLOAT16)
    result = run_attention(target, q, k, v, dout)
    out, lse = VIEWS["odd-row-pitch"](result.out), VIEWS["transposed"](result.lse)
    gradients = target.call(ua.attention_backward, dout, q, k, v, out, lse)
    for name in ("dq", "dk", "dv"):
        assert_close(getattr(gradients, name), getattr(result, name), FORWARD[FLOAT16], name)


@pytest.mark.every_library
def test_broadcast_arrays(target):
    q, k, v, dout = SMALL._replace(kv_heads=2).arrays(FLOAT16)
    k, v = np.broadcast_to(k[:1], k.shape), np.broadcast_to(v[:, :1], v.shape)
    check_attention(target, q, k, v, np.broadcast_to(np.ones((), FLOAT16), dout.shape))


@pytest.mark.every_library
@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty(target, empty):
    result = check_attention(target, *Shape(queries=3, keys=5)._replace(**{empty: 0}).arrays(FLOAT16))
    assert not any(x.any() for x in (result.out, result.dq, result.dk, result.dv))
    assert (result.lse == -np.inf).all()


def test_known_values(target):
    ones = np.ones((2, 2), FLOAT32)
    out = target.call(ua.attention, ones, ones, np.array([[0, 10], [20, 30]], FLOAT32))
    assert_close(out, [[10, 20], [10, 20]], FORWARD[FLOAT32])


def test_packed_heads_are_the_heads_apart(target):
    q, k, v = normal(FLOAT32, (1, 3, 8), (1, 4, 8), (1, 4, 8))
    apart = [oracle.attention(q[0, :, head], k[0, :, head], v[0, :, head]) for head in (np.s_[:4], np.s_[4:])]
    assert_close(target.call(ua.attention, q, k, v, num_heads=2), np.hstack(apart)[None], FORWARD[FLOAT32])


def test_asking_for_lse_changes_nothing_else(target):
    q, k, v, _ = one_head().arrays(FLOAT16)
    assert_array_equal(target.call(ua.attention, q, k, v), run_attention(target, q, k, v).out)


@pytest.mark.parametrize(
    ("dtype", "shape", "causal"),
    [
        (FLOAT16, Shape(), True),
        (FLOAT32, one_head(), False),
        (FLOAT16, Shape(1, 8, 2, 1, 700, 128), True),
        (BFLOAT16, Shape(9, 8, 8, 32, 32, 16), False),
    ],
    ids=str,
)
def test_a_repeat_gives_the_same_bits(target, dtype, shape, causal):
    arrays = shape.arrays(dtype)
    assert_same_bits(*(run_attention(target, *arrays, causal=causal) for _ in range(2)))


def test_backward_without_determinism(target):
    check_attention(target, *Shape().arrays(FLOAT16), causal=True, deterministic=False)
