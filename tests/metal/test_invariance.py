"""What `invariant=True` rests on in Metal's kernels, and what it costs."""

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.checks import assert_same_bits
from tests.conformance.inputs import FLOAT16, FLOAT32, Shape
from unified_attn.backends import metal
from unified_attn.backends.metal.attention.tiling import MAX_SHARED_BYTES, MAX_THREADS, Footprint, tiling_of
from unified_attn.backends.metal.gpu import Gpu, TunedTile
from unified_attn.plans import prepared

from .attention_counts import work_of
from .helpers import standin_only


def problem_of(shape, dtype=FLOAT16, **options):
    return prepared(ua.attention, *shape.arrays(dtype)[:3], **options, backend="cpu").problem


def attend(q, k, v, **options):
    return ua.attention(q, k, v, **options, invariant=True, return_lse=True, backend="metal")


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_tiles_have_one_width_for_any_number_of_rows(dtype):
    for dim in range(8, 600, 24):
        shapes = (Shape(1, 8, 1, queries, 1, dim) for queries in (1, 2, 4, 8, 9))
        tilings = {tiling_of("forward", problem_of(shape, dtype, invariant=True), Gpu()) for shape in shapes}
        assert len({(x.matrix, x.columns) for x in tilings}) == 1
        footprint = Footprint.of("forward", dtype.name, dim, dim)
        assert all(x.threads <= MAX_THREADS for x in tilings)
        assert all(footprint.shared_bytes(x) <= MAX_SHARED_BYTES for x in tilings if x.matrix)


def test_saved_tiles_are_not_used():
    tuned = Gpu(tiles=(TunedTile("forward", "float16", 64, 16, 8),))
    assert tiling_of("forward", problem_of(Shape()), tuned).columns == 8
    assert tiling_of("forward", problem_of(Shape(), invariant=True), tuned).columns == 32


@pytest.mark.parametrize(("dtype", "head_dim"), [(FLOAT16, 64), (FLOAT32, 261)], ids=["matrix", "plain"])
def test_a_decoded_row_is_the_prefilled_one_whatever_lies_before_its_window(dtype, head_dim):
    q, k, v, _ = Shape(1, 2, 1, 70, 70, head_dim).arrays(dtype)
    prefilled = attend(q, k, v, window=(40, 0))
    k[:, :, :20] = v[:, :, :20] = np.nan
    decoded = attend(q[:, :, 60:61], k[:, :, :61], v[:, :, :61], window=(40, 0))
    assert_same_bits(decoded, tuple(x[:, :, 60:61] for x in prefilled))


def test_hidden_values_do_not_choose_the_sign_of_a_zero():
    """Key 32 takes all the weight, so the sum so far becomes -0. Its value is -0, and the keys after it add -0."""
    q, k, v = np.ones((1, 1, 70, 64), FLOAT16), np.zeros((1, 1, 70, 64), FLOAT16), -np.ones((1, 1, 70, 64), FLOAT16)
    k[:, :, 32], v[:, :, 32] = 30, -0.0
    prefilled = attend(q, k, v, causal=True)
    decoded = attend(q[:, :, 32:33], k[:, :, :33], v[:, :, :33], causal=True)
    assert_same_bits(decoded, tuple(x[:, :, 32:33] for x in prefilled))


def test_decoding_has_one_threadgroup_for_each_kv_head():
    shape = Shape(1, 32, 8, 1, 8192, 16)
    split, whole = (metal.choose(problem_of(shape, invariant=x), Gpu()).steps[0] for x in (False, True))
    assert (split.pieces[0].groups, whole.pieces[0].groups) == ((1, 8, 64), (1, 8, 1))


@standin_only
@pytest.mark.parametrize("queries", [1, 70])
def test_causal_attention_reads_and_multiplies_no_more(queries):
    arrays = Shape(1, 2, 1, queries, 96).arrays(FLOAT16)[:3]
    usual, invariant = (work_of(*arrays, causal=True, invariant=x)["forward"] for x in (False, True))
    assert invariant.bytes_read["in_k"] == usual.bytes_read["in_k"]
    assert invariant.multiplies == usual.multiplies
