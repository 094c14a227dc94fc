"""Softmax, RoPE, MSE and merging on finite inputs at either end of their dtype's range.

Inputs and results stay clear of subnormal numbers, which Apple GPUs flush to zero.
"""

import ml_dtypes
import numpy as np
import pytest

import unified_attn as ua
from unified_attn import oracle

from .checks import FORWARD, GRADIENT, assert_close
from .inputs import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, normal

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
both_ends = pytest.mark.parametrize("end", ["huge", "tiny"])


def largest(dtype):
    return float(ml_dtypes.finfo(dtype).max)


def gain_at(end, dtype):
    """A power of two just below the largest number, or a significand's width above the smallest normal one."""
    info = ml_dtypes.finfo(dtype)
    return 2.0 ** (info.maxexp - 3 if end == "huge" else info.minexp + (11 if dtype == FLOAT16 else 24))


def scaled(gain, dtype, shape, seed=0):
    """Of either sign, and from `gain` to twice that."""
    rng = np.random.default_rng(seed)
    return (rng.choice([-gain, gain], shape) * rng.uniform(1, 2, shape)).astype(dtype)


def assert_close_at(gain, actual, expected, tolerance, name="result"):
    """The norms are taken at unit size, where float64 can square the elements."""
    assert_close(actual.astype(FLOAT64) / gain, expected / gain, tolerance, name)


@every_dtype
@pytest.mark.parametrize(("shape", "axis"), [((4, 7), 1), ((4, 4097), 1), ((4, 20011), 1), ((300, 4), 0)], ids=str)
def test_softmax_of_lines_at_each_end(target, dtype, shape, axis):
    x = np.empty(shape, dtype)
    lines = np.moveaxis(x, axis, 1)
    lines[0] = scaled(gain_at("tiny", dtype), dtype, shape[axis])
    lines[1] = scaled(gain_at("huge", dtype), dtype, shape[axis])
    lines[2], lines[2, -3:] = -largest(dtype), [0, 1, 2]
    lines[3], lines[3, :-2] = -largest(dtype), -np.inf
    y, expected = (np.moveaxis(y, axis, 1) for y in (target.call(ua.softmax, x, axis), oracle.softmax(x, axis)))
    for line in range(4):
        assert_close(y[line], expected[line], FORWARD[dtype], f"line {line}")


@every_dtype
@both_ends
@pytest.mark.parametrize(("shape", "axis"), [((3, 7), 1), ((3, 20011), 1), ((300, 3), 0)], ids=str)
def test_softmax_backward(target, dtype, end, shape, axis):
    gain = gain_at(end, dtype)
    y, dy = oracle.softmax(8 * normal(FLOAT64, shape)[0], axis).astype(dtype), scaled(gain, dtype, shape)
    y[y < 2.0**-10] = 0
    dx = target.call(ua.softmax_backward, dy, y, axis)
    assert_close_at(gain, dx, oracle.softmax_backward(dy, y, axis), GRADIENT[dtype])


@every_dtype
@both_ends
@pytest.mark.parametrize("interleaved", [True, False], ids=["interleaved", "halves"])
def test_rope(target, dtype, end, interleaved):
    gain = gain_at(end, dtype)
    x, options = scaled(gain, dtype, (2, 19, 64)), {"interleaved": interleaved, "offset": 1000}
    for name in ("rope", "rope_backward"):
        actual, expected = target.call(getattr(ua, name), x, **options), getattr(oracle, name)(x, **options)
        assert_close_at(gain, actual, expected, FORWARD[dtype], name)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
@both_ends
def test_rope_with_tables_at_the_other_end(target, dtype, end):
    gain = 2.0 ** (13 if dtype == FLOAT16 else 120) if end == "huge" else 2.0 ** (-13 if dtype == FLOAT16 else -120)
    x, (cos, sin) = scaled(gain, dtype, (2, 19, 64)), scaled(1 / gain, dtype, (2, 19, 32), seed=1)
    assert_close(target.call(ua.rope, x, cos=cos, sin=sin), oracle.rope(x, cos=cos, sin=sin), FORWARD[dtype])


def test_rope_with_frequencies_of_any_size(target):
    freqs = (np.geomspace(1e-37, 1e15, 32) * (-1) ** np.arange(32)).astype(FLOAT32)
    (x,), options = normal(FLOAT32, (2, 19, 64)), {"freqs": freqs, "offset": 10**7}
    assert_close(target.call(ua.rope, x, **options), oracle.rope(x, **options), FORWARD[FLOAT32])


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("gain", [2.0**58, 2.0**-56], ids=["huge", "tiny"])
@pytest.mark.parametrize("count", [5000, 100_003])
def test_a_mean_of_squares_that_is_in_range(target, dtype, gain, count):
    """The sum of the huge ones is not."""
    pred, goal = scaled(gain, dtype, (2, count))
    assert_close(target.call(ua.mse_loss, pred, goal), oracle.mse_loss(pred, goal), FORWARD[FLOAT32])


def test_a_sum_of_squares_that_is_out_of_range(target):
    pred, goal = scaled(2.0**58, FLOAT32, (2, 100_003))
    assert target.call(ua.mse_loss, pred, goal, reduction="sum") == np.inf


@every_dtype
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_mse_of_equal_arrays_at_the_ends(target, dtype, reduction):
    x = np.tile([largest(dtype), -largest(dtype), gain_at("tiny", dtype)], 100).astype(dtype)
    loss = target.call(ua.mse_loss, x, x, reduction=reduction)
    assert not loss.any()
    assert not target.call(ua.mse_loss_backward, np.ones_like(loss), x, x, reduction=reduction).any()


@pytest.mark.parametrize(
    ("gain", "dloss", "reduction"), [(1e-10, 3e38, "sum"), (1e15, 1e-37, "mean"), (1e37, 1, "mean"), (1e-30, 1, "mean")]
)
def test_mse_backward(target, gain, dloss, reduction):
    arrays = np.array(dloss, FLOAT32), *scaled(gain, FLOAT32, (2, 10_000))
    dpred = target.call(ua.mse_loss_backward, *arrays, reduction=reduction)
    assert_close(dpred, oracle.mse_loss_backward(*arrays, reduction=reduction), GRADIENT[FLOAT32])


@every_dtype
@both_ends
def test_merging_outputs(target, dtype, end):
    """Seventeen of the huge ones overflow if they are added before they are divided."""
    gain, wide = gain_at(end, dtype), np.promote_types(dtype, FLOAT32)
    outs, lses = list(abs(scaled(gain, dtype, (17, 2, 5, 16)))), list(scaled(0.25, wide, (17, 2, 5)))
    out, _ = target.call(ua.merge_attention, outs, lses)
    assert_close_at(gain, out, oracle.merge_attention(outs, lses)[0], FORWARD[dtype])


@every_dtype
def test_merging_with_lses_at_the_ends(target, dtype):
    wide = np.promote_types(dtype, FLOAT32)
    top = largest(wide)
    pairs = [(-top, -top), (top, top), (-top, top), (-top, -np.inf), (-top, 0), (-1e9, -1e9), (1e-30, -1e-30)]
    outs, lses = normal(dtype, (1, 7, 16), (1, 7, 16)), list(np.array(pairs, wide).T[:, None].copy())
    (out, lse), expected = target.call(ua.merge_attention, outs, lses), oracle.merge_attention(outs, lses)
    assert_close(out, expected[0], FORWARD[dtype])
    np.testing.assert_allclose(lse, expected[1], rtol=FORWARD[wide])
