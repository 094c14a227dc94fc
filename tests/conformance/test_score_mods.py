"""Score functions and the gradients of the arrays that they read, on every backend. Each function is a compilation."""

import numpy as np
import pytest

import unified_attn as ua

from .checks import FORWARD, GRADIENT, assert_close, assert_same_bits, check_attention, run_attention
from .inputs import (
    BFLOAT16,
    DECODING,
    DTYPES,
    FLOAT16,
    FLOAT32,
    LONG,
    OPTIONS,
    SHORT,
    SMALL,
    Reading,
    int32,
    normal,
    option_values,
)

pytestmark = pytest.mark.one_in(5)

TABLE, BY_KEY, SQUARE, BUCKETED = normal(FLOAT32, (2, 101), (2, 150), (131, 150), (7,), seed=1)
BUCKETS = np.random.default_rng(2).integers(-9, 9, (131, 150))  # int64, negative and out of range


def relative(score, b, h, i, j, table):
    return score + table[h, i - j + 50]


def integers(score, b, h, i, j):
    """Python's rounding, with divisors of either sign and of 0."""
    mixed = (i - j) // 7 % 5 + (i - j) % (h * 6 - 3) + j // (i % 3 - 1) % 4 + (((i ^ j) & 6) >> 1) + (~(b << 1) | 1)
    return score + mixed / 4 + (np.minimum(abs(i - j), 9) * 0.25).astype(np.int32)


def smooth(score, b, h, i, j):
    curved = np.log(1 + np.exp(score)) + np.sqrt(np.maximum(score, 0) + 1) * np.sin(score) + score.sigmoid()
    return curved + np.cos(score / 2) * np.exp2(-1.0 - h) + np.log2(2 + abs(score)) ** 1.5 - np.floor(j / 64)


RELATIVE = Reading(relative, TABLE)
FUNCTIONS = {
    "softcap": lambda score, b, h, i, j: 2 * np.tanh(score / 2),
    "integers": integers,
    "smooth": smooth,
    # The slope is NaN or infinite at hidden keys, and the first rows have no other.
    "hides": lambda score, b, h, i, j: score * np.sqrt(j - 3.0).clip(0.5, 1.5) + np.log((j < i - 9).astype(float)),
    "two-loads": Reading(lambda score, b, h, i, j, x: score * x[b, j] + x[h, -1 - i], BY_KEY),
    "buckets": Reading(
        lambda score, b, h, i, j, buckets, table, flags: np.where(flags[j], score + table[buckets[i, j]], score),
        BUCKETS,
        BUCKETED,
        BY_KEY[0] > 0,
    ),
    "square": Reading(lambda score, b, h, i, j, x: score + x[i, j], SQUARE.astype(FLOAT16)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(target, name):
    options = {"mask": np.arange(150) >= 3} if name == "hides" else {}
    check_attention(target, *LONG.arrays(FLOAT16), score_mod=FUNCTIONS[name], **options)


def test_the_gradient_of_a_scalar(target):
    """It is one sum, whose terms cancel. They are the gradient of an array with a gain for each score."""
    arrays, gain = LONG.arrays(FLOAT16), np.array(0.7, FLOAT32)
    (found,) = run_attention(target, *arrays, score_mod=Reading(lambda s, b, h, i, j, x: x * s, gain)).dcaptured
    each = Reading(lambda s, b, h, i, j, x: x[b, h, i, j] * s, np.full(LONG.scores, gain))
    (terms,) = run_attention(None, *arrays, score_mod=each).dcaptured
    assert_close(found, terms.sum(), GRADIENT[FLOAT16], "dgain", np.linalg.norm(terms))


@pytest.mark.every_path
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_table_by_relative_position(target, dtype):
    check_attention(target, *LONG.arrays(dtype), score_mod=Reading(relative, TABLE.astype(dtype)), causal=True)


@pytest.mark.parametrize("shape", [DECODING, SHORT], ids=str)
def test_the_sizes_of_other_kernels(target, shape):
    check_attention(target, *shape.arrays(BFLOAT16), score_mod=RELATIVE)


@pytest.mark.every_path
@pytest.mark.cuda_stand_in
def test_with_every_other_option(target):
    options = option_values(OPTIONS, SMALL, FLOAT16)
    options["bias"][:, :, 40:44] = -np.inf  # which tanh would bring back
    options["mask"] = lambda b, h, i, j: (j < 64) | (j % 3 != b)
    score_mod = Reading(lambda score, b, h, i, j, table: 3 * np.tanh(score / 3) + table[h, i - j], TABLE)
    check_attention(target, *SMALL.arrays(FLOAT16), score_mod=score_mod, **options)


@pytest.mark.every_path
def test_packed_sequences_count_from_their_starts(target):
    q, k, v, dout = normal(FLOAT16, (140, 2, 64), (170, 1, 64), (170, 1, 64), (140, 2, 64))
    score_mod = Reading(lambda score, b, h, i, j, table: score * (1 + b / 4) + table[h, i] * table[1, j], TABLE)
    check_attention(target, q, k, v, dout, int32([0, 3, 3, 75, 140]), int32([0, 20, 25, 95, 170]), score_mod=score_mod)


@pytest.mark.every_library
def test_gradients_of_tables_repeat_bit_for_bit(target):
    arrays = LONG.arrays(FLOAT16)
    first = check_attention(target, *arrays, score_mod=RELATIVE)
    assert_same_bits(run_attention(target, *arrays, score_mod=RELATIVE), first)


def test_only_the_gradients_that_are_wanted(target):
    q, k, v, dout = LONG.arrays(FLOAT16)
    expected = run_attention(target, q, k, v, dout, score_mod=RELATIVE)
    found = target.call(ua.attention_backward, dout, q, k, v, *expected[:2], score_mod=RELATIVE, captured_grad=False)
    assert found.dcaptured == (None,)
    assert_close(found.dq, expected.dq, GRADIENT[FLOAT16])


def test_weights(target):
    q, k, _, _ = SMALL.arrays(FLOAT32)
    weights = target.call(ua.attention_weights, q, k, score_mod=FUNCTIONS["softcap"])
    assert_close(weights, ua.oracle.attention_weights(q, k, softcap=2.0), FORWARD[FLOAT32])


@pytest.mark.autograd
def test_autograd(target):
    q, k, v, dout = LONG.arrays(FLOAT16)

    def function(q, k, v, table):
        return [ua.attention(q, k, v, score_mod=Reading(relative, table), backend=target.backend)]

    gradients = target.library.vjp(function, [target.put(x) for x in (q, k, v, TABLE)], [target.put(dout)])
    expected = run_attention(None, q, k, v, dout, score_mod=RELATIVE)
    for found, gradient in zip(gradients, (*expected[2:5], *expected.dcaptured), strict=True):
        assert_close(target.get(found), gradient, GRADIENT[FLOAT16])


def test_new_numbers_and_tables_compile_nothing(target):
    arrays = LONG.arrays(FLOAT16)
    run_attention(target, *arrays, score_mod=RELATIVE)
    before = target.kernels_built()
    check_attention(target, *arrays, score_mod=Reading(lambda s, b, h, i, j, x: s + x[h, i - j + 7], BY_KEY))
    assert target.kernels_built() == before
