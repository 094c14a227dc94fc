"""Softmax over short odd rows, which go through shared memory. Without a GPU these run on the stand-in."""

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.checks import assert_same_bits, check_in_place, check_softmax
from tests.conformance.inputs import BFLOAT16, FLOAT16, FLOAT32, normal

pytestmark = [pytest.mark.cuda_stand_in, pytest.mark.every_path]


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize(("rows", "length"), [(1, 3), (1100, 3), (300, 13), (70, 49), (37, 197), (9, 577), (5, 1023)])
def test_several_blocks_and_a_short_last_one(cuda, dtype, rows, length):
    (x,) = normal(dtype, (rows, length))
    assert ua.plan(ua.softmax, cuda.put(x), backend="cuda").kernel == "softmax_staged"
    check_softmax(cuda, x)


@pytest.mark.parametrize("length", [3, 197])
def test_a_row_has_the_same_bits_wherever_it_starts(cuda, length):
    x, dy = normal(BFLOAT16, (40, length), (40, length))
    y = cuda.call(ua.softmax, x)
    dx = cuda.call(ua.softmax_backward, dy, y)
    for rows in (slice(1, 2), slice(3, 40), slice(6, 30)):
        assert_same_bits(cuda.call(ua.softmax, x[rows]), y[rows])
        assert_same_bits(cuda.call(ua.softmax_backward, dy[rows], y[rows].copy()), dx[rows])
        assert_same_bits(cuda.call(ua.softmax_backward, dy[rows].copy(), y[rows]), dx[rows])


def test_in_place(cuda):
    check_in_place(cuda, "softmax", *normal(FLOAT16, (70, 77)), -1)


def test_the_neighbours_of_the_result_are_kept(cuda):
    (x,) = normal(FLOAT16, (70, 77))
    array = cuda.put(x)
    ua.softmax(array[3:68], out=array[3:68], backend="cuda")
    assert_same_bits(cuda.get(array), np.concatenate([x[:3], cuda.call(ua.softmax, x)[3:68], x[68:]]))
