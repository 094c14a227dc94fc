"""RoPE, forward and backward."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import unified_attn as ua

from .checks import FORWARD, assert_close, assert_same_bits, check_in_place, check_rope
from .inputs import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, VIEWS, int32, normal

SHAPE = (2, 3, 19, 64)
both_pairings = pytest.mark.parametrize("interleaved", [True, False], ids=["interleaved", "halves"])


@pytest.mark.every_library
@both_pairings
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(target, dtype, interleaved):
    check_rope(target, *normal(dtype, SHAPE), interleaved=interleaved)


@both_pairings
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 2), (2, 33, 3, 128), (1, 2, 257, 20), (3, 1, 5, 6), (1, 2, 3, 1024), (4, 5, 1, 96)], ids=str
)
def test_shapes(target, shape, interleaved):
    check_rope(target, *normal(FLOAT16, shape), interleaved=interleaved, offset=11)


@pytest.mark.every_library
@pytest.mark.parametrize(
    ("shape", "layout"),
    [((2, 19, 3, 64), "bthd"), ((19, 3, 64), "bthd"), ((3, 19, 64), "bhtd"), ((19, 64), "bhtd"), ((2, *SHAPE), "bhtd")],
    ids=str,
)
def test_layouts(target, shape, layout):
    check_rope(target, *normal(FLOAT32, shape), layout=layout)


@both_pairings
@pytest.mark.parametrize("view", VIEWS)
def test_strides(target, view, interleaved):
    check_rope(target, VIEWS[view](*normal(FLOAT16, SHAPE)), interleaved=interleaved)


def test_broadcast_input(target):
    check_rope(target, np.broadcast_to(*normal(FLOAT32, 64), SHAPE))


@pytest.mark.parametrize("shape", [(0, 3, 5, 8), (2, 0, 5, 8), (2, 3, 0, 8)], ids=str)
def test_empty(target, shape):
    check_rope(target, np.zeros(shape, FLOAT32))


@both_pairings
@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(80, 20), (128, 64), (7, 6), (64, 2), (8, 0)])
def test_the_rest_passes_through(target, head_dim, rotary_dim, interleaved):
    (x,) = normal(FLOAT16, (2, 3, 5, head_dim))
    for result in check_rope(target, x, rotary_dim=rotary_dim, interleaved=interleaved, offset=3):
        assert_array_equal(result[..., rotary_dim:], x[..., rotary_dim:])


@pytest.mark.every_library
@pytest.mark.parametrize("offset", [0, -7, [3, 9], int32([3, 9])], ids=["none", "int", "list", "array"])
@pytest.mark.parametrize("shape", [(19,), (2, 19)], ids=str)
def test_positions_and_offsets(target, shape, offset):
    positions = np.random.default_rng(0).integers(-50, 5000, shape)
    check_rope(target, *normal(FLOAT32, SHAPE), positions, offset=offset)


@pytest.mark.parametrize("spelling", ["list", "int16", "uint32", "float32", "strided"])
def test_positions_in_any_spelling(target, spelling):
    (x,), positions = normal(FLOAT32, SHAPE), np.random.default_rng(0).integers(0, 5000, (2, 19))
    spell = {"list": np.ndarray.tolist, "strided": VIEWS["transposed"]}.get(spelling, lambda p: p.astype(spelling))
    assert_same_bits(target.call(ua.rope, x, spell(positions)), target.call(ua.rope, x, positions))


def test_an_offset_for_each_sequence_is_a_call_for_each(target):
    (x,) = normal(FLOAT32, (2, 3, 1, 64))
    apart = [target.call(ua.rope, x[b : b + 1], offset=offset) for b, offset in enumerate([3, 9])]
    assert_array_equal(target.call(ua.rope, x, offset=[3, 9]), np.concatenate(apart))


@pytest.mark.parametrize("base", [500000.0, 1.0, 0.01, 100])
def test_bases(target, base):
    check_rope(target, *normal(FLOAT32, SHAPE), base=base, offset=1000)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("source", ["base", "list", "array"])
def test_the_angle_is_as_accurate_far_out(target, dtype, source):
    freqs = np.geomspace(7.0, 1e-7, 32) * np.where(np.arange(32) == 5, -1, 1)
    options = {"base": {}, "list": {"freqs": freqs.tolist()}, "array": {"freqs": freqs.astype(dtype)}}[source]
    (x,) = normal(dtype, SHAPE)
    check_rope(target, x, offset=10**7, **options)
    check_rope(target, x, np.arange(19) * 10**6 - 10**7, **options)


def test_positions_beyond_int32(target):
    check_rope(target, *normal(FLOAT32, SHAPE), np.arange(19) + 2**31 - 9, offset=2**32)


@pytest.mark.parametrize(("dtype", "position"), [(BFLOAT16, 256), (FLOAT16, 2048), (FLOAT32, 2**24)], ids=str)
def test_positions_that_the_dtype_cannot_tell_apart(target, dtype, position):
    y, _ = check_rope(target, np.ones((2, 64), dtype), offset=position)
    assert abs(float(y[0, 0]) - float(y[1, 0])) > 0.1


@both_pairings
@pytest.mark.parametrize(
    ("dtype", "table_dtype", "table_shape"),
    [
        pytest.param(FLOAT32, FLOAT32, (19, 32), marks=pytest.mark.every_library),
        (FLOAT16, FLOAT16, (2, 19, 32)),
        (BFLOAT16, FLOAT32, (2, 19, 10)),
        (FLOAT64, FLOAT64, (19, 10)),
    ],
    ids=str,
)
def test_tables_are_used_as_they_are(target, dtype, table_dtype, table_shape, interleaved):
    """Their amplitude is not 1, so the transpose that backward applies is not the inverse."""
    cos, sin = normal(table_dtype, table_shape, table_shape, seed=1)
    options = {"rotary_dim": 2 * table_shape[-1], "interleaved": interleaved}
    check_rope(target, *normal(dtype, SHAPE), cos=cos, sin=sin, **options)


@pytest.mark.parametrize("view", ["transposed", "misaligned", "slice-of-fused"])
def test_table_strides(target, view):
    cos, sin = normal(FLOAT32, (19, 32), (19, 32), seed=1)
    check_rope(target, *normal(FLOAT32, SHAPE), cos=VIEWS[view](cos), sin=sin)


@both_pairings
@pytest.mark.parametrize(
    ("layout", "shape", "options"),
    [
        ("bhtd", (2, 19, 64), {}),
        pytest.param("bhtd", (30, 64), {"offset": 11}, marks=[pytest.mark.every_library, pytest.mark.cuda_stand_in]),
        ("bhtd", (2, 30, 32), {"offset": int32([11, 0])}),
        ("bhtd", (1, 1, 7, 32), {"positions": np.arange(38).reshape(2, 19) % 5, "offset": 2}),
        ("bhtd", (2, 3, 19, 32), {}),
        pytest.param("bthd", (1, 9, 19, 64), {"positions": [8, 0, 8]}, marks=pytest.mark.cuda_stand_in),
        ("bthd", (2, 3, 1, 32), {}),
    ],
    ids=str,
)
def test_tables_as_models_keep_them(target, layout, shape, options, interleaved):
    cos, sin = normal(FLOAT16, shape, shape, seed=1)
    check_rope(target, *normal(FLOAT16, SHAPE), cos=cos, sin=sin, layout=layout, interleaved=interleaved, **options)


@pytest.mark.every_library
@pytest.mark.parametrize("wrong", [-1, 5, 2**32])
def test_a_row_that_the_tables_lack(target, wrong):
    (x, cos, sin), positions = normal(FLOAT32, (3, 8), (5, 4), (5, 4)), np.array([4, wrong, 0])
    target.call(ua.rope, x, [4, 1, 0], cos=cos, sin=sin)  # a call that has a plan is checked too
    with pytest.raises(ValueError, match=f"5 rows of cos and sin, got {wrong}"):
        target.call(ua.rope, x, positions.tolist(), cos=cos, sin=sin)
    if not target.reads_values:
        assert np.isnan(target.call(ua.rope, x, positions, cos=cos, sin=sin)).all(-1).tolist() == [False, True, False]


@pytest.mark.every_library
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("source", ["base", "list", "array"])
def test_fractional_positions(target, dtype, source):
    freqs = np.geomspace(700.0, 1e-7, 32) * np.where(np.arange(32) == 5, -1, 1)
    options = {"base": {"base": 0.01}, "list": {"freqs": freqs.tolist()}, "array": {"freqs": freqs.astype(dtype)}}
    x, positions = normal(dtype, SHAPE, (2, 19))
    check_rope(target, x, positions * 100, offset=10**7, **options[source])
    check_rope(target, x, (np.arange(19) / 3 + 10**7).tolist(), **options[source])


def test_known_values(target):
    y = target.call(ua.rope, np.array([[1, 0, 1, 0]], FLOAT32), [1])
    assert_close(y, [[math.cos(1), math.sin(1), math.cos(0.01), math.sin(0.01)]], FORWARD[FLOAT32])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_position_zero_changes_nothing(target, dtype):
    (x,) = normal(dtype, (2, 3, 1, 64))
    assert_same_bits(target.call(ua.rope, x), x)


def test_backward_undoes_forward(target):
    (x,) = normal(FLOAT32, SHAPE)
    y = target.call(ua.rope, x, offset=12345)
    assert_close(target.call(ua.rope_backward, y, offset=12345), x, FORWARD[FLOAT32])


@pytest.mark.every_library
@both_pairings
@pytest.mark.parametrize(("layout", "rotary_dim"), [("bhtd", 64), ("bthd", 20)])
def test_out(target, layout, rotary_dim, interleaved):
    options = {"layout": layout, "rotary_dim": rotary_dim, "interleaved": interleaved, "offset": 5}
    check_in_place(target, "rope", *normal(FLOAT32, SHAPE), **options)
