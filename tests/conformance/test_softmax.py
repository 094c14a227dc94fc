"""Softmax, forward and backward."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import unified_attn as ua

from .checks import FORWARD, assert_close, assert_same_bits, check_in_place, check_softmax
from .inputs import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, VIEWS, normal

# One length for each way in which a row is spread over threads: part of a warp, a warp, a block, several blocks.
LENGTHS = [7, 128, 4097, 70001]


@pytest.mark.every_library
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [33, 1024])
def test_dtypes(target, dtype, length):
    check_softmax(target, *normal(dtype, (2, 5, length)))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize(
    ("rows", "length"),
    [(301, 2), (67, 7), (67, 32), (19, 127), (19, 128), (9, 129), (5, 1023), (3, 4096), (3, 4097), (2, 32768)],
)
def test_row_lengths(target, dtype, rows, length):
    check_softmax(target, *normal(dtype, (rows, length)))


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (BFLOAT16, (3, 50257)),
        pytest.param(FLOAT32, (2, 65537), marks=pytest.mark.every_library),
        pytest.param(FLOAT64, (2, 65537), marks=pytest.mark.large),
        pytest.param(BFLOAT16, (2, 262144), marks=pytest.mark.large),
        pytest.param(FLOAT32, (2, 262144), marks=pytest.mark.large),
        pytest.param(FLOAT32, (1, 3_000_001), marks=pytest.mark.large),
    ],
    ids=str,
)
def test_long_rows(target, dtype, shape):
    check_softmax(target, *normal(dtype, shape))


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((5, 33), 0), ((3, 130, 40), 1), ((2, 3, 4, 5), -3), ((2, 5000, 3), 1), ((3, 1, 8), 1), ((4, 6, 1), 1), ((9,), 0)],
    ids=str,
)
def test_axes(target, dtype, shape, axis):
    check_softmax(target, *normal(dtype, shape), axis)


@pytest.mark.every_library
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("view", VIEWS)
def test_strides(target, view, axis):
    x, dy = map(VIEWS[view], normal(FLOAT32, (3, 10, 128), (3, 10, 128)))
    check_softmax(target, x, axis, dy)


@pytest.mark.parametrize("length", LENGTHS)
def test_misaligned_rows_of_any_length(target, length):
    x, dy = normal(BFLOAT16, (2, length), (2, length))
    check_softmax(target, VIEWS["misaligned"](x), dy=VIEWS["odd-row-pitch"](dy))


def test_broadcast_arrays(target):
    x, dy = (np.broadcast_to(x, (4, 128)) for x in normal(FLOAT32, 128, 128))
    check_softmax(target, x, dy=dy)
    check_softmax(target, x, 0, dy=dy, floor=1.0)


@pytest.mark.every_library
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0,)], ids=str)
def test_empty(target, shape):
    check_softmax(target, np.zeros(shape, FLOAT32))


@pytest.mark.parametrize(
    ("x", "expected"),
    [([1000, 1001, 1002], [0.09003057, 0.24472847, 0.66524096]), ([42], [1]), ([5, 5, 5], [1 / 3] * 3)],
    ids=str,
)
def test_known_values(target, x, expected):
    assert_close(target.call(ua.softmax, np.array(x, FLOAT32)), expected, FORWARD[FLOAT32])


@pytest.mark.parametrize("length", [127, *LENGTHS])
def test_rows_of_minus_infinity_give_zeros(target, length):
    (x,) = normal(FLOAT32, (3, length))
    x[0], x[1, :-2] = -np.inf, -np.inf
    assert not check_softmax(target, x)[x == -np.inf].any()


def test_columns_of_minus_infinity_give_zeros(target):
    (x,) = normal(FLOAT32, (130, 3))
    x[:, 0], x[:-2, 1] = -np.inf, -np.inf
    assert not check_softmax(target, x, 0)[x == -np.inf].any()


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_stable_at_any_magnitude(target, dtype, length):
    largest, (x,) = ml_dtypes.finfo(dtype).max, normal(FLOAT64, (4, length))
    x[0] += 1e4
    x[1] -= 1e4
    x[2] = -largest
    x[3, :3] = largest, -largest, largest
    y = check_softmax(target, x.astype(dtype))
    assert_close(y[:3].astype(FLOAT64).sum(-1), np.ones(3), FORWARD[dtype])
    assert_array_equal(y[3, :4].astype(FLOAT64), [0.5, 0, 0.5, 0])


@pytest.mark.parametrize("length", LENGTHS)
def test_nan_fills_its_row_and_no_other(target, length):
    (x,) = normal(FLOAT32, (3, length))
    clean = target.call(ua.softmax, x)
    x[1, length // 2] = np.nan
    dirty = target.call(ua.softmax, x)
    assert np.isnan(dirty[1]).all()
    assert_same_bits(dirty[::2], clean[::2])


@pytest.mark.parametrize("length", LENGTHS)
def test_a_repeat_gives_the_same_bits(target, length):
    x, dy = normal(FLOAT32, (2, length), (2, length))
    y = target.call(ua.softmax, x)
    assert_same_bits(target.call(ua.softmax, x), y)
    assert_same_bits(*(target.call(ua.softmax_backward, dy, y) for _ in range(2)))


@pytest.mark.every_library
@pytest.mark.parametrize(("shape", "axis"), [((6, 128), -1), ((2, 70001), -1), ((3, 10, 8), 1)], ids=str)
def test_out(target, shape, axis):
    check_in_place(target, "softmax", *normal(FLOAT32, shape), axis)
