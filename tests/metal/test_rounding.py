"""Results that are exact because Metal's kernels round alike."""

import numpy as np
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


def test_the_plain_path_rounds_a_float32_score_with_one_large_term_at_most_twice(metal_target):
    """With one key, lse is the score. The large term is the last of its lane, which adds it with one rounding."""
    q, k, v, _ = one_head(64, 1, 320).arrays(FLOAT32)
    q[..., -1] = k[..., -1] = 40
    lse, exact = (run_attention(side, q, k, v, scale=1.0).lse for side in (metal_target, None))
    assert np.abs(lse - exact).max() < 1.05 * np.spacing(np.float32(1600))
