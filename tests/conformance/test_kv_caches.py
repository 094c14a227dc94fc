"""Paged and quantized keys and values, `quantize`, and `invariant`, on every backend.

Each set of options, format, dtype and head dim is a compilation, so the tests share theirs.
"""

import numpy as np
import pytest

import unified_attn as ua
from unified_attn import oracle

from .caches import each_array, hard_rows, packed, paged, quantized, running_sums, tokens_first
from .checks import assert_same_bits, check_attention, run_attention
from .inputs import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, OPTIONS, VIEWS, Reading, Shape, int32, normal, option_values

pytestmark = pytest.mark.one_in(3)

FORMATS = ["int8", "int4", "fp8"]
DECODE = Shape(3, 8, 2, 1, 300, 128)
SPECULATE = DECODE._replace(queries=4)
PREFILL = Shape(2, 4, 2, 70, 150, 128)
SHAPES = {"decode": DECODE, "speculate": SPECULATE, "prefill": PREFILL}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def lengths_of(shape):
    return int32([shape.keys, shape.keys // 2 + 2, 17][: shape.batch])


def arrays(shape, dtype=BFLOAT16, format=None):
    q, k, v, _ = shape.arrays(dtype)
    return q, quantized(k, format, 64), quantized(v, format, 64)


def check_paged(target, q, k, v, page_size, kv_lengths, **options):
    k, v, table = paged(k, v, page_size, kv_lengths)
    return check_attention(target, q, k, v, block_table=table, kv_lengths=kv_lengths, **options)


# Pages


@pytest.mark.every_path
@every_shape
@pytest.mark.parametrize("page_size", [1, 7, 16, 256])
def test_pages(target, shape, page_size):
    check_paged(target, *arrays(shape), page_size, lengths_of(shape), causal=True)


@pytest.mark.every_library
@pytest.mark.parametrize("format", [None, *FORMATS])
def test_pages_of_tokens(target, format):
    q, k, v = arrays(DECODE, format=format)
    k, v, table = paged(k, v, 16, lengths := lengths_of(DECODE))
    options = {"layout": "bthd", "block_table": table, "kv_lengths": lengths, "causal": True}
    check_attention(target, *map(tokens_first, (q, k, v)), **options)


@every_shape
def test_shared_pages_and_entries_out_of_range(target, shape):
    q, k, v = normal(BFLOAT16, (2, shape.heads, shape.queries, 128), *[(5, 2, 16, 128)] * 2)
    table = int32([[3, 1, 1, -1, 5, 2], [3, 1, 2**31 - 1, -(2**31), 2, 0]])
    options = {"causal": True, "kv_lengths": int32([96, 83])}
    found = check_attention(target, q, k, v, block_table=table, **options)
    assert_same_bits(found, run_attention(target, q, k, v, block_table=table.clip(0, 4), **options))


def test_without_lengths_a_sequence_has_all_its_pages(target):
    q, k, v = arrays(DECODE._replace(keys=96))
    k, v, table = paged(k, v, 16)
    check_attention(target, q, k, v, block_table=table, causal=True)


@every_shape
def test_a_sequence_without_keys(target, shape):
    found = check_paged(target, *arrays(shape), 16, int32([0, 33, 1][: shape.batch]), causal=True)
    assert not found.out[0].any()


@pytest.mark.every_path
@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("q_lengths", [(1, 1, 1), (70, 0, 5)], ids=["decode", "mixed"])
def test_packed_queries(target, q_lengths, format):
    q, k, v = arrays(DECODE._replace(queries=70), format=format)
    k, v, table = paged(k, v, 16, lengths := lengths_of(DECODE))
    given = packed(q, q_lengths), tokens_first(k), tokens_first(v), None, running_sums(q_lengths), None
    check_attention(target, *given, block_table=table, kv_lengths=lengths, causal=True)


def test_values_that_are_the_first_columns_of_the_keys(target):
    q, k, _ = arrays(Shape(2, 16, 1, 1, 100, 576))
    k, _, table = paged(k, k, 16, lengths := int32([100, 41]))
    pages = target.put(k)
    options = {"block_table": target.put(table), "kv_lengths": target.put(lengths), "backend": target.backend}
    found = target.get(ua.attention(target.put(q), pages, pages[..., :512], return_lse=True, **options))
    assert_same_bits(found, check_attention(target, q, k, k[..., :512], block_table=table, kv_lengths=lengths)[:2])


# Formats


@pytest.mark.every_path
@every_shape
@pytest.mark.parametrize("format", FORMATS)
def test_formats(target, shape, format):
    check_attention(target, *arrays(shape, format=format), kv_lengths=lengths_of(shape), causal=True)


@pytest.mark.parametrize("format", FORMATS)
def test_prefill_from_quantized_pages(target, format):
    check_paged(target, *arrays(PREFILL, format=format), 16, lengths_of(PREFILL), causal=True)


@pytest.mark.parametrize(
    ("dtype", "format", "head_dim", "value_dim", "groups"),
    [(FLOAT16, "int4", 96, 128, (32, 128)), (FLOAT32, "int8", 64, 32, (64, 32)), (FLOAT64, "fp8", 20, 7, (0, 0))],
    ids=str,
)
@pytest.mark.parametrize("shape", [DECODE, PREFILL], ids=["decode", "prefill"])
def test_other_dtypes_dims_and_groups(target, shape, dtype, format, head_dim, value_dim, groups):
    q, k, v, _ = shape._replace(head_dim=head_dim, value_dim=value_dim).arrays(dtype)
    check_paged(target, q, quantized(k, format, groups[0]), quantized(v, format, groups[1]), 5, lengths_of(shape))


@pytest.mark.parametrize("shape", [DECODE, PREFILL], ids=["decode", "prefill"])
@pytest.mark.parametrize("scales", [(), (2, 1, 1)], ids=["one", "by-head"])
def test_fp8_scales_that_broadcast(target, shape, scales):
    q, k, v = arrays(shape, format="fp8")
    k, v, table = paged(k, v, 16, lengths := lengths_of(shape))
    rng = np.random.default_rng(1)
    k, v = (x._replace(scales=np.asarray(rng.uniform(0.003, 0.007, scales), FLOAT32)) for x in (k, v))
    check_attention(target, q, k, v, block_table=table, kv_lengths=lengths, causal=True)


def test_every_fp8_value(target):
    """With one key, the output is its value."""
    data = np.arange(256, dtype=np.uint8).reshape(1, 2, 1, 128)
    q, k, _ = arrays(Shape(1, 8, 2, 1, 1, 128), format="fp8")
    v = ua.Quantized("fp8", data, np.full((1, 2, 1, 1), 0.25, FLOAT32))
    out = run_attention(target, q, k, v, kv_lengths=int32([1]), causal=True).out
    np.testing.assert_array_equal(out[:, ::4].astype(FLOAT64), oracle.dequantize(v))


@pytest.mark.parametrize(("dtype", "scale"), [(FLOAT16, 2.0**-8), (BFLOAT16, 2.0**-100), (BFLOAT16, 2.0**120)], ids=str)
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_every_integer_code(target, format, dtype, scale):
    """Likewise. Each of the 256 bytes comes at each place in a word."""
    data = ((np.arange(256)[:, None] + 67 * np.arange(4)) % 256).astype(np.uint8).view(np.uint32)
    data = data.reshape(1, -1, 1, 32 if format == "int8" else 16)
    heads = data.shape[1]
    q, k, _, _ = Shape(1, heads, heads, 1, 1, 128).arrays(dtype)
    v = ua.Quantized(format, data, *(np.full((1, heads, 1, 2), x, dtype) for x in (scale, -3 * scale)))
    out = run_attention(target, q, quantized(k, format), v, kv_lengths=int32([1])).out
    np.testing.assert_array_equal(out.astype(FLOAT64), oracle.dequantize(v))


@pytest.mark.parametrize("view", ["prefix", "slice-of-fused", "misaligned", "every-other"])
@pytest.mark.parametrize("format", [None, "int8"])
def test_strides(target, format, view):
    q, k, v = arrays(DECODE, format=format)
    k, v, table = paged(k, v, 16, lengths := lengths_of(DECODE))
    k, v = (each_array(VIEWS[view], x) for x in (k, v))
    check_attention(target, q, k, v, block_table=table, kv_lengths=lengths, causal=True)


def test_packed_sequences_that_are_quantized(target):
    q, k, v = arrays(PREFILL, format="int8")
    q_lengths, kv_lengths = (70, 9), (150, 31)
    given = packed(q, q_lengths), packed(k, kv_lengths), packed(v, kv_lengths)
    check_attention(target, *given, None, running_sums(q_lengths), running_sums(kv_lengths), causal=True)


@pytest.mark.parametrize("shape", [SPECULATE, PREFILL], ids=["speculate", "prefill"])
def test_with_every_option(target, shape):
    options = option_values(OPTIONS[:-1], shape, FLOAT16)
    check_paged(target, *arrays(shape, FLOAT16, "int8"), 10, options.pop("kv_lengths"), **options)


@pytest.mark.parametrize("shape", [SPECULATE, PREFILL], ids=["speculate", "prefill"])
def test_with_functions(target, shape):
    score_mod = Reading(lambda score, b, h, i, j, x: score + x[j], normal(FLOAT32, shape.keys)[0])
    options = {"score_mod": score_mod, "mask": lambda b, h, i, j: (j // 70 + b) % 2 == 0}
    check_paged(target, *arrays(shape), 10, lengths_of(shape), **options)


# quantize


def check_quantize(target, x, *settings):
    found, expected = target.call(ua.quantize, x, *settings), oracle.quantize(x, *settings)
    assert found.format == expected.format
    assert found.data.itemsize == expected.data.itemsize
    assert_same_bits((found.data.view(expected.data.dtype), *found[2:]), expected[1:])


@pytest.mark.parametrize(
    ("dtype", "format", "group_size"),
    [
        pytest.param(BFLOAT16, "int8", 64, marks=pytest.mark.every_library),
        pytest.param(BFLOAT16, "fp8", 64, marks=pytest.mark.every_library),
        (FLOAT16, "int4", 32),
        (FLOAT32, "int4", 128),
        (FLOAT32, "int8", 32),
        (FLOAT32, "fp8", 64),
        (FLOAT64, "int8", 32),
    ],
    ids=str,
)
def test_quantize(target, dtype, format, group_size):
    check_quantize(target, hard_rows(dtype).reshape(2, 4, 5, 128), format, group_size)


@pytest.mark.parametrize("view", ["odd-row-pitch", "transposed", "misaligned"])
@pytest.mark.parametrize(("format", "dim"), [("int8", 192), ("fp8", 37), ("fp8", 576)])
def test_quantize_any_strides_and_width(target, format, dim, view):
    check_quantize(target, VIEWS[view](hard_rows(BFLOAT16, dim)), format, 64)


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_quantize_hides_no_nan_or_infinity(target, format):
    x = hard_rows(BFLOAT16)[20:24]
    x[0, 3], x[1, 40], x[2, 63] = np.nan, np.inf, -np.inf
    scales = target.call(ua.quantize, x, format).scales.astype(FLOAT32)
    assert np.isnan(scales[:3, 0]).all()
    assert np.isnan(scales).sum() == 3


@pytest.mark.every_library
@pytest.mark.parametrize("format", FORMATS)
def test_dequantize(target, format):
    x = quantized(hard_rows(FLOAT32), format)
    if format == "fp8":
        x.data[:2] = np.arange(256).reshape(2, 128)
    found = target.get(ua.dequantize(each_array(target.put, x)))
    assert found.dtype == FLOAT32
    expected = oracle.dequantize(x)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    found, expected = np.nan_to_num(found), np.nan_to_num(expected)
    assert (abs(found - expected) <= 2**-22 * abs(expected).max(-1, keepdims=True)).all()


# invariant

TOKENS = 300


@pytest.mark.parametrize(
    ("dtype", "format", "head_dim", "gain", "options"),
    [
        pytest.param(BFLOAT16, None, 128, 1, {}, marks=pytest.mark.every_path, id="bfloat16"),
        pytest.param(FLOAT32, None, 36, 3, {}, id="float32"),
        pytest.param(FLOAT16, "int8", 64, 1, {"window": (90, 0), "softcap": 9.0, "sinks": [1.0, 2.0]}, id="options"),
    ],
)
def test_invariant(target, dtype, format, head_dim, gain, options):
    q, k, v = arrays(Shape(2, 2, 1, TOKENS, TOKENS, head_dim), dtype, format)
    q = (q * gain).astype(dtype)
    options = {**options, "causal": True, "invariant": True}
    trained = check_attention(target, q, k, v, **options)

    def check(found, b, rows):
        assert_same_bits(found[:2], (trained.out[b, :, rows], trained.lse[b, :, rows]))

    # Decoded and prefilled in chunks, alone.
    for start, stop in [(0, 1), (40, 41), (256, 257), (299, 300), (127, 131), (0, 77), (201, 290)]:
        cache = [each_array(lambda part, stop=stop: part[1:, :, :stop], x) for x in (k, v)]
        check(run_attention(target, q[1:, :, start:stop], *cache, **options), slice(1, 2), slice(start, stop))

    # From pages, beside a sequence of another length.
    lengths = int32([270, 66])
    k_pages, v_pages, table = paged(k, v, 16, lengths)
    cache = {"block_table": table, "kv_lengths": lengths}
    last = np.stack([q[b, :, n - 1 : n] for b, n in enumerate(lengths)])
    out, lse = run_attention(target, last, k_pages, v_pages, **cache, **options)[:2]
    for b, n in enumerate(lengths):
        check((out[b], lse[b]), b, slice(n - 1, n))

    # Packed: a chunk and a token from pages, and whole sequences.
    chunks = np.concatenate([q[0, :, 200:270], q[1, :, 65:66]], 1).swapaxes(0, 1)
    given = chunks, tokens_first(k_pages), tokens_first(v_pages), None, int32([0, 70, 71]), None
    out, lse = run_attention(target, *given, **cache, **options)[:2]
    check((out[:70].swapaxes(0, 1), lse[:, :70]), 0, slice(200, 270))
    check((out[70:].swapaxes(0, 1), lse[:, 70:]), 1, slice(65, 66))
    sums = running_sums([37, 280])
    out, lse = run_attention(target, *[packed(x, [37, 280]) for x in (q, k, v)], None, sums, sums, **options)[:2]
    check((out[37:].swapaxes(0, 1), lse[:, 37:]), 1, slice(280))


def test_invariant_has_gradients(target):
    check_attention(target, *PREFILL.arrays(BFLOAT16), causal=True, invariant=True)
