"""Calls that reach each family of kernels and each way of sharing out work. Without a GPU these run on the stand-in."""

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance import targets
from tests.conformance.caches import packed, paged, quantized, running_sums, tokens_first
from tests.conformance.checks import GRADIENT, assert_close, assert_same_bits, check_attention, run_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, FLOAT32, OPTIONS, Shape, int32, normal, option_values

pytestmark = pytest.mark.one_in(7)

TURING, MMA, HOPPER, PLAIN = "cuda-turing", "cuda-mma", "cuda-cupy", "cuda-plain"


def kernels_of(target, q, k, v, dout, *cu_seqlens, **options):
    prefix = "varlen_" * bool(cu_seqlens)
    out, lse = run_attention(None, q, k, v, None, *cu_seqlens, **options)[:2]
    passes = {"attention": (q, k, v), "attention_backward": (dout, q, k, v, out.astype(q.dtype), lse.astype(FLOAT32))}
    return [
        ua.plan(getattr(ua, prefix + name), *map(target.put, (*arrays, *cu_seqlens)), backend="cuda", **options).kernel
        for name, arrays in passes.items()
    ]


def check(name, arrays, expected, **options):
    """`expected` has a word from the name of each pass's kernel."""
    with targets.opened(name, may_stand_in=True) as target:
        forward, backward = kernels_of(target, *arrays, **options)
        if name == HOPPER and "hopper" in expected[1] and "hopper" not in backward:
            pytest.skip("this GPU is not a Hopper")
        assert expected[0] in forward and expected[1] in backward, (forward, backward)
        first = check_attention(target, *arrays, **options)
        assert_same_bits(run_attention(target, *arrays, **options), first)


@pytest.mark.parametrize(
    ("shape", "dtype", "kernels"),
    [
        (Shape(1, 2, 1, 200, 300), FLOAT16, ("mma 128x64", "mma 64x64")),
        (Shape(1, 2, 1, 100, 150, 128), FLOAT16, ("mma 64x32", "mma 32x64")),
        (Shape(1, 2, 1, 100, 150, 256), FLOAT16, ("mma 64x32", "mma 16x32")),
        (Shape(1, 2, 1, 100, 150), FLOAT32, ("mma-split", "mma-split")),
        (Shape(1, 2, 1, 100, 150, 128), FLOAT32, ("mma-split", "mma-split")),
        (Shape(1, 8, 2, 1, 2100, 128), FLOAT16, ("decode", "")),
        (Shape(3, 2, 2, 30, 30, 16), FLOAT16, ("short", "short")),
        (Shape(1, 2, 1, 70, 90), BFLOAT16, ("plain", "plain")),
    ],
    ids=str,
)
def test_turing(shape, dtype, kernels):
    check(TURING, shape.arrays(dtype), kernels, causal=True)


@pytest.mark.parametrize("name", [HOPPER, MMA])
@pytest.mark.parametrize(
    "shape",
    [Shape(1, 1, 1, 150, 200, 512), Shape(2, 128, 1, 1, 600, 576, 512), Shape(1, 4, 2, 3, 300, 320, 72)],
    ids=["vae", "latent", "odd"],
)
def test_wide_heads(name, shape):
    check(name, shape.arrays(BFLOAT16), ("wide", "mma"), causal=True)


@pytest.mark.parametrize("name", [HOPPER, MMA])
def test_splits_of_wide_heads_are_merged_where_the_values_are_padded(name):
    with targets.opened(name, may_stand_in=True) as target:
        check_attention(target, *Shape(1, 8, 1, 1, 600, 328).arrays(FLOAT16)[:3])


@pytest.mark.parametrize("name", [HOPPER, MMA])
def test_wide_heads_decode_to_the_same_bits_in_any_batch(name):
    q, k, v, _ = Shape(40, 2, 1, 1, 1100, 264).arrays(BFLOAT16)
    lengths = int32([1050] + [3] * 39)
    with targets.opened(name, may_stand_in=True) as target:
        many = run_attention(target, q, k, v, kv_lengths=lengths)
        assert_same_bits(check_attention(target, q[:1], k[:1, :, :1050], v[:1, :, :1050]).out, many.out[:1])


def test_wide_heads_with_every_option():
    shape = Shape(2, 4, 2, 70, 300, 320)
    with targets.opened(HOPPER, may_stand_in=True) as target:
        check_attention(target, *shape.arrays(FLOAT16), **option_values(OPTIONS, shape, FLOAT16))


@pytest.mark.parametrize(
    ("shape", "options", "kernel"),
    [
        (Shape(1, 8, 1, 300, 300), {"causal": True}, "queries split in 18"),
        (
            Shape(2, 12, 1, 330, 200, 256),
            {"kv_lengths": int32([200, 77]), "q_lengths": int32([9, 330]), "bias": normal(FLOAT16, (200,))[0]},
            "queries split",
        ),
        (Shape(1, 1, 1, 130, 6000), {}, "keys split in 32"),
        (Shape(1, 71, 1, 130, 130), {"causal": True}, "queries split in 32"),
    ],
    ids=["few-kv-heads", "three-kernels", "few-queries", "one-kv-head"],
)
def test_hoppers_backward_pass_is_split_where_tiles_are_few(shape, options, kernel):
    with targets.opened(HOPPER, may_stand_in=True) as target:
        if "hopper" not in kernels_of(target, *shape.arrays(FLOAT16))[1]:
            pytest.skip("this GPU is not a Hopper")
    check(HOPPER, shape.arrays(FLOAT16), ("", kernel), **options)


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "kernel"),
    [
        ([1, 1, 0, 21, 1, 1], [1700, 3, 40, 600, 0, 530], 64, "decode"),
        ([9, 1, 70, 0, 12, 30], [9, 5, 70, 2, 12, 30], 32, "short"),
        ([1, 40, 2], [700, 90, 0], 320, "wide"),
    ],
)
def test_packed_sequences(queries, keys, dim, kernel):
    """The arrays have three more tokens than the sequences."""
    sums = [int32(np.cumsum([0, *lengths])) for lengths in (queries, keys)]
    q_shape, kv_shape = (sum(queries) + 3, 6, dim), (sum(keys) + 3, 2, dim)
    arrays = normal(FLOAT16, q_shape, kv_shape, kv_shape, q_shape)
    check(HOPPER, [*arrays, *sums], (kernel, ""), causal=True, sinks=np.linspace(-1, 1, 6, dtype=FLOAT32))


@pytest.mark.parametrize(
    ("shape", "format", "kernel"),
    [
        (Shape(2, 8, 2, 1, 1300, 128), None, "decode"),
        (Shape(2, 8, 2, 1, 1300, 128), "int4", "decode"),
        (Shape(2, 4, 2, 100, 300), "fp8", "decode unsplit"),
        (Shape(2, 2, 1, 300, 400), None, "hopper out 128x128"),
        (Shape(2, 2, 1, 300, 400), "int8", "gathered"),
        (Shape(2, 16, 1, 1, 600, 576, 512), "int8", "wide"),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_packed", [False, True], ids=["padded", "packed"])
def test_caches(shape, format, kernel, is_packed):
    q, k, v, _ = shape.arrays(BFLOAT16)
    lengths, q_lengths = int32([shape.keys - 5, shape.keys // 2]), [shape.queries, max(shape.queries - 9, 1)]
    k, v, table = paged(quantized(k, format, 64), quantized(v, format, 64), 16, lengths)
    arrays, sums = (q, k, v), ()
    if is_packed:
        arrays, sums = (packed(q, q_lengths), tokens_first(k), tokens_first(v)), (running_sums(q_lengths), None)
    options = {"block_table": table, "kv_lengths": lengths, "causal": True}
    with targets.opened(HOPPER, may_stand_in=True) as target:
        check_attention(target, *arrays, None, *sums, **options)
        op, found = ua.varlen_attention if is_packed else ua.attention, []
        target.call(
            lambda *args, **kwargs: found.append(ua.plan(op, *args, **kwargs).kernel), *arrays, *sums, **options
        )
        assert kernel in found[0]


def test_a_head_that_f16x2_cannot_hold_has_exact_zeros_where_one_key_takes_all_the_weight():
    q, k, v, dout = Shape(1, 2, 2, 130, 200, 64).arrays(FLOAT32)
    k[0, 1, ::8] *= 1e9
    with targets.opened(HOPPER, may_stand_in=True) as target:
        result = run_attention(target, q, k, v, dout)
    assert result.dq[0, 0].any() and not result.dq[0, 1].any()


def test_under_a_padding_bias_a_row_of_one_key_adds_no_error_in_f16x2():
    """That row has no `dq`, and the other, which is spread over all keys, a small one."""
    bias = np.full((2, 1100), np.finfo(FLOAT32).min)
    bias[1, -1] = 0
    arrays = Shape(1, 4, 4, 2, 1100, 128).arrays(FLOAT32)
    with targets.opened("cuda-turing", may_stand_in=True) as target:
        actual, expected = (run_attention(side, *arrays, bias=bias) for side in (target, None))
    assert_close(actual.dq, expected.dq, GRADIENT[FLOAT32])
    assert_close(actual.dk, expected.dk, GRADIENT[FLOAT32])
