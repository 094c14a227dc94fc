"""Rows whose bias is huge and finite at every key, as a padded row's is under a mask that transformers makes.

The right result is the plain formula's, with logits in the accumulator type. There a bias of -1e9 absorbs the scores,
so the row's weights are uniform. It also absorbs the log of the row's sum in `lse`, which the backward pass must find
again.
"""

import ml_dtypes
import numpy as np
import pytest

import unified_attn as ua

from .checks import FORWARD, GRADIENT, assert_close, relative_error, run_attention, size_of_sink_terms
from .inputs import BFLOAT16, DECODING, FLOAT16, FLOAT32, FLOAT64, SHORT, SMALL, Shape, option_values

pytestmark = [pytest.mark.every_path, pytest.mark.one_in(5)]

RESULTS = ("out", "dq", "dk", "dv", "dbias")
LONG = SMALL._replace(batch=1)
FAMILIES = [
    pytest.param(Shape(1, 2, 1, 131, 150), id="long"),
    pytest.param(Shape(1, 4, 4, 256, 1160), id="shared-keys", marks=pytest.mark.large),
    pytest.param(Shape(1, 1, 1, 128, 8192), id="many-shared-keys", marks=pytest.mark.large),
    pytest.param(Shape(1, 2, 2, 20, 600), id="few-queries"),
    pytest.param(DECODING._replace(batch=1), id="decoding"),
    pytest.param(SHORT, id="short"),
    pytest.param(Shape(1, 2, 1, 67, 70, 256), id="d256"),
    pytest.param(Shape(1, 2, 1, 19, 40, 320), id="d320"),
]
each_kind_of_kernel = pytest.mark.parametrize(
    "shape", [LONG, DECODING._replace(batch=1), SHORT], ids=["long", "decoding", "short"]
)


def lowest(dtype):
    return float(ml_dtypes.finfo(dtype).min)


def filled_bias(shape, fill, dtype):
    """`fill` at every key of each third row, and at the first quarter of the keys of the other rows."""
    bias = np.zeros((shape.queries, shape.keys), dtype)
    bias[::3] = bias[:, : shape.keys // 4] = fill
    return bias


def left_padding_bias(tokens, pads, fill, dtype):
    """Causal, with the first `pads` keys hidden. That leaves the first `pads` rows with `fill` at every key."""
    i, j = np.ogrid[:tokens, :tokens]
    return np.where((j > i) | (j < pads), fill, 0).astype(dtype)[None, None]


def plain_formula(q, k, v, dout, *, bias, **options):
    """The oracle, given the bias that takes its exact scores to the logits as the accumulator type rounds them."""
    if q.dtype == FLOAT64:
        return run_attention(None, q, k, v, dout, bias=bias, **options)
    keys = np.repeat(k.astype(FLOAT64), q.shape[1] // k.shape[1], axis=1)
    scores = q.astype(FLOAT64) @ keys.swapaxes(-1, -2) * q.shape[-1] ** -0.5
    if softcap := options.get("softcap"):
        scores = softcap * np.tanh(scores / softcap)
    logits = scores.astype(FLOAT32) + bias.astype(FLOAT32)
    result = run_attention(None, q, k, v, dout, bias=logits - scores, **options)
    padded = (1,) * (4 - bias.ndim) + bias.shape
    shared = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return result._replace(dbias=result.dbias.sum(shared).reshape(bias.shape))


def tolerance(name, dtype):
    return (FORWARD if name == "out" else GRADIENT)[dtype]


def check_against_the_plain_formula(target, q, k, v, dout, **options):
    actual, expected = run_attention(target, q, k, v, dout, **options), plain_formula(q, k, v, dout, **options)
    for name in RESULTS:
        assert_close(getattr(actual, name), getattr(expected, name), tolerance(name, q.dtype), name)
    np.testing.assert_allclose(actual.lse, expected.lse, rtol=FORWARD[actual.lse.dtype], atol=FORWARD[q.dtype])
    if expected.dsinks is not None:
        terms = size_of_sink_terms(expected, dout, options["sinks"], heads_last=False)
        assert_close(actual.dsinks, expected.dsinks, GRADIENT[q.dtype], "dsinks", terms)
    return actual


@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "fill"),
    [
        *[(FLOAT16, FLOAT32, fill) for fill in (lowest(FLOAT32), -1e9, -1e30, 1e9)],
        *[(dtype, dtype, fill) for dtype in (BFLOAT16, FLOAT32) for fill in (lowest(dtype), -1e9, -1e30, 1e9)],
        (BFLOAT16, FLOAT32, lowest(FLOAT32)),
        (FLOAT32, FLOAT32, -lowest(FLOAT32)),
        (FLOAT64, FLOAT64, lowest(FLOAT64)),
        (FLOAT64, FLOAT64, -1e30),
    ],
    ids=str,
)
def test_a_bias_that_absorbs_the_scores(target, dtype, bias_dtype, fill):
    q, k, v, dout = LONG.arrays(dtype)
    out = check_against_the_plain_formula(target, q, k, v, dout, bias=filled_bias(LONG, fill, bias_dtype)).out
    mean = v.astype(FLOAT64).mean(-2, keepdims=True)
    assert_close(out[:, :, ::3], np.broadcast_to(mean, out[:, :, ::3].shape), FORWARD[dtype], "the mean of v")


@pytest.mark.parametrize("shape", FAMILIES)
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("fill", ["lowest", -1e9])
def test_each_family_of_kernels(target, shape, dtype, fill):
    bias = filled_bias(shape, lowest(dtype) if fill == "lowest" else fill, dtype)
    check_against_the_plain_formula(target, *shape.arrays(dtype), bias=bias)


@each_kind_of_kernel
@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "fill"),
    [
        (FLOAT16, FLOAT16, lowest(FLOAT16)),
        (FLOAT16, FLOAT16, -1e4),
        (BFLOAT16, BFLOAT16, -1e6),
        (BFLOAT16, FLOAT32, -1e7),
        (FLOAT32, FLOAT32, -1e4),
        (FLOAT32, FLOAT32, -1e6),
        (FLOAT64, FLOAT64, -1e9),
        (FLOAT64, FLOAT64, 1e9),
    ],
    ids=str,
)
def test_a_bias_that_rounds_the_scores(target, shape, dtype, bias_dtype, fill):
    """Each way to round such logits gives another result, so the bound is twice the plain formula's own error."""
    arrays, bias = shape.arrays(dtype), filled_bias(shape, fill, bias_dtype)
    actual, plain = run_attention(target, *arrays, bias=bias), plain_formula(*arrays, bias=bias)
    exact = run_attention(None, *arrays, bias=bias.astype(FLOAT64) - bias.astype(FLOAT64).max(-1, keepdims=True))
    for name in RESULTS:
        bound = max(2 * relative_error(getattr(plain, name), getattr(exact, name)), tolerance(name, dtype))
        assert_close(getattr(actual, name), getattr(exact, name), bound, name)


@each_kind_of_kernel
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize(
    "names",
    [["sinks"], ["softcap", "dropout"], ["causal"], ["sinks", "softcap", "dropout", "causal", "kv_lengths", "dlse"]],
    ids="+".join,
)
def test_beside_other_options(target, shape, dtype, names):
    options, bias = option_values(names, shape, dtype), filled_bias(shape, -1e9, dtype)
    if "sinks" in options:
        options["sinks"][::2] = bias[0, 0]  # these share a filled row with its keys; the others take all of it
    check_against_the_plain_formula(target, *shape.arrays(dtype), bias=bias, **options)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_a_padding_bias_for_each_sequence_beside_causal(target, dtype):
    shape = Shape(3, 2, 1, 70, 70)
    bias = np.where(np.arange(shape.keys) < np.array([0, 37, 70])[:, None, None, None], lowest(dtype), 0)
    check_against_the_plain_formula(target, *shape.arrays(dtype), bias=bias.astype(dtype), causal=True)


@pytest.mark.parametrize(
    ("shape", "pads"),
    [(Shape(1, 2, 2, 96, 96), 37), pytest.param(Shape(1, 8, 8, 1024, 1024), 100, marks=pytest.mark.large)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("fill", ["lowest", -1e9, -1e30])
@pytest.mark.parametrize("pads_with_dout", ["all", "last"])
def test_left_padding(target, shape, pads, dtype, fill, pads_with_dout):
    """With shifted labels the last pad predicts the first token, so it alone among the pads has a gradient."""
    q, k, v, dout = shape.arrays(dtype)
    if pads_with_dout == "last":
        dout[:, :, : pads - 1] = 0
    bias = left_padding_bias(shape.keys, pads, lowest(dtype) if fill == "lowest" else fill, dtype)
    check_against_the_plain_formula(target, q, k, v, dout, bias=bias)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_attention_weights(target, dtype):
    q, k, _, _ = LONG.arrays(dtype)
    weights = target.call(ua.attention_weights, q, k, bias=filled_bias(LONG, -1e9, dtype))[:, :, ::3]
    assert_close(weights, np.full(weights.shape, 1 / LONG.keys), FORWARD[dtype])


@each_kind_of_kernel
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("fills", [(-1e30, 0), (-1e30, -1e9), (0, 1e9), (-2048, -2048)], ids=str)
def test_backward_over_half_of_the_keys_with_the_lse_of_all(target, shape, dtype, fills):
    """As ring attention calls it. The weights of one half must not be scaled to add up to 1."""
    q, k, v, dout = shape.arrays(dtype)
    halves = np.s_[: shape.keys // 2], np.s_[shape.keys // 2 :]
    bias = np.zeros((shape.queries, shape.keys), dtype)
    for half, fill in zip(halves, fills, strict=True):
        bias[::3, half] = fill
    out, lse = run_attention(target, q, k, v, bias=bias)[:2]
    first, second = (
        target.call(ua.attention_backward, dout, q, k[:, :, half], v[:, :, half], out, lse, bias=bias[:, half])
        for half in halves
    )
    expected = plain_formula(q, k, v, dout, bias=bias)
    # Where both halves have weight, neither can tell how lse was rounded.
    bound = max(GRADIENT[dtype], 2.0**-24 * abs(fills[0]) if fills[0] == fills[1] else 0)
    assert_close(first.dq.astype(FLOAT64) + second.dq.astype(FLOAT64), expected.dq, bound, "dq")
    assert_close(np.concatenate([first.dk, second.dk], -2), expected.dk, bound, "dk")
    assert_close(np.concatenate([first.dv, second.dv], -2), expected.dv, bound, "dv")
