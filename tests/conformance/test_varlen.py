"""Packed sequences, and the merging of attention over parts of the keys."""

import numpy as np
import pytest

import unified_attn as ua
from unified_attn import oracle

from .checks import FORWARD, assert_close, assert_same_bits, check_attention, run_attention
from .inputs import BFLOAT16, DTYPES, FLOAT16, FLOAT32, VARLEN_OPTIONS, VIEWS, Shape, int32, normal, option_values

every_path = pytest.mark.every_path


def pack(q_lengths, kv_lengths, dtype=FLOAT16, head_dim=64, spare=0):
    """q, k, v, dout and both cu_seqlens, with `spare` tokens of NaN after the last sequence."""
    shape = Shape(1, 2, 1, sum(q_lengths) + spare, sum(kv_lengths) + spare, head_dim)
    arrays = [x[0].swapaxes(0, 1).copy() for x in shape.arrays(dtype)]
    for x in arrays:
        x[len(x) - spare :] = np.nan
    return (*arrays, int32(np.cumsum([0, *q_lengths])), int32(np.cumsum([0, *kv_lengths])))


def every_option(arrays):
    q, starts = arrays[0], arrays[-1]
    options = option_values(VARLEN_OPTIONS, Shape(len(starts) - 1, 2, 1, len(q), 60, q.shape[-1]), q.dtype)
    return {**options, "dlse": options["dlse"][0]}


@every_path
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(
    ("q_lengths", "kv_lengths"),
    [
        pytest.param([129, 1, 64, 7], [129, 1, 64, 7], id="self", marks=pytest.mark.every_library),
        pytest.param([3, 140, 65], [193, 17, 128], id="cross"),
        pytest.param([0, 5, 0, 70, 9, 0], [4, 0, 0, 131, 0, 6], id="empty-sequences"),
        pytest.param([1, 1, 1], [200, 3, 65], id="decoding"),
        pytest.param([1, 2, 3, 0, 5] * 8, [2, 2, 7, 1, 4] * 8, id="many"),
    ],
)
def test_lengths(target, q_lengths, kv_lengths, causal):
    check_attention(target, *pack(q_lengths, kv_lengths), causal=causal)


@every_path
@pytest.mark.parametrize(("dtype", "head_dim"), [(FLOAT16, 64), (BFLOAT16, 128), (FLOAT32, 64)], ids=str)
def test_every_option(target, dtype, head_dim):
    arrays = pack([70, 0, 131, 9], [50, 8, 140, 0], dtype, head_dim)
    check_attention(target, *arrays, **every_option(arrays))


@every_path
def test_a_repeat_gives_the_same_bits(target):
    arrays = pack([70, 131], [50, 140])
    assert_same_bits(*(run_attention(target, *arrays, **every_option(arrays)) for _ in range(2)))


@every_path
@pytest.mark.parametrize(("lengths", "spare"), [([3, 5], 2), ([130, 20], 140), ([0], 3)], ids=str)
def test_tokens_past_the_last_sequence_give_zeros(target, lengths, spare):
    result = check_attention(target, *pack(lengths, lengths, spare=spare))
    assert not any(x[-spare:].any() for x in (result.out, result.dq, result.dk, result.dv))


@every_path
def test_tokens_past_the_last_sequence_have_no_sink(target):
    q, k, v, _, *sums = pack([3, 5], [3, 5], spare=2)
    result = check_attention(target, q, k, v, None, *sums, sinks=[1.0, 2.0])
    assert (result.lse[:, -2:] == -np.inf).all()


@every_path
def test_nan_in_one_sequence_leaves_its_neighbours_alone(target):
    arrays = pack([70, 9, 70], [70, 9, 70])
    clean = run_attention(target, *arrays)
    for x in arrays[:4]:
        x[70:79] = np.nan
    dirty, others = run_attention(target, *arrays), np.r_[:70, 79:149]
    for name in ("out", "dq", "dk", "dv"):
        assert_same_bits(getattr(dirty, name)[others], getattr(clean, name)[others])


@every_path
@pytest.mark.parametrize("view", ["slice-of-fused", "outer-axes-swapped", "misaligned"])
def test_strides(target, view):
    *arrays, q_starts, k_starts = pack([20, 9], [131, 9])
    check_attention(target, *map(VIEWS[view], arrays), q_starts, k_starts)


@pytest.mark.parametrize("spell", [list, lambda starts: np.array(starts, np.int64)], ids=["list", "int64"])
def test_cu_seqlens_in_any_spelling(target, spell):
    *arrays, q_starts, k_starts = pack([20, 9], [131, 9])
    respelled = run_attention(target, *arrays, spell(q_starts.tolist()), spell(k_starts.tolist()))
    assert_same_bits(respelled, run_attention(target, *arrays, q_starts, k_starts))


@every_path
@pytest.mark.every_library
@pytest.mark.parametrize("last", [[20, 2**31 - 1], [20, -(2**31)], [2**31 - 1, 25], [-5, 29]], ids=str)
def test_cu_seqlens_out_of_range_on_a_device_stay_inside_the_arrays(target, last):
    """Every array lies within a buffer of NaN, and the first sequence, which is sound, keeps its result."""
    *arrays, starts, _ = pack([10, 10, 9], [10, 10, 9])
    arrays = [VIEWS["prefix"](x.swapaxes(0, 1)).swapaxes(0, 1) for x in arrays]
    wild = int32([0, 10, *last])
    if target.reads_values:
        with pytest.raises(ValueError, match="cu_seqlens"):
            run_attention(target, *arrays, wild, wild)
        return
    result = run_attention(target, *arrays, wild, wild)
    assert np.isfinite(result.out[:10]).all()
    if min(last) > 0:  # otherwise the last sequence, or the zeros behind it, start over the first
        assert_close(result.out[:10], run_attention(None, *arrays, starts, starts).out[:10], FORWARD[FLOAT16])


def check_merge(target, outs, lses, **options):
    out, lse = target.call(ua.merge_attention, outs, lses, **options)
    expected_out, expected_lse = oracle.merge_attention(outs, lses, **options)
    assert (out.dtype, lse.dtype) == (outs[0].dtype, lses[0].dtype)
    assert_close(out, expected_out, FORWARD[out.dtype], "out")
    assert_close(lse, expected_lse, FORWARD[lse.dtype], "lse")
    return out, lse


@pytest.mark.every_library
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_merge_dtypes(target, dtype):
    lses = normal(np.promote_types(dtype, FLOAT32), *[(2, 3, 37)] * 2, seed=1)
    check_merge(target, normal(dtype, *[(2, 3, 37, 64)] * 2), lses)


@pytest.mark.parametrize("parts", [1, 3, 17])
@pytest.mark.parametrize(
    ("layout", "out_shape", "lse_shape"),
    [
        ("bhtd", (2, 2, 3, 5, 33), (2, 2, 3, 5)),
        ("bthd", (2, 5, 3, 20), (2, 3, 5)),
        ("bthd", (7, 3, 1), (3, 7)),
        ("bhtd", (2, 3, 0, 8), (2, 3, 0)),
    ],
    ids=["bhtd", "bthd", "packed-sequences", "empty"],
)
def test_merge_shapes(target, parts, layout, out_shape, lse_shape):
    outs, lses = normal(FLOAT32, *[out_shape] * parts), normal(FLOAT32, *[lse_shape] * parts, seed=1)
    check_merge(target, outs, lses, layout=layout)


def test_merge_strides(target):
    outs, lses = normal(FLOAT16, *[(2, 3, 5, 16)] * 3), normal(FLOAT32, *[(2, 3, 5)] * 3, seed=1)
    views = [VIEWS[name] for name in ("transposed", "misaligned", "prefix")]
    check_merge(target, *([view(x) for view, x in zip(views, arrays, strict=True)] for arrays in (outs, lses)))


def test_merge_with_empty_and_distant_parts(target):
    lses = [np.array([[-np.inf, -np.inf, 1000, -1e30]], FLOAT32), np.array([[-np.inf, 3, -1000, 5]], FLOAT32)]
    out, lse = check_merge(target, normal(FLOAT32, (1, 4, 8), (1, 4, 8)), lses)
    assert not out[0, 0].any() and lse[0, 0] == -np.inf


def test_merging_the_halves_of_causal_attention_gives_the_whole(target):
    q, k, v, _ = Shape(1, 2, 1, 150, 150).arrays(FLOAT32)
    halves = [
        run_attention(target, q, k[:, :, start : start + 75], v[:, :, start : start + 75], causal=True, q_offset=-start)
        for start in (0, 75)
    ]
    merged = target.call(ua.merge_attention, [half.out for half in halves], [half.lse for half in halves])
    for actual, expected in zip(merged, oracle.attention(q, k, v, causal=True, return_lse=True), strict=True):
        assert_close(actual, expected, FORWARD[FLOAT32])
