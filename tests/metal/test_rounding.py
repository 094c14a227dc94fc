"""Results that are exact because Metal's kernels round alike, or in an order that stays in range."""

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.checks import GRADIENT, assert_close, assert_same_bits, run_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, normal, one_head


@pytest.mark.parametrize("queries", [2, 40], ids=["decoding", "long"])
@pytest.mark.parametrize(
    ("dtype", "head_dim"), [(FLOAT16, 128), (BFLOAT16, 256), (FLOAT32, 64), (FLOAT32, 128), (FLOAT32, 320)], ids=str
)
def test_a_key_with_all_the_weight_gets_dout_and_nothing_else(metal_target, dtype, head_dim, queries):
    """At these head dims the forward, dq and dkv kernels share a row among different numbers of SIMD groups."""
    _, k, v, dout = one_head(queries, 40, head_dim).arrays(FLOAT64)
    k, v, dout = (x.astype(dtype) for x in (300 * k, v, dout))
    result = run_attention(metal_target, k[:, :, :queries], k, v, dout)
    assert_same_bits(result.dv[:, :, :queries], dout)
    assert not result.dq.any() and not result.dk.any()


@pytest.mark.parametrize(("size", "dloss", "reduction"), [(1e-10, 3e38, "sum"), (1e15, 1e-37, "mean")])
def test_mse_backward_with_a_dloss_at_the_end_of_the_range(metal_target, size, dloss, reduction):
    arrays = np.array(dloss, FLOAT32), *(x * np.float32(size) for x in normal(FLOAT32, (1000,), (1000,)))
    dpred = metal_target.call(ua.mse_loss_backward, *arrays, reduction=reduction)
    assert_close(dpred, ua.oracle.mse_loss_backward(*arrays, reduction=reduction), GRADIENT[FLOAT32])
