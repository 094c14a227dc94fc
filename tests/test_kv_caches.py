"""Paged and quantized caches above the backends: spellings, mistakes, plans and memory."""

import tracemalloc

import numpy as np
import pytest

import unified_attn as ua
from unified_attn import oracle

from .conformance.caches import each_array, paged, quantized, tokens_first
from .conformance.checks import assert_close, assert_same_bits
from .conformance.inputs import FLOAT16, FLOAT32, Shape, normal

Q, K, V, _ = Shape(6, 4, 2, 3, 20, 64, 32).arrays(FLOAT32)
LENGTHS = [20, 3, 9, 20, 0, 11]
every_format = pytest.mark.parametrize("format", [None, "int8", "int4", "fp8"])


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("UNIFIED_ATTN_BACKEND", "cpu")


def both(q, k, v, **options):
    out = ua.attention(q, k, v, **options)
    assert_close(out, oracle.attention(q, k, v, **options), 2e-6)
    return out


@every_format
def test_spellings_of_pages(format):
    k, v = quantized(K, format), quantized(V, format)
    expected = both(Q, k, v, kv_lengths=LENGTHS)
    k, v, table = paged(k, v, 8, LENGTHS)
    for given in (table, table.tolist(), table.astype(np.int64) + (table == 2**31 - 1) * 2**40):
        assert_same_bits(both(Q, k, v, block_table=given, kv_lengths=LENGTHS), expected)
    for given in (table, table.reshape(2, 3, -1)):
        out = both(Q.reshape(2, 3, 4, 3, 64), k, v, block_table=given, kv_lengths=LENGTHS)
        assert_same_bits(out.reshape(expected.shape), expected)
    assert_same_bits(both(Q[0], k, v, block_table=table[0], kv_lengths=[20]), expected[0])


@pytest.mark.parametrize("format", [None, "int4", "fp8"])
@pytest.mark.parametrize("is_paged", [False, True])
def test_heads_in_the_last_axis(format, is_paged):
    q, k, v = (tokens_first(x).reshape(6, x.shape[2], -1) for x in (Q, K, V))
    table = np.arange(12).reshape(6, 2) % 6 if is_paged else None
    both(q, quantized(k, format), quantized(v, format), num_heads=4, block_table=table)


@pytest.mark.parametrize("scales", [0.01, 1, np.full((3, 1, 1, 1), 0.01), np.linspace(0.001, 0.01, 20)[:, None]])
def test_spellings_of_fp8_scales(scales):
    k, v = (ua.quantize(x.reshape(2, 3, *x.shape[1:]), "fp8")._replace(scales=scales) for x in (K, V))
    both(Q.reshape(2, 3, 4, 3, 64) / 100, k, v)
    assert_close(ua.dequantize(k), oracle.dequantize(k), 2e-7)


def test_scales_of_other_dtypes_are_widened():
    both(Q, quantized(K.astype(FLOAT16), "int8"), quantized(V, "int8"))


def test_a_page_number_does_not_wrap_around():
    found = ua.attention(Q[:1], K, V, block_table=[[2**32 + 1]])
    assert_same_bits(found, ua.attention(Q[:1], K[-1:], V[-1:]))


@every_format
def test_nothing_to_attend_to(format):
    k, v = quantized(K, format), quantized(V, format)
    no_pages = [each_array(lambda part: part[:0], x) for x in (k, v)]
    for cache, table in [((k, v), np.zeros((6, 0), int)), (no_pages, np.zeros((6, 2), int))]:
        assert_same_bits(ua.attention(Q, *cache, block_table=table), np.zeros((6, 4, 3, 32), FLOAT32))
    if format:
        assert ua.dequantize(ua.quantize(K[:, :, :0], format)).shape == (6, 2, 0, 64)


@pytest.mark.parametrize(("format", "error"), [("int8", 0.007), ("int4", 0.1), ("fp8", 0.03)])
def test_there_and_back(format, error):
    x = ua.quantize(K.astype(FLOAT16), format)
    assert x.shape == K.shape
    assert ua.dequantize(x).dtype == (FLOAT32 if format == "fp8" else FLOAT16)
    assert_close(ua.dequantize(x, "float64"), oracle.dequantize(x), 1e-15)
    assert_close(ua.dequantize(x), K, error)


def test_plans():
    k, v, table = paged(ua.quantize(K, "fp8"), ua.quantize(V, "fp8"), 4)
    plan = ua.plan(ua.attention, Q, k, v, block_table=table)
    assert_same_bits(plan(Q, k, v), ua.attention(Q, k, v, block_table=table))
    with pytest.raises(TypeError, match="k must have the planned dtype, fp8, got int8"):
        plan(Q, ua.quantize(K), v)
    packed = Q[:, :, 0], tokens_first(k), tokens_first(v), np.arange(7), None
    plan = ua.plan(ua.varlen_attention, *packed, block_table=table)
    assert_same_bits(plan(*packed), ua.varlen_attention(*packed, block_table=table))
    assert_same_bits(ua.plan(ua.quantize, K, "int4", 32)(K)[1:], ua.quantize(K, "int4", 32)[1:])


@every_format
@pytest.mark.parametrize("invariant", [False, True])
def test_no_copy_of_a_cache_is_made(format, invariant):
    q, k = normal(FLOAT32, (1, 2, 1, 64), (2048, 1, 16, 64))
    cache, table = quantized(k, format), np.arange(2048, dtype=np.int32)[None, ::-1]
    tracemalloc.start()
    try:
        ua.attention(q, cache, cache, block_table=table, invariant=invariant)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < k.size // 3  # less than the cache takes at 4 bits


def test_mistakes_are_named():
    k8, v8, k_fp8, v_fp8 = (quantized(x, format) for format in ("int8", "fp8") for x in (K, V))
    table, sums, tokens = np.zeros((6, 1), int), np.arange(7), Q[:, :, 0]
    out, lse = ua.attention(Q, K, V, return_lse=True)
    wide = ua.quantize(np.zeros((1, 2, 128), FLOAT32), "int8", 128)

    def attend(k=K, v=V, **options):
        return lambda: ua.attention(Q, k, v, **options)

    def packed(cu_seqlens_k, **options):
        return lambda: ua.varlen_attention(tokens, tokens_first(K), tokens_first(V), sums, cu_seqlens_k, **options)

    for words, error, call in [
        ("block_table must hold integers", TypeError, attend(block_table=table * 1.0)),
        ("a row for each of 6", ValueError, attend(block_table=table[:5])),
        ("a row for each of 6", ValueError, attend(block_table=3)),
        (r"k must be \[pages, Hkv, page_size, D\]", ValueError, attend(K[0], V[0], block_table=table)),
        ("v must match k", ValueError, attend(K, V[:5], block_table=table)),
        ("kv_lengths must be between 0 and 20", ValueError, attend(block_table=table, kv_lengths=[21] * 6)),
        ("must stand for at most", ValueError, attend(block_table=np.broadcast_to(0, (6, 2**26)))),
        ("cu_seqlens_k must be None", ValueError, packed(sums, block_table=table)),
        ("cu_seqlens_k must be a list", TypeError, packed(None)),
        ("'kv_lengths'", TypeError, packed(sums, kv_lengths=LENGTHS)),
        ("same format.*'int8' and None", ua.UnsupportedError, attend(k8, V)),
        ("same format.*None and 'int8'", ua.UnsupportedError, attend(K, v8)),
        ("same format", ua.UnsupportedError, attend(k8, v_fp8)),
        ("format of k and v must be one of", ValueError, attend(k8._replace(format="q8"), v8._replace(format="q8"))),
        ("k.data must have dtype uint32", TypeError, attend(k8._replace(data=K), v8)),
        ("k.data must be a numpy array", TypeError, attend(k8._replace(data=None), v8)),
        ("v.scales must have an entry", ValueError, attend(k8, v8._replace(scales=v8.scales[:1]))),
        ("v.scales must be an array", TypeError, attend(k8, v8._replace(scales=None))),
        ("k.biases must have the shape", ValueError, attend(k8._replace(biases=None), v8)),
        ("k.biases must be None", ValueError, attend(k_fp8._replace(biases=k_fp8.scales), v_fp8)),
        ("k.scales must broadcast", ValueError, attend(k_fp8._replace(scales=K), v_fp8)),
        ("k must have the head dim of q", ValueError, attend(v8, v8)),
        ("within one head", ValueError, lambda: ua.attention(np.zeros((1, 1, 128)), wide, wide, num_heads=2)),
        ("invariant must be True or False", TypeError, attend(invariant="yes")),
        ("no derivative", ua.UnsupportedError, lambda: ua.attention_backward(out, Q, k8, v8, out, lse)),
        (
            "no derivative",
            ua.UnsupportedError,
            lambda: ua.attention_backward(out, Q, K, V, out, lse, block_table=table),
        ),
        ("attention_weights takes no", ua.UnsupportedError, lambda: ua.attention_weights(Q, k8)),
        ("format must be one of", ValueError, lambda: ua.quantize(K, "int3")),
        ("group_size must be 32", ValueError, lambda: ua.quantize(K, "int8", 16)),
        ("multiple of group_size", ValueError, lambda: ua.quantize(V)),
        ("x must have dtype", TypeError, lambda: ua.quantize(table)),
        ("at least one axis", ValueError, lambda: ua.quantize(1.0)),
        ("must be a Quantized", TypeError, lambda: ua.dequantize(K)),
        ("quantized.biases must have", ValueError, lambda: ua.dequantize(k8._replace(biases=None))),
    ]:
        with pytest.raises(error, match=words):
            call()
