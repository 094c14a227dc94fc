"""Hopper's backward pass in one kernel. Without a GPU these run on the stand-in."""

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

import unified_attn as ua
from tests.conformance import targets
from tests.conformance.checks import GRADIENT, assert_close, assert_same_bits, check_attention, run_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, Shape, int32, normal
from unified_attn import dispatch
from unified_attn.backends.cuda.attention.sm90 import fused


@pytest.fixture
def hopper(monkeypatch):
    """Where calls of any size get the fused kernel."""
    with targets.opened("cuda-cupy", may_stand_in=True) as target:
        from unified_attn.backends.cuda import driver

        if driver.describe(0).arch != 90:
            pytest.skip("needs a Hopper GPU")
        monkeypatch.setattr(fused, "_pays", lambda problem, device: True)
        dispatch.clear_plans()
        yield target
        dispatch.clear_plans()


def check(target, q, k, v, dout, *sums, **options):
    result = check_attention(target, q, k, v, dout, *sums, **options)
    op = ua.varlen_attention_backward if sums else ua.attention_backward
    assert "fused" in ua.plan(op, dout, q, k, v, result.out, result.lse, *sums, backend="cuda", **options).kernel
    return result


OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "in any order": {"deterministic": False},
    "window and lengths": {"window": (150, 9), "q_lengths": [300, 130], "kv_lengths": [100, 333]},
    "dropout": {"dropout": 0.2, "seed": 5},
}


@pytest.mark.parametrize(("dim", "name"), [*((128, name) for name in OPTIONS), (64, "causal"), (64, "window and lengths")])
def test_gradients(hopper, dim, name):
    check(hopper, *Shape(2, 2, 1, 300, 390, dim).arrays(FLOAT16), **OPTIONS[name])


@pytest.mark.parametrize(("head_dim", "value_dim"), [(40, 24), (72, 128)])
def test_other_head_dims(hopper, head_dim, value_dim):
    check(hopper, *Shape(1, 2, 2, 400, 200, head_dim, value_dim).arrays(BFLOAT16), causal=True)


@pytest.mark.parametrize("dim", [64, 128])
def test_packed_sequences(hopper, dim):
    queries, keys = int32([0, 300, 300, 301, 450, 600]), int32([0, 290, 295, 300, 300, 600])
    q, k, v, dout = normal(BFLOAT16, (700, 2, dim), (700, 1, dim), (700, 1, dim), (700, 2, dim))
    k[600:] = v[600:] = q[600:] = dout[600:] = np.nan
    check(hopper, q, k, v, dout, queries, keys, causal=True)
