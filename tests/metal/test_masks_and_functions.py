"""What is particular to Metal in sparse masks and score functions. The conformance suite has their meaning."""

import math

import mlx.core as mx
import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.checks import GRADIENT, assert_close, assert_same_bits, check_attention, run_attention
from tests.conformance.inputs import FLOAT16, FLOAT32, OPTIONS, Reading, Shape, int32, normal, one_head, option_values
from unified_attn.backends import metal
from unified_attn.backends.metal import shader
from unified_attn.backends.metal.gpu import Gpu
from unified_attn.plans import prepared

from .attention_counts import work_of
from .helpers import gpu_named, piece_flops, standin_only

(TABLE,) = normal(FLOAT32, (2, 101), seed=1)
RELATIVE = Reading(lambda score, b, h, i, j, table: score + table[h, i - j + 50], TABLE)


def chosen(keep, shape, block_size):
    return ua.block_mask(mx.array(keep), shape.queries, shape.keys, block_size=block_size)


@standin_only
@pytest.mark.parametrize(
    ("keep", "tiles"),
    [
        (lambda b, h, i, j: i // 64 == j // 64, 16),
        (lambda b, h, i, j: i // 32 == j // 32, 8),
        (lambda b, h, i, j: i < 0, 0),
    ],
    ids=["blocks", "bits", "nothing"],
)
def test_hidden_tiles_are_neither_read_nor_multiplied(keep, tiles):
    arrays = one_head(256, 256).arrays(FLOAT16)
    full, sparse = work_of(*arrays), work_of(*arrays, mask=ua.block_mask(keep, 256, 256))
    for kernel, streamed in [("forward", "in_k"), ("dq", "in_k"), ("dkv", "in_q")]:
        assert 64 * sparse[kernel].multiplies == tiles * full[kernel].multiplies
        assert 64 * sparse[kernel].bytes_read[streamed] == tiles * full[kernel].bytes_read[streamed]


@standin_only
@pytest.mark.parametrize(("queries", "keys", "kernels"), [(32, 4096, ["forward", "dq"]), (4096, 32, ["dkv"])])
def test_hidden_tiles_are_not_visited(queries, keys, kernels):
    """Each SIMD group reads an entry once, and its threads again only for the tiles that they visit."""
    shape = one_head(queries, keys)
    keep = (np.arange(128) == 77).reshape(queries // 32, keys // 32)
    with gpu_named("Apple M3"):  # whose tiles are all 32 x 32
        work = work_of(*shape.arrays(FLOAT16), mask=chosen(keep, shape, 32))
    for kernel in kernels:
        simdgroups = work[kernel].threads // 32
        assert work[kernel].bytes_read["in_mask_blocks"] <= 4 * simdgroups * (128 + 2 * 32)


@standin_only
def test_decoding_reads_only_the_chosen_blocks():
    shape = Shape(2, 4, 1, 1, 2048)
    q, k, v, _ = shape.arrays(FLOAT16)
    keep = np.random.default_rng(0).random((2, 1, 1, 32)) < 0.2
    reads = work_of(q, k, v, mask=chosen(keep, shape, (16, 64)))["forward"].bytes_read
    assert reads["in_k"] == reads["in_v"] == keep.mean() * k.nbytes


@pytest.mark.parametrize(
    "shape", [Shape(2, 3, 1, 3, 700), Shape(2, 3, 1, 50, 700), Shape(1, 2, 1, 20, 200, 580, 7)], ids=str
)
def test_tiles_that_straddle_blocks_and_kv_splits(metal_target, shape):
    """The window makes tiles start at odd keys, and a tile's rows have several heads and blocks of queries."""
    blocks = shape.batch, shape.heads, math.ceil(shape.queries / 16), math.ceil(shape.keys / 16)
    keep = np.random.default_rng(0).random(blocks) < 0.07
    mask = ua.block_mask(metal_target.put(keep), shape.queries, shape.keys, block_size=16)
    check_attention(metal_target, *shape.arrays(FLOAT16), mask=mask, window=(601, 0))


@pytest.mark.parametrize("metal_target", ["metal-mlx"], indirect=True)
def test_large_float32_scores_under_a_function(metal_target):
    q, k, v, dout = Shape(1, 2, 1, 20, 70, 256).arrays(FLOAT32)
    halved = Reading(lambda score, b, h, i, j, table: table[h, j] - score / 64, TABLE)
    check_attention(metal_target, 64 * q, k, v, dout, score_mod=halved)


@pytest.mark.parametrize("packed", [False, True])
def test_gradients_of_tables_have_the_same_bits_in_pieces(metal_target, packed):
    arrays = Shape(1, 2, 1, 70, 50).arrays(FLOAT16)
    if packed:
        arrays = [x[0].swapaxes(0, 1) for x in arrays] + [int32([0, 3, 41, 70]), int32([0, 20, 25, 50])]
    whole = check_attention(metal_target, *arrays, score_mod=RELATIVE)
    with piece_flops(1):
        assert_same_bits(run_attention(metal_target, *arrays, score_mod=RELATIVE), whole)


def test_a_compiled_step_takes_new_tables_and_blocks():
    shape = Shape(1, 2, 1, 70, 50)
    q, k, v, dout = shape.arrays(FLOAT16)

    @mx.compile
    def dtable(table, keep):
        def attend(table):
            mask = ua.block_mask(keep, shape.queries, shape.keys, block_size=16)
            return ua.attention(*map(mx.array, (q, k, v)), mask=mask, score_mod=Reading(RELATIVE.function, table))

        return mx.vjp(attend, [table], [mx.array(dout)])[1][0]

    for seed in (0, 1):
        keep, (table,) = np.random.default_rng(seed).random((5, 4)) < 0.6, normal(FLOAT32, TABLE.shape, seed=seed)
        options = {"mask": keep.repeat(16, 0).repeat(16, 1)[:70, :50], "score_mod": Reading(RELATIVE.function, table)}
        (expected,) = run_attention(None, q, k, v, dout, **options).dcaptured
        assert_close(np.array(dtable(mx.array(table), mx.array(keep))), expected, GRADIENT[FLOAT16])


def test_the_memory_for_a_tables_gradient_does_not_follow_the_scores():
    def bytes_beside_the_rows(tokens):
        x, lse = np.broadcast_to(np.zeros((), FLOAT16), (1, 2, tokens, 64)), np.zeros((1, 2, tokens), FLOAT32)
        call = prepared(ua.attention_backward, x, x, x, x, x, lse, score_mod=RELATIVE.on(np.asarray), backend="cpu")
        return metal.choose(call.problem, Gpu()).workspace_bytes - 2 * lse.nbytes

    assert (bytes_beside_the_rows(256), bytes_beside_the_rows(65536)) == (44 * TABLE.size, 88 * TABLE.size)


def test_more_arrays_than_metal_has_buffers_are_refused(metal_target):
    shape = Shape(2, 2, 1, 9, 9)
    q, k, v, dout = shape.arrays(FLOAT16)
    many = Reading(lambda score, b, h, i, j, *xs: score + sum(x[h, j] for x in xs), *(TABLE + n for n in range(8)))
    options = option_values(OPTIONS, shape, FLOAT16)
    with pytest.raises(ua.UnsupportedError, match="buffers and Metal has 31: let score_mod read fewer"):
        metal_target.call(ua.attention_backward, dout, q, k, v, dout, options["dlse"], score_mod=many, **options)


def exact_sums(terms):
    """Of each row, whose terms are added by as many threads, in halves that are joined afterwards."""
    header = shader._expand("core/exact_sum.h", set()) + "\n"
    add = "uint3 at = thread_position_in_grid; ua::ExactSum::add(sums + 11 * at.y, x[at.y * x_shape[1] + at.x]);"
    join = "uint i = thread_position_in_grid.y; ua::ExactSum::add_sums(a + 11 * i, b + 11 * i, sums + 11 * i);"
    rows = len(terms)

    def launch(source, inputs, threads, outputs, **options):
        kernel = mx.fast.metal_kernel(f"sum{len(inputs)}", list(inputs), list(outputs), source, header)
        shapes, dtypes = zip(*outputs.values(), strict=True)
        grid = {"grid": (threads, rows, 1), "threadgroup": (min(threads, 64), 1, 1)}
        return kernel(inputs=list(inputs.values()), output_shapes=shapes, output_dtypes=dtypes, **grid, **options)

    sums = {"sums": ((rows, 11), mx.uint32)}
    a, b = (launch(add, {"x": mx.array(x)}, x.shape[1], sums, init_value=0)[0] for x in np.split(terms, 2, axis=1))
    source = f"{join} y[i] = ua::ExactSum::rounded(sums + 11 * i);"
    return np.array(launch(source, {"a": a, "b": b}, 1, sums | {"y": ((rows,), mx.float32)})[1])


def test_exact_sums_are_exact():
    rng = np.random.default_rng(0)
    wide = (rng.standard_normal((40, 127)) * 2.0 ** rng.integers(-90, 120, (40, 127))).astype(FLOAT32)
    left = (rng.standard_normal((40, 2)) * 2.0 ** rng.integers(-90, 120, (40, 1))).astype(FLOAT32)
    cancelling = rng.permuted(np.concatenate([wide, -wide, left], axis=1), axis=1)
    terms = np.concatenate([cancelling, *normal(FLOAT32, (8, 256)), np.full((1, 256), -(2.0**-21), FLOAT32)])
    np.testing.assert_allclose(exact_sums(terms), [math.fsum(row) for row in terms], rtol=2**-23)


def test_exact_sums_keep_what_is_not_finite():
    terms = np.zeros((6, 8), FLOAT32)
    terms[:, [0, -1]] = [(np.inf, 1), (1, -np.inf), (np.inf, -np.inf), (np.nan, np.inf), (3e38, 3e38), (1, -1)]
    np.testing.assert_array_equal(exact_sums(terms), [np.inf, -np.inf, np.nan, np.nan, np.inf, 0])
