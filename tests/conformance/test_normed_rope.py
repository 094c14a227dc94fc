"""RoPE with an RMS norm of each head, forward and backward."""

import numpy as np
import pytest

import unified_attn as ua
from unified_attn import oracle
from unified_attn.backends.cuda import normed_rope

from .checks import FORWARD, GRADIENT, assert_close, assert_same_bits, check_in_place
from .inputs import BFLOAT16, DTYPES, FLOAT16, FLOAT32, VIEWS, normal
from .test_rope import SHAPE, both_pairings


def check(target, x, weight_dtype="as x", norm_eps=1e-6, **options):
    dy, weight = normal(x.dtype, x.shape, x.shape[-1:], seed=1)
    weight = None if weight_dtype is None else weight if weight_dtype == "as x" else weight.astype(weight_dtype)
    options |= {"norm_eps": norm_eps, "norm_weight": weight}
    y, found = target.call(ua.rope, x, **options), target.call(ua.rope_backward, dy, x=x, **options)
    expected = oracle.rope_backward(dy, x=x, **options)
    assert y.dtype == found.dx.dtype == x.dtype
    assert_close(y, oracle.rope(x, **options), FORWARD[x.dtype], "y")
    assert_close(found.dx, expected.dx, GRADIENT[x.dtype], "dx")
    if weight is None:
        assert found.dnorm_weight is None
    else:
        assert found.dnorm_weight.dtype == weight.dtype
        assert_close(found.dnorm_weight, expected.dnorm_weight, GRADIENT[weight.dtype], "dnorm_weight")
    return found


@pytest.mark.every_library
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(target, dtype):
    check(target, *normal(dtype, SHAPE), offset=5)


@both_pairings
@pytest.mark.parametrize(
    ("dim", "rotary_dim"), [(2, 2), (7, 6), pytest.param(80, 20, marks=pytest.mark.cuda_stand_in), (96, 96), (520, 256)]
)
def test_head_dims(target, dim, rotary_dim, interleaved):
    check(target, *normal(FLOAT32, (2, 9, 3, dim)), norm_eps=0.5, rotary_dim=rotary_dim, interleaved=interleaved)


@pytest.mark.cuda_stand_in
@pytest.mark.parametrize("weight_dtype", [None, BFLOAT16, FLOAT32], ids=str)
def test_as_qwen3_calls_it(target, weight_dtype):
    x, cos, sin = normal(BFLOAT16, (2, 19, 3, 128), (1, 19, 128), (1, 19, 128))
    check(target, x.swapaxes(1, 2), weight_dtype, cos=cos, sin=sin, interleaved=False)


def test_picked_rows_of_tables_for_each_head(target):
    x, cos, sin = normal(FLOAT32, (2, 4, 3, 64), (1, 9, 3, 32), (1, 9, 3, 32))
    check(target, x, cos=cos, sin=sin, positions=np.array([7, 0, 2, 2]), offset=[0, 1], layout="bthd")


def test_fractional_positions(target):
    x, positions = normal(FLOAT32, SHAPE, (2, 19))
    check(target, x, positions=positions)


@pytest.mark.parametrize("view", VIEWS)
def test_strides(target, view):
    check(target, VIEWS[view](*normal(FLOAT16, SHAPE)), interleaved=False)


def test_known_values(target):
    x, weight = np.array([[3, -4]], FLOAT32), np.array([2, 1], FLOAT32)
    assert_close(target.call(ua.rope, x, norm_eps=3.5, norm_weight=weight), [[1.5, -1]], FORWARD[FLOAT32])


def test_squares_beyond_float16_and_no_epsilon(target):
    """Threads past the end of the array have a mean square of 0."""
    check(target, normal(FLOAT16, SHAPE)[0] * 500, norm_eps=0.0, offset=5)


def test_empty(target):
    assert not check(target, np.zeros((2, 0, 5, 8), FLOAT32)).dnorm_weight.any()


@pytest.mark.cuda_stand_in
def test_the_weights_gradient_repeats_over_many_blocks(target, monkeypatch):
    monkeypatch.setattr(normed_rope, "_ENOUGH_BLOCKS", 4)  # so that each takes several steps
    (x,) = normal(FLOAT32, (3, 9, 43, 16))
    assert_same_bits(*(check(target, x).dnorm_weight for _ in range(2)))


@pytest.mark.every_library
def test_out(target):
    check_in_place(target, "rope", *normal(FLOAT32, SHAPE), norm_eps=1e-6, offset=5)


def test_a_head_too_long_for_a_gpu(target):
    (x,) = normal(FLOAT32, (2, 1026))
    if target.backend == "cpu":
        check(target, x)
    else:
        with pytest.raises(ua.UnsupportedError, match="up to 1024, got 1026"):
            target.call(ua.rope, x, norm_eps=1e-6)
