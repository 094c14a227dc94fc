"""Backward passes in which several blocks share the walk for the same keys. Without a GPU these run on the stand-in."""

import math

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

from tests.conformance.checks import assert_same_bits, check_attention, run_attention
from tests.conformance.inputs import FLOAT16, FLOAT32, Shape, int32, normal
from tests.cuda.attention_calls import plan

pytestmark = pytest.mark.one_in(3)

SHARED = [
    (Shape(1, 7, 1, 40, 40, 64), FLOAT16, {"causal": True}),
    (Shape(1, 8, 1, 16, 16, 32), FLOAT16, {"bias": np.eye(16, dtype=FLOAT16), "dropout": 0.2, "seed": 1}),
    (Shape(2, 4, 2, 35, 35, 128), FLOAT32, {"causal": True, "q_lengths": [10, 35], "kv_lengths": [35, 20]}),
    (Shape(1, 4, 1, 20, 300, 64), FLOAT32, {}),
    (Shape(2, 6, 2, 270, 200, 64), FLOAT32, {"causal": True, "alibi_slopes": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]}),
    (Shape(1, 8, 1, 70, 70, 256), FLOAT16, {"causal": True}),
]


@pytest.mark.every_path
@pytest.mark.cuda_stand_in
@pytest.mark.parametrize(("shape", "dtype", "options"), SHARED, ids=[f"{x}-{dtype}" for x, dtype, _ in SHARED])
def test_the_parts_add_up_and_repeat(cuda, shape, dtype, options):
    assert "sum_parts" in [kernel.name for kernel in plan(90, shape, True, dtype=str(dtype), **options)[1]]
    arrays = shape.arrays(dtype)
    first = check_attention(cuda, *arrays, **options)
    assert_same_bits(tuple(run_attention(cuda, *arrays, **options)[2:5]), tuple(first[2:5]))


@pytest.mark.cuda_stand_in
def test_packed_sequences_and_a_head_that_f16x2_cannot_hold(cuda):
    q, k, v, dout = normal(FLOAT32, (420, 8, 64), (420, 2, 64), (420, 2, 64), (420, 8, 64))
    v[::3, 1] *= 2.0**-30
    sums = int32([0, 150, 400])
    check_attention(cuda, q, k, v, dout, sums, sums, causal=True)


@pytest.mark.parametrize("arch", [75, 86, 90])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("tokens", [91, 256, 2048])
def test_one_kv_head_for_71_heads_gets_many_blocks(arch, dtype, tokens):
    kernels = plan(arch, Shape(1, 71, 1, tokens, tokens, 64), True, dtype=dtype, causal=True)[1]
    main = next(kernel for kernel in kernels if kernel.name.endswith("_backward"))
    assert np.prod(main.grid) >= 24


@pytest.mark.parametrize(("batch", "queries"), [(2, 512), (4, 300), (8, 128), (5, 500)])
def test_few_queries_on_many_keys_leave_few_sms_idle_for_dq(batch, queries):
    kernels = plan(90, Shape(batch, 8, 8, queries, 50176, 32), True)[1]
    works = [kernel for kernel in kernels if kernel.name == "attention_backward"][-1].arguments[1].value["works"]
    assert works / (132 * math.ceil(works / 132)) > 0.9


def test_a_batch_that_fills_the_gpu_shares_nothing():
    for dtype in ("float16", "float32"):
        for tokens in (64, 2048):
            kernels = plan(90, Shape(64, 32, 8, tokens, tokens, 64), True, dtype=dtype, causal=True)[1]
            assert "sum_parts" not in [kernel.name for kernel in kernels]
