"""The Hopper kernel whose consumers each sum one of dK and dV. Without a GPU these run on the stand-in."""

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

from tests.conformance.checks import assert_same_bits, check_attention, run_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, Shape, int32, normal
from tests.cuda.attention_calls import plan

pytestmark = [pytest.mark.one_in(3), pytest.mark.cuda_stand_in]

CALLS = [
    (Shape(1, 2, 2, 200, 200, 256), BFLOAT16, {"causal": True}),
    (Shape(3, 50, 50, 70, 10, 192, 128), FLOAT16, {}),  # more tiles than SMs
    (Shape(2, 4, 2, 150, 140, 136, 256), FLOAT16, {"softcap": 2.0, "dropout": 0.2, "seed": 1, "window": (40, 3)}),
    (
        Shape(2, 2, 1, 130, 200, 256),
        BFLOAT16,
        {"q_lengths": [10, 130], "kv_lengths": [200, 0], "alibi_slopes": [1, 0.1]},
    ),
    (Shape(1, 2, 2, 130, 200, 256), BFLOAT16, {"mask": np.arange(200) % 3 > np.arange(130)[:, None] % 2}),
]


@pytest.mark.parametrize(("shape", "dtype", "options"), CALLS, ids=[str(shape) for shape, *_ in CALLS])
def test_gradients_are_right_and_repeat(cuda, shape, dtype, options):
    assert plan(90, shape, True, dtype=str(dtype), **options)[0].kernel.startswith("hopper dkdv 64x64")
    arrays = shape.arrays(dtype)
    first = check_attention(cuda, *arrays, **options)
    assert_same_bits(tuple(run_attention(cuda, *arrays, **options)[2:5]), tuple(first[2:5]))


def test_packed_sequences_with_an_empty_one(cuda):
    q, k, v, dout = normal(BFLOAT16, (420, 2, 256), (420, 1, 256), (420, 1, 256), (420, 2, 256))
    sums = int32([0, 150, 150, 400])
    check_attention(cuda, q, k, v, dout, sums, sums, causal=True)
