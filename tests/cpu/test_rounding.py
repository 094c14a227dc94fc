"""Where the cpu backend takes more care than one float32 matrix product."""

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.checks import FORWARD, assert_close, assert_same_bits
from tests.conformance.inputs import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Shape, one_head


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32, FLOAT64], ids=str)
def test_a_key_with_all_the_weight_gets_dout_and_nothing_else(dtype):
    _, k, v, dout = Shape(2, 2, 2, 40, 40, 128).arrays(FLOAT64)
    k, v, dout = (x.astype(dtype) for x in (300 * k, v, dout))
    gradients = ua.attention_backward(
        dout, k, k, v, *ua.attention(k, k, v, return_lse=True, backend="cpu"), backend="cpu"
    )
    assert_same_bits(gradients.dv, dout)
    assert not gradients.dq.any() and not gradients.dk.any()


@pytest.mark.parametrize(("queries", "logit"), [(2, 20), (40, -3000), (40, 3000)])
def test_a_large_score_is_rounded_once(queries, logit):
    """With one key, lse is the score."""
    q, k, v, _ = one_head(queries, 1, 128).arrays(FLOAT32)
    q[..., 0], k[..., 0] = 4, logit * 128**0.5 / 4
    lse = ua.attention(q, k, v, return_lse=True, backend="cpu")[1]
    assert_same_bits(lse, ua.oracle.attention(q, k, v, return_lse=True)[1].astype(FLOAT32))


def test_products_that_overflow_before_they_are_scaled():
    q, k, v, _ = one_head().arrays(FLOAT32)
    arrays, scale = (q * np.float32(2**63), k * np.float32(2**63), v), 2.0**-129
    out = ua.attention(*arrays, scale=scale, backend="cpu")
    assert_close(out, ua.oracle.attention(*arrays, scale=scale), FORWARD[FLOAT32])
