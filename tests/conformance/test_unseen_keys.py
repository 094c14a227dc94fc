"""Keys that no query sees may hold anything finite, as the unused part of a cache does."""

import numpy as np
import pytest

from unified_attn import dispatch
from unified_attn.backends.cuda.attention.common import params

from .checks import assert_same_bits, check_attention, run_attention
from .inputs import FLOAT16, FLOAT32, Shape, normal

SHAPE = Shape(1, 2, 1, 140, 200)
KEYS = np.arange(SHAPE.keys)
UNSEEN = (KEYS < 10) | (KEYS >= 160)


@pytest.mark.every_path
@pytest.mark.parametrize("options", [{"window": (10, 0), "q_offset": 20}, {"mask": ~UNSEEN}], ids=["position", "mask"])
def test_huge_values_at_the_unseen_ends_cost_float32_no_accuracy(target, options):
    q, k, v, dout = SHAPE.arrays(FLOAT32)
    k[:, :, UNSEEN] = v[:, :, UNSEEN] = 1e25
    check_attention(target, q, k, v, dout, **options)


@pytest.fixture
def bias_is_searched(target, monkeypatch):
    """As CUDA does by itself only in calls that are too large for the oracle."""
    if target.backend != "cuda":
        pytest.skip("the search is CUDA's")
    monkeypatch.setattr(params, "_SCORES_TO_SPAN", 0)
    monkeypatch.setattr(params, "_SHARERS_TO_SPAN", 0)
    dispatch.clear_plans()
    yield
    dispatch.clear_plans()


def visible_keys(pattern, keys):
    i, j = np.arange(140)[:, None], np.arange(keys)
    return {
        "all": j >= 0 * i,
        "band": (j > 130 + i) & (j < 230 + i) & (i < 128),
        "padding": j < np.array([300, 0, 1]).reshape(3, 1, 1, 1),
        "lone-keys": j == np.array([1, 131]).reshape(2, 1, 1) + 256 * (i == 70),  # between the samples of a row
    }[pattern]


@pytest.mark.every_path
@pytest.mark.usefixtures("bias_is_searched")
@pytest.mark.parametrize("pattern", ["all", "band", "padding", "lone-keys"])
@pytest.mark.parametrize(("dtype", "keys"), [(FLOAT16, 648), (FLOAT32, 643)], ids=str)
def test_tiles_that_a_bias_hides_are_not_read(target, pattern, dtype, keys):
    visible = visible_keys(pattern, keys)
    bias = np.where(visible, normal(dtype, visible.shape, seed=1)[0], -np.inf).astype(dtype)
    q, k, v, dout = Shape(3 if pattern == "padding" else 1, 2, 1, 140, keys).arrays(dtype)
    result = check_attention(target, q, k, v, dout, bias=bias)
    if pattern != "all":
        v[:, :, -1] = np.nan
        assert_same_bits(run_attention(target, q, k, v, dout, bias=bias), result)
