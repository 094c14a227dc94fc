"""16-bit rows in which one key has nearly all the weight, so that rounding `out` loses most of what the others add."""

import numpy as np
import pytest

import unified_attn as ua

from .checks import FORWARD, GRADIENT, assert_close, relative_error, run_attention
from .inputs import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Shape, normal

LONG = Shape(1, 2, 1, 40, 70)
each_16_bit_dtype = pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)


def own_keys(shape, dtype):
    """Each query has a logit of 13 with the key in its position. That leaves the others about a thousandth."""
    q, k, v, dout = shape.arrays(FLOAT64)
    k *= (13 * shape.head_dim**0.5) ** 0.5 / np.linalg.norm(k, axis=-1, keepdims=True)
    q[...] = k[:, :, -shape.queries :]
    return [x.astype(dtype) for x in (q, k, v, 64 * dout)]


OPTIONS = {
    "plain": {},
    "causal+sinks": {"causal": True, "sinks": np.array([6, -np.inf], FLOAT32)},
    "softcap+bias": {"softcap": 30.0, "bias": normal(FLOAT32, (40, 70))[0] / 4},
    "dropout+dlse": {"dropout": 0.05, "seed": 1, "dlse": normal(FLOAT32, (1, 2, 40))[0] / 4},
}


@each_16_bit_dtype
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        *(pytest.param(LONG, options, id=name) for name, options in OPTIONS.items()),
        pytest.param(LONG._replace(head_dim=256), {}, id="d256"),
        pytest.param(Shape(1, 2, 1, 9, 40, 320), {}, id="d320"),
    ],
)
def test_gradients_are_within_the_tolerance(target, dtype, shape, options):
    if target.backend == "cuda":
        pytest.skip("the CUDA kernels take delta from the rounded out, as PyTorch's do")
    arrays = own_keys(shape, dtype)
    actual, expected = (run_attention(side, *arrays, **options) for side in (target, None))
    for name in ("dq", "dk", "dv", "dbias"):
        if getattr(expected, name) is not None:
            assert_close(getattr(actual, name), getattr(expected, name), GRADIENT[dtype], name)


def test_gradients_where_the_other_keys_are_too_light_for_float64(target):
    if target.backend == "cuda":
        pytest.skip("the CUDA kernels take delta from the rounded out, as PyTorch's do")
    q, k, v, dout = own_keys(LONG, BFLOAT16)
    arrays = [(8 * q.astype(FLOAT32)).astype(BFLOAT16), k, v, dout]
    actual, expected = (run_attention(side, *arrays) for side in (target, None))
    assert_close(actual.dq, expected.dq, GRADIENT[BFLOAT16], "dq")
    assert_close(actual.dk, expected.dk, GRADIENT[BFLOAT16], "dk")


@each_16_bit_dtype
def test_a_call_over_some_of_the_keys_does_not_take_them_for_all(target, dtype):
    """As ring attention calls it. Each row's other half has about a twentieth of the weight."""
    q, k, v, dout = own_keys(LONG, dtype)
    bias = np.where(np.arange(LONG.keys) < 30, 6, 0).astype(FLOAT32)
    out, lse = run_attention(target, q, k, v, bias=bias)[:2]
    dk = target.call(ua.attention_backward, dout, q, k[:, :, 30:], v[:, :, 30:], out, lse, bias=bias[30:]).dk
    expected = run_attention(None, q, k, v, dout, bias=bias).dk[:, :, 30:]
    assert relative_error(dk, expected) < 20 * FORWARD[dtype]  # the rounding of out, over that twentieth


@each_16_bit_dtype
def test_attention_weights(target, dtype):
    q, k, _, _ = own_keys(LONG, dtype)
    assert_close(target.call(ua.attention_weights, q, k), ua.oracle.attention_weights(q, k), FORWARD[dtype])
