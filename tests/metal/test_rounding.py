"""Results that are exact because Metal's kernels round alike."""

import pytest

from tests.conformance.checks import assert_same_bits, run_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, one_head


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
