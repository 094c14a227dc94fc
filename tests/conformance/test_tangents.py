"""The tangents of attention and of its backward pass, and the slopes' gradient, on every backend."""

import numpy as np
import pytest

import unified_attn as ua
from unified_attn import oracle
from unified_attn.ops.attention_op import ATTENTION_TANGENT, BACKWARD_TANGENT

from .checks import GRADIENT, assert_close, assert_same_bits
from .inputs import (
    BFLOAT16,
    DECODING,
    DTYPES,
    FLOAT16,
    FLOAT32,
    OPTIONS,
    SHORT,
    SMALL,
    VARLEN_OPTIONS,
    VIEWS,
    Reading,
    Shape,
    int32,
    normal,
    one_head,
    option_values,
)
from .tangents import MOVING, check_tangents, random_tangents, run_tangents

pytestmark = pytest.mark.one_in(7)


@pytest.mark.every_path
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(target, dtype):
    check_tangents(target, *SMALL.arrays(dtype))


@pytest.mark.parametrize(
    "shape",
    [
        SHORT,
        DECODING,
        one_head(1, 1),
        one_head(70, 90, 128),
        one_head(33, 70, 20, 72),
        one_head(19, 40, 256),
        one_head(9, 21, 1024, 520),
    ],
    ids=str,
)
def test_shapes(target, shape):
    check_tangents(target, *shape.arrays(FLOAT16), causal=True)


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option(target, name):
    check_tangents(target, *SMALL.arrays(BFLOAT16), **option_values([name], SMALL, BFLOAT16))


@pytest.mark.every_library
@pytest.mark.every_path
@pytest.mark.parametrize("dtype", [pytest.param(BFLOAT16, marks=pytest.mark.cuda_stand_in), FLOAT32], ids=str)
def test_all_options_and_a_repeat(target, dtype):
    arrays, options = SMALL.arrays(dtype), option_values(OPTIONS, SMALL, dtype)
    first, second = (tuple(check_tangents(target, *arrays, **options).values()) for _ in range(2))
    assert_same_bits(first, second)


@pytest.mark.parametrize("moving", MOVING)
def test_one_tangent_alone(target, moving):
    q, k, v, dout = SHORT.arrays(FLOAT16)
    options = option_values(["bias", "alibi_slopes", "sinks"], SHORT, FLOAT16)
    check_tangents(target, q, k, v, dout, tangents=random_tangents(q, k, v, options, [moving]), **options)


@pytest.mark.parametrize("shape", [(), (131,), (67, 1), (2, 1, 1, 131), (2, 2, 67, 131)], ids=str)
def test_a_broadcast_bias(target, shape):
    options = option_values(["sinks"], SMALL, FLOAT16)
    check_tangents(target, *SMALL.arrays(FLOAT16), bias=normal(FLOAT32, shape)[0], **options)


def test_a_bias_that_repeats_along_some_batch_axes(target):
    q, k, v, dout, bias = normal(FLOAT16, *[(2, 3, 2, 20, 16)] * 4, (2, 1, 2, 20, 20))
    check_tangents(target, q, k, v, dout, bias=bias, mask=normal(FLOAT32, (3, 1, 20, 20))[0] > -1)


@pytest.mark.parametrize("names", [[], VARLEN_OPTIONS], ids=["plain", "options"])
@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_packed_sequences(target, dtype, names):
    """One is empty, one has no keys, and the last tokens belong to none."""
    sums, shape = (int32([0, 70, 70, 75, 108]), int32([0, 90, 95, 95, 140])), Shape(4, 4, 2, 33, 45)
    q, k, v, dout = normal(dtype, (111, 4, 64), (143, 2, 64), (143, 2, 64), (111, 4, 64))
    options = option_values(names, shape, dtype)
    if names:
        options["dlse"] = normal(FLOAT32, (4, 111))[0]
        options["alibi_slopes"] = options["alibi_slopes"] * np.arange(1, 5, dtype=FLOAT32)[:, None]
    check_tangents(target, q, k, v, dout, *sums, **options)


def curved(score, b, h, i, j, table):
    return np.where((i + j) % 7 == 0, -np.inf, np.sin(score) * table[h, j] + score * score / 8)


@pytest.mark.parametrize("dtype", [pytest.param(FLOAT16, marks=pytest.mark.cuda_stand_in), FLOAT32], ids=str)
def test_a_block_mask_and_a_score_function(target, dtype):
    options = option_values(["softcap", "bias", "alibi_slopes"], SMALL, dtype)
    options["mask"] = lambda b, h, i, j: (j // 64 != 1) & (j % 5 != i % 3)
    check_tangents(target, *SMALL.arrays(dtype), score_mod=Reading(curved, *normal(FLOAT32, (2, 131))), **options)


def learned(score, b, h, i, j, table, gain):
    bent = np.sin(score * gain[h]) * table[h, abs(i - j) // 4] + gain[0] * table[0, j % 3] ** 2
    return np.where((i + j) % 7 == 0, -np.inf, score + bent)


@pytest.mark.every_path
@pytest.mark.parametrize(
    ("dtype", "moving"),
    [
        pytest.param(FLOAT16, ("q", "k", "v", "captured_0", "captured_1"), marks=pytest.mark.cuda_stand_in),
        (FLOAT32, ("captured_1",)),
        (BFLOAT16, ("q",)),
    ],
    ids=str,
)
def test_arrays_that_a_score_function_reads(target, dtype, moving):
    """Against differences of the oracle. The function reads `gain` first."""
    q, k, v, dout = Shape(2, 2, 1, 37, 70, 40).arrays(dtype)
    table, gain, ttable, tgain = normal(FLOAT32, *[(2, 18), (2,)] * 2, seed=7)
    arrays = {"q": q, "k": k, "v": v, "captured_0": gain, "captured_1": table}
    tangents = random_tangents(q, k, v, {}) | {"captured_0": tgain, "captured_1": ttable}
    tangents, options = {name: tangents[name] for name in moving}, {"softcap": 5.0, "causal": True}

    def results(step):
        moved = (x.astype(float) + step * tangents.get(name, np.zeros(())).astype(float) for name, x in arrays.items())
        q, k, v, gain, table = moved
        out, lse = oracle.attention(q, k, v, score_mod=Reading(learned, table, gain), return_lse=True, **options)
        found = oracle.attention_backward(dout, q, k, v, out, lse, score_mod=Reading(learned, table, gain), **options)
        return out, lse, *found[:3], *found.dcaptured

    names = "tout", "tlse", "tdq", "tdk", "tdv", "tdcaptured_0", "tdcaptured_1"
    expected = {name: (x - y) / 2e-6 for name, x, y in zip(names, results(1e-6), results(-1e-6), strict=True)}
    for op, count in ((ATTENTION_TANGENT, 2), (BACKWARD_TANGENT, 7)):
        score_mod = Reading(learned, table, gain)
        found = run_tangents(target, op, q, k, v, dout, tangents, score_mod=score_mod, captured_grad=(0, 1), **options)
        assert tuple(found) == names[:count]
        for name, x in found.items():
            assert_close(x, expected[name], 2 * GRADIENT[dtype], name)


@pytest.mark.parametrize("view", ["transposed", "outer-axes-swapped", "misaligned", "slice-of-fused", "reversed"])
def test_strides(target, view):
    arrays = Shape(2, 2, 1, 20, 37).arrays(FLOAT16)
    tangents = {name: VIEWS[view](x) for name, x in random_tangents(*arrays[:3], {}).items()}
    check_tangents(target, *map(VIEWS[view], arrays), tangents=tangents)


def test_nothing_past_the_lengths_is_read(target):
    q, k, v, dout = SMALL.arrays(FLOAT16)
    tangents = random_tangents(q, k, v, {})
    for x in (q, dout, tangents["q"]):
        x[0, :, 40:] = np.nan
    for x in (k, v, tangents["k"], tangents["v"]):
        x[1, :, 70:] = np.nan
    lengths = {"q_lengths": int32([40, 67]), "kv_lengths": int32([131, 70])}
    found = check_tangents(target, q, k, v, dout, tangents=tangents, **lengths)
    assert not any(found[name][0, :, 40:].any() for name in ("tout", "tlse", "tdq"))
    assert not any(found[name][1, :, 70:].any() for name in ("tdk", "tdv"))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("kind", ["sharp", "shared-tangent", "left-padding", "blind-rows"])
def test_hard_inputs(target, kind, dtype):
    q, k, v, dout = SMALL.arrays(dtype)
    tangents, options = random_tangents(q, k, v, {}), {}
    if kind == "sharp":
        q = (q * 8).astype(dtype)
    elif kind == "shared-tangent":  # which moves all of a row's logits alike, and so no weight
        tangents["k"] = (tangents["k"] + 4 * normal(dtype, 64)[0]).astype(dtype)
    elif kind == "left-padding":  # the first rows see only keys whose bias absorbs their scores
        hidden = np.arange(131) > np.arange(67)[:, None] + 64
        options["bias"] = np.where(hidden | (np.arange(131) < 80), -1e30, 0).astype(FLOAT32)
    else:
        options = {"causal": True, "q_offset": -30}
    check_tangents(target, q, k, v, dout, tangents=tangents, **options)


@pytest.mark.every_path
@pytest.mark.cuda_stand_in
@pytest.mark.parametrize("kind", ["logits", "gradients"])
def test_float16_holds_the_results_but_not_the_tangents_on_the_way(target, kind):
    q, k, v, dout = Shape(1, 2, 1, 40, 150, 40).arrays(FLOAT16)
    options = {"bias": np.zeros((40, 150), FLOAT32)} if kind == "logits" else {}
    tangents = random_tangents(q, k, v, options)
    if kind == "logits":
        tangents["bias"][::2] *= 2**19
        v, dout = v / 2**5, dout / 2**4
    else:
        tangents["v"] *= 2**12
        q, k, dout = q / 2**6, k / 2**6, dout * np.float16(2**10)
    found = check_tangents(target, q, k, v, dout, tangents=tangents, **options)
    assert all(np.isfinite(x).all() for x in found.values())


@pytest.mark.parametrize("keys", [0, 20])
def test_a_sink_of_minus_infinity_moves_nothing(target, keys):
    options = {"sinks": np.array([-np.inf, 1], FLOAT32), "q_lengths": int32([9, 4]), "causal": True, "q_offset": -2}
    check_tangents(target, *Shape(2, 2, 1, 9, keys).arrays(FLOAT16), **options)


@pytest.mark.parametrize("shape", [Shape(2, 2, 1, 3, 0, 8), Shape(2, 2, 1, 0, 3, 8), Shape(0, 2, 1, 3, 3, 8)], ids=str)
def test_empty_arrays(target, shape):
    options = option_values(["bias", "alibi_slopes", "sinks", "dlse"], shape, FLOAT32)
    check_tangents(target, *shape.arrays(FLOAT32), **options)


@pytest.mark.every_library
@pytest.mark.parametrize("options", [{}, {"layout": "bthd", "return_lse": True}, {"num_heads": 2}], ids=str)
def test_attention_jvp(target, options):
    shape = (3, 21, 32) if "num_heads" in options else (3, 4, 4, 16)
    q, k, v, tq, tv = normal(FLOAT32, *[shape] * 5)
    found = target.call(ua.attention_jvp, [q, k, v], [tq, None, tv], causal=True, **options)
    expected = oracle.attention_jvp((q, k, v), (tq, None, tv), causal=True, **options)
    if "return_lse" in options:
        found, expected = (sum(pairs, ()) for pairs in (found, expected))
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, 2 * GRADIENT[FLOAT32])
