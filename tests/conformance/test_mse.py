"""Mean squared error, forward and backward."""

import numpy as np
import pytest

import unified_attn as ua
from unified_attn import oracle

from .checks import FORWARD, GRADIENT, assert_close, assert_same_bits, check_mse
from .inputs import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, VIEWS, normal

every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


@pytest.mark.every_library
@every_reduction
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(target, dtype, reduction):
    check_mse(target, *normal(dtype, (7, 333), (7, 333)), reduction)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("shape", [(), (1,), (7,), (8,), (255,), (4096,), (4097,), (3, 100_003)], ids=str)
def test_sizes(target, shape, reduction):
    check_mse(target, *normal(FLOAT32, shape, shape), reduction)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "dtypes", [(FLOAT32, FLOAT16), (BFLOAT16, FLOAT32), (FLOAT16, BFLOAT16), (FLOAT32, FLOAT64)], ids=str
)
def test_mixed_dtypes_are_promoted(target, dtypes, reduction):
    pred, goal = (normal(dtype, 1001, seed=seed)[0] for seed, dtype in enumerate(dtypes))
    check_mse(target, pred, goal, reduction)


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("view", VIEWS)
def test_strides(target, view, reduction):
    pred, goal = normal(FLOAT16, (3, 10, 33), (3, 10, 33))
    check_mse(target, VIEWS[view](pred), goal, reduction)


@pytest.mark.every_library
@pytest.mark.parametrize("view", ["every-other", "reversed", "misaligned"])
def test_strides_of_vectors(target, view):
    pred, goal = normal(FLOAT32, 1001, 1001)
    check_mse(target, pred, VIEWS[view](goal))


def test_broadcast_arrays(target):
    pred, goal = normal(FLOAT32, 1001, ())
    goal, dloss = np.broadcast_to(goal, pred.shape), np.broadcast_to(np.float32(3), pred.shape)
    check_mse(target, pred, goal)
    dpred = target.call(ua.mse_loss_backward, dloss, pred, goal, reduction="none")
    assert_close(dpred, 6 * (pred - goal), GRADIENT[FLOAT32])


@pytest.mark.every_library
@every_reduction
def test_empty(target, reduction):
    loss = check_mse(target, np.zeros((3, 0), FLOAT16), np.zeros((3, 0), FLOAT16), reduction)
    assert {"mean": np.isnan(loss).all(), "sum": not loss.any(), "none": loss.shape == (3, 0)}[reduction]


@pytest.mark.parametrize(
    ("pred", "goal", "expected"),
    [([1, 2, 3], [1.5, 2.5, 3.5], 0.25), ([0, 0, 0], [1, 2, 3], 14 / 3), ([5], [3], 4)],
    ids=str,
)
def test_known_values(target, pred, goal, expected):
    assert_close(target.call(ua.mse_loss, np.array(pred, FLOAT32), np.array(goal, FLOAT32)), expected, FORWARD[FLOAT32])


def test_float16_does_not_overflow(target):
    pred, goal = np.zeros((2, 1000), FLOAT16)
    pred[123] = 300
    assert_close(check_mse(target, pred, goal), 90, FORWARD[FLOAT32])
    pred[123], goal[123] = 60000, -60000
    assert_close(target.call(ua.mse_loss, pred, goal), 120000**2 / 1000, FORWARD[FLOAT32])
    assert_close(target.call(ua.mse_loss_backward, 1.0, pred, goal)[123], 240, GRADIENT[FLOAT16])


@pytest.mark.every_library
def test_dloss_may_be_a_number(target):
    pred, goal = normal(FLOAT32, 100, 100)
    dpred = target.call(ua.mse_loss_backward, 0.5, pred, goal)
    assert_close(dpred, oracle.mse_loss_backward(0.5, pred, goal), GRADIENT[FLOAT32])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_and_infinity_reach_the_loss(target, poison):
    pred, goal = normal(FLOAT32, 5000, 5000)
    pred[4321] = poison
    np.testing.assert_equal(target.call(ua.mse_loss, pred, goal), poison)


def test_a_repeat_gives_the_same_bits(target):
    pred, goal = normal(FLOAT32, 300_009, 300_009)
    assert_same_bits(*(target.call(ua.mse_loss, pred, goal) for _ in range(2)))
