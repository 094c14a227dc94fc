"""Paged and quantized caches on Metal: what their kernels read, what they allocate, and their limits."""

import mlx.core as mx
import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.caches import each_array, paged, quantized
from tests.conformance.checks import assert_same_bits, check_attention
from tests.conformance.inputs import FLOAT16, FLOAT32, OPTIONS, Shape, int32, option_values
from tests.metal_standin import dispatch
from unified_attn.backends import metal
from unified_attn.backends.metal.attention.decode import for_any_nearby_length
from unified_attn.backends.metal.gpu import Gpu
from unified_attn.plans import prepared

from .helpers import piece_flops, standin_only

FORMATS = ["int8", "int4", "fp8"]


def stored(x, kv_format, array=mx.array):
    return each_array(array, quantized(x, kv_format, 64))


def in_pages(x, page_size):
    """The pages of a [B, Hkv, T, D] array, last first, and their table."""
    batch, heads, _, dim = x.shape
    pages = x.reshape(batch, heads, -1, page_size, dim).swapaxes(1, 2).reshape(-1, heads, page_size, dim)
    return pages[::-1].copy(), int32(np.arange(len(pages))[::-1].reshape(batch, -1))


def buffers_of(name, cache):
    parts = {name: cache.data, f"{name}_scales": cache.scales, f"{name}_biases": cache.biases}
    return {f"in_{buffer}": x.nbytes for buffer, x in parts.items() if x is not None}


def reads_of(*arrays, **options):
    with dispatch.counted() as launches:
        mx.eval(ua.attention(*arrays, **options))
    (forward,) = (work for work in launches if "attention_forward" in work.name)
    return forward.bytes_read


def problem_of(*arrays, **options):
    return prepared(ua.attention, *arrays, **options, backend="cpu").problem


@standin_only
@pytest.mark.parametrize(
    ("kv_format", "group", "queries", "page_size"),
    [("int8", 4, 1, None), ("int4", 8, 1, 16), ("int4", 8, 4, None), ("fp8", 4, 2, 3)],
)
def test_a_quantized_cache_is_read_once_for_its_group_of_heads(kv_format, group, queries, page_size):
    """The 8 threads that copy a token each read the scale and the bias of their elements."""
    q, k, v, _ = Shape(2, 2 * group, 2, queries, 288, 128).arrays(FLOAT16)
    options = {}
    if page_size:
        (k, table), (v, _) = in_pages(k, page_size), in_pages(v, page_size)
        options["block_table"] = mx.array(table)
    k, v = stored(k, kv_format), stored(v, kv_format)
    reads = reads_of(mx.array(q), k, v, causal=True, **options)
    sizes, threads_of_a_scale = buffers_of("k", k) | buffers_of("v", v), 8 if kv_format == "fp8" else 4
    assert {name: reads[name] / size for name, size in sizes.items()} == {
        name: 1 if name in ("in_k", "in_v") else threads_of_a_scale for name in sizes
    }


@standin_only
@pytest.mark.parametrize(("kv_format", "page_size"), [("int8", None), ("int4", 16), ("fp8", 3)])
def test_decoding_allocates_nothing_of_the_size_of_a_cache(kv_format, page_size):
    """The cache is the prefix of a longer one, as mlx-lm's is."""
    q, k, v, _ = Shape(1, 4, 1, 1, 1536, 128).arrays(FLOAT16)
    options = {}
    if page_size:
        (k, table), (v, _) = in_pages(k, page_size), in_pages(v, page_size)
        options["block_table"] = mx.array(table)

    def prefix(x):
        view = mx.array(np.concatenate([x, x], axis=2))[:, :, : x.shape[2]]
        mx.eval(view)
        return view

    q, k, v = mx.array(q), stored(k, kv_format, prefix), stored(v, kv_format, prefix)
    mx.eval(ua.attention(q, k, v, **options))
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(ua.attention(q, k, v, **options))
    splits = 4 * 4 * 1536 // 128 * (128 + 2)
    assert 0 < mx.get_peak_memory() - before - splits < k.scales.nbytes


def test_the_workspace_of_a_long_cache_is_bounded():
    q, k, v, _ = Shape(1, 32, 8, 1, 1, 128).arrays(FLOAT16)

    def repeated(x):
        return np.broadcast_to(x, (1, 8, 2**17, x.shape[3]))

    plan = metal.choose(problem_of(q, stored(k, "int4", repeated), stored(v, "int4", repeated)), Gpu())
    assert plan.workspace_bytes == 4 * 32 * (64 * (128 + 2) + 1)


@standin_only
def test_only_the_pages_of_the_window_are_read():
    q, k, v, _ = Shape(1, 4, 1, 1, 288, 128).arrays(FLOAT16)
    (k, table), (v, _) = in_pages(k, 16), in_pages(v, 16)
    k, v = stored(k, "int4"), stored(v, "int4")
    options = {"block_table": mx.array(table), "window": (40, 0)}
    assert reads_of(mx.array(q), k, v, **options)["in_k"] == 41 * 128 // 2


@pytest.mark.parametrize("kv_format", FORMATS)
def test_a_growing_quantized_cache_keeps_its_plan(kv_format):
    def planned(keys):
        q, k, v, _ = Shape(1, 4, 1, 1, keys, 128).arrays(FLOAT16)
        return for_any_nearby_length(problem_of(q, stored(k, kv_format, np.array), stored(v, kv_format, np.array)))

    assert planned(129) == planned(256) != planned(257)


def test_a_kept_plan_reads_each_length_of_a_growing_cache(metal_target):
    q, k, v, _ = Shape(1, 4, 1, 1, 130, 128).arrays(FLOAT16)
    for keys in (1, 2, 127, 130):
        check_attention(metal_target, q, *(quantized(x[:, :, :keys], "fp8") for x in (k, v)))


@pytest.mark.parametrize("kv_format", ["int4", "fp8"])
def test_quantized_pages_on_the_plain_path(metal_target, kv_format):
    """Scores are large enough to be summed again."""
    q, k, v, _ = Shape(2, 2, 1, 3, 40, 288, 32).arrays(FLOAT32)
    k, v, table = paged(quantized(k, kv_format, 32), quantized(v, kv_format, 32), 3, lengths := int32([40, 7]))
    check_attention(metal_target, 5 * q, k, v, block_table=table, kv_lengths=lengths, causal=True)


def test_pieces_cut_through_packed_queries_over_quantized_pages(metal_target):
    q, k, v, _ = Shape(3, 4, 2, 15, 60).arrays(FLOAT16)
    (k, table), (v, _) = in_pages(k, 5), in_pages(v, 5)
    k, v = (stored(x.swapaxes(1, 2), "int4", metal_target.put) for x in (k, v))
    arrays = q.swapaxes(1, 2).reshape(45, 4, 64), k, v, int32([0, 1, 38, 43]), None
    options = {"block_table": table, "kv_lengths": int32([60, 41, 7]), "causal": True, "return_lse": True}
    whole = metal_target.call(ua.varlen_attention, *arrays, **options)
    with piece_flops(1):
        assert_same_bits(metal_target.call(ua.varlen_attention, *arrays, **options), whole)


def test_a_cache_is_more_work_for_the_watchdog():
    q, k, _, _ = Shape(64, 8, 8, 1, 16, 128).arrays(FLOAT16)

    def pieces(cache, **options):
        return len(metal.choose(problem_of(q, cache, cache, **options), Gpu(piece_flops=2**32)).steps[0].pieces)

    table = np.zeros((64, 2**10), np.int32)
    dense = pieces(np.broadcast_to(k[:, :, :1], (64, 8, 2**14, 128)))
    assert dense < pieces(k, block_table=table) < pieces(stored(k, "int4", np.array), block_table=table)


def test_every_option_fits_in_the_buffers_beside_quantized_pages():
    shape = Shape(2, 4, 2, 1, 160)
    q, k, v, _ = shape.arrays(FLOAT16)
    (k, table), (v, _) = in_pages(k, 16), in_pages(v, 16)
    arrays = q, stored(k, "int4", np.array), stored(v, "int4", np.array)
    options = option_values(OPTIONS[:-1], shape, FLOAT16) | {"block_table": table, "window": (150, 0)}
    assert metal.choose(problem_of(*arrays, **options), Gpu()).steps[0].shader.buffer_count == 28

    tables = [np.full(4, i, np.float32) for i in range(4)]

    def four_tables(score, b, h, i, j):
        return score + sum(ua.capture(x)[h] for x in tables)

    with pytest.raises(ua.UnsupportedError, match="32 buffers"):
        metal.choose(problem_of(*arrays, **options, score_mod=four_tables), Gpu())


def test_a_call_without_a_cache_has_none_of_its_text():
    q, k, v, _ = Shape(2, 4, 2, 1, 32).arrays(FLOAT16)
    without, with_pages = (
        metal.choose(problem_of(q, k, v, **options), Gpu()).steps[0].shader.header
        for options in ({}, {"block_table": int32([[0], [1]])})
    )
    assert "block_table" in with_pages
    assert "block_table" not in without


@standin_only
@pytest.mark.parametrize("kv_format", FORMATS)
def test_quantize_is_one_kernel_that_reads_its_input_once(kv_format):
    x = mx.array(Shape(1, 3, 1, 37, 1, 192).arrays(FLOAT16)[0])
    result = ua.quantize(x, kv_format)
    with dispatch.counted() as launches:
        mx.eval(result.data, result.scales)
    assert [work.bytes_read["in_x"] for work in launches] == [x.nbytes]
