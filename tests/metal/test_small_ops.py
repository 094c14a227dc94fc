"""Each way in which softmax, RoPE and MSE deal out their work, through both launchers."""

import math

import mlx.core as mx
import numpy as np
import pytest

import unified_attn as ua
from unified_attn.backends.metal.softmax import choose_teams

from .helpers import assert_close, normal

SOFTMAX_SHAPES = {
    "a thread for each row": ((700, 3, 1), "softmax_rows"),
    "part of a SIMD group for each row": ((37, 101, 1), "softmax_rows"),
    "several SIMD groups for each row": ((5, 1023, 1), "softmax_rows"),
    "rows that just fit in registers": ((2, 4096, 1), "softmax_rows"),
    "rows that are read twice": ((2, 4097, 1), "softmax_rows"),
    "rows in segments": ((2, 20011, 1), "softmax_rows_two_pass"),
    "many short columns": ((90, 3, 6), "softmax_columns"),
    "columns that are read twice": ((2, 61, 133), "softmax_columns"),
    "columns in segments": ((2, 300, 133), "softmax_columns_two_pass"),
    "two columns in segments": ((1, 5000, 2), "softmax_columns_two_pass"),
}


@pytest.mark.parametrize("case", SOFTMAX_SHAPES)
def test_softmax(metal_target, case):
    shape, kernel = SOFTMAX_SHAPES[case]
    x, dy = normal(shape), normal(shape, seed=1)
    x[0, : shape[1] // 2 + 1] = -np.inf  # whole teams and segments see nothing else
    assert ua.plan(ua.softmax, x, 1, backend="metal").kernel == kernel
    y = metal_target.call(ua.softmax, x, 1)
    assert_close(y, ua.oracle.softmax(x, 1))
    assert_close(metal_target.call(ua.softmax_backward, dy, y, 1), ua.oracle.softmax_backward(dy, y, 1))


@pytest.mark.parametrize("shape", [(1, 20011, 1), (1, 5000, 2)])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_softmax_segments_keep_nan_and_give_zeros_for_nothing(metal_target, shape, value):
    x = np.full(shape, -np.inf, np.float32)
    x[0, -1] = value
    np.testing.assert_array_equal(metal_target.call(ua.softmax, x, 1), np.full(shape, np.maximum(value, 0)))


@pytest.mark.parametrize("shape", [(1, 2**33, 1), (2**33, 2, 1), (1, 2, 2**33), (3, 50257, 1), (1, 2**20, 3)])
def test_softmax_teams_cover_the_array_within_metals_grid(shape):
    outer, length, inner = shape
    teams = choose_teams(*shape)
    assert teams.groups * (256 // (teams.width * teams.depth)) >= outer * teams.blocks_across
    assert teams.blocks_across * teams.width * 4 >= inner
    assert teams.segments == math.ceil(length / teams.segment_length)
    assert max(teams.groups, teams.segments * 256) < 2**31


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    ("shape", "rotary_dim"), [((2, 9, 37, 64), 64), ((1, 2, 3, 81), 22), ((1, 1, 300, 2), 2), ((1, 1, 2, 4100), 2060)]
)
def test_rope(metal_target, shape, rotary_dim, interleaved):
    x, options = normal(shape), {"rotary_dim": rotary_dim, "interleaved": interleaved, "offset": 10**7}
    assert_close(metal_target.call(ua.rope, x, **options), ua.oracle.rope(x, **options))


def test_rope_turns_frequencies_on_the_device_into_exact_angles():
    freqs = np.array([0, 1e-30, 1e-7, 0.001, 0.3, 1, -2.5, 100, 3e9, -1e20, 1e30, -1e33], np.float32)
    x, positions = normal((4, 24)), [-(10**7), 1, 2**24 + 1, 10**7]
    got = ua.rope(mx.array(x), positions, freqs=mx.array(freqs), backend="metal")
    assert_close(got, ua.oracle.rope(x, positions, freqs=freqs))


def test_rope_by_the_largest_frequency():
    x, freqs = normal((100, 2)), np.array([np.finfo(np.float32).max])
    assert_close(ua.rope(mx.array(x), freqs=mx.array(freqs), backend="metal"), ua.oracle.rope(x, freqs=freqs))


@pytest.mark.parametrize("freqs", [None, np.geomspace(7, 1e-12, 8, dtype=np.float32)], ids=["base", "array"])
def test_rope_at_the_farthest_positions(metal_target, freqs):
    x, positions = normal((4, 16)), np.array([-(2**60) - 12345, 10**15, 2**55 + 1, 2**60 + 2**31])
    assert_close(metal_target.call(ua.rope, x, positions, freqs=freqs), ua.oracle.rope(x, positions, freqs=freqs))


def test_rope_by_a_frequency_that_is_not_finite_gives_nan():
    y = ua.rope(mx.ones((2, 6)), freqs=mx.array([np.inf, 1, np.nan]), backend="metal")
    np.testing.assert_array_equal(np.isnan(y), [[True, True, False, False, True, True]] * 2)


@pytest.mark.parametrize("count", [1, 2047, 16384, 16385, 100_003])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_mse(metal_target, count, reduction):
    pred, target = normal(count), normal(count, np.float16, seed=1)
    loss = metal_target.call(ua.mse_loss, pred, target, reduction=reduction)
    assert_close(loss, ua.oracle.mse_loss(pred, target, reduction=reduction))
    arguments = (normal(loss.shape, seed=2), pred, target)
    gradient = metal_target.call(ua.mse_loss_backward, *arguments, reduction=reduction)
    assert_close(gradient, ua.oracle.mse_loss_backward(*arguments, reduction=reduction))
