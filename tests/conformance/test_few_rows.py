"""Hard inputs held to the tolerance itself, since over a few rows another library's error can be small by chance."""

import numpy as np
import pytest

import unified_attn as ua

from .checks import FORWARD, GRADIENT, assert_close, run_attention
from .hard_inputs import hard_input
from .inputs import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Shape

DECODING = Shape(1, 2, 2, 2, 300, 128)


@pytest.fixture(autouse=True)
def not_on_cuda(target):
    if target.backend == "cuda":
        pytest.skip("the CUDA kernels are held to PyTorch's errors on these inputs")


def check(target, arrays, names=("out", "dq", "dk", "dv"), **options):
    actual, expected = (run_attention(side, *arrays, **options) for side in (target, None))
    for name in names:
        tolerance = (FORWARD if name == "out" else GRADIENT)[arrays[0].dtype]
        assert_close(getattr(actual, name), getattr(expected, name), tolerance, name)


def test_float32_beside_a_sink(target):
    """Its logit's error would be that of every other weight."""
    for seed in range(4):
        check(target, hard_input("sink", DECODING, FLOAT32, seed)[0], ("out", "dv"))


@pytest.mark.parametrize("kind", ["sharp_heads", "common_direction"])
def test_float32_with_large_logits(target, kind):
    for seed in (0, 1, 3, 4):
        check(target, hard_input(kind, DECODING, FLOAT32, seed)[0])


@pytest.mark.parametrize("head_dim", [16, 320])
@pytest.mark.parametrize("sinks", [None, np.array([3001, 2999], FLOAT32)], ids=["plain", "sinks"])
def test_float32_rows_in_which_a_few_huge_logits_compete(target, head_dim, sinks):
    """Rounding a logit of 3000 to float32, or its lse, would move a weight by 1e-4."""
    q, k, v, dout = Shape(1, 2, 2, 20, 20, head_dim).arrays(FLOAT64)
    q[..., 0] = k[..., 0] = (3000 * head_dim**0.5) ** 0.5
    check(target, [x.astype(FLOAT32) for x in (q, k, v, dout)], ("out", "dk", "dv"), sinks=sinks)


def test_float32_logits_keep_their_digits_from_tile_to_tile(target):
    """Two large ones lie in the first and the last tile of keys, and each is the largest for one head."""
    q, k, v, dout = Shape(1, 2, 2, 2, 1100, 128).arrays(FLOAT64)
    q[..., 0], k[..., 0], k[..., [0, -1], 0] = 4, 0, np.array([[1001, 1000], [1000, 1001]]) * 128**0.5 / 4
    check(target, [x.astype(FLOAT32) for x in (q, k, v, dout)], ("out", "dk", "dv"))


@pytest.mark.parametrize("queries", [2, 40])
def test_float32_where_one_key_has_all_but_a_hundred_thousandth_of_the_weight(target, queries):
    _, k, v, dout = Shape(1, 2, 2, queries, 70).arrays(FLOAT64)
    k *= (18 * 64**0.5) ** 0.5 / np.linalg.norm(k, axis=-1, keepdims=True)
    check(target, [x.astype(FLOAT32) for x in (k[:, :, :queries], k, v, dout)])


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_keys_with_a_large_common_component(target, dtype):
    """It multiplies what the rounding of out does to delta."""
    q, k, v, dout = DECODING.arrays(FLOAT64)
    k[..., 0] += 500
    check(target, [x.astype(dtype) for x in (q / 4, k, v, dout)])


def test_a_float32_call_over_some_of_the_keys_does_not_take_them_for_all(target):
    """As ring attention calls it. The keys that it lacks have about a ten-thousandth of the weight."""
    q, k, v, dout = DECODING.arrays(FLOAT32)
    q[..., 0], k[..., 0] = 4, np.where(np.arange(300) < 150, 40, 31) * 128**0.5 / 4
    out, lse = run_attention(target, q, k, v)[:2]
    part = target.call(ua.attention_backward, dout, q, k[:, :, :150], v[:, :, :150], out, lse)
    expected = run_attention(None, q, k, v, dout)
    assert_close(part.dk, expected.dk[:, :, :150], GRADIENT[FLOAT32], "dk")
    assert_close(part.dv, expected.dv[:, :, :150], GRADIENT[FLOAT32], "dv")
