"""On CUDA a result is allocated in the caller's form, and lies in memory as the input does."""

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance import targets
from tests.conformance.checks import check_attention, check_rope
from tests.conformance.inputs import FLOAT16, normal


@pytest.fixture(params=["cuda-cupy", "cuda-torch"])
def gpu(request):
    with targets.opened(request.param) as target:
        yield target


def strides(x):
    return x.stride() if hasattr(x, "stride") else x.strides


@pytest.mark.parametrize("dim", [32, 28], ids=["in place", "repacked"])
@pytest.mark.parametrize("lead", [(), (2,), (2, 3)], ids=str)
@pytest.mark.parametrize("memory", ["bhtd", "bthd"])
def test_heads_first(gpu, lead, memory, dim):
    if memory == "bthd":
        arrays = [x.swapaxes(-3, -2) for x in normal(FLOAT16, *[(*lead, 9, 2, dim)] * 4)]
    else:
        arrays = normal(FLOAT16, *[(*lead, 2, 9, dim)] * 4)
    check_attention(gpu, *arrays)
    check_rope(gpu, arrays[0])
    q, k, v, dout = map(gpu.put, arrays)
    out, lse = ua.attention(q, k, v, return_lse=True)
    results = out, ua.rope(q), *ua.attention_backward(dout, q, k, v, out, lse)[:3]
    assert [strides(x) for x in results] == [strides(q)] * 5


def test_results_are_no_views():
    with targets.opened("cuda-torch") as gpu:
        x = gpu.put(np.ones((2, 3, 9, 2, 32), FLOAT16))
    results = *ua.attention(x, x, x, layout="bthd", return_lse=True), ua.rope(x, layout="bthd"), ua.softmax(x)
    assert all(result._base is None for result in (*results, ua.mse_loss(x, x, reduction="none")))
