"""What is the CUDA tangent kernels' own: their tiles, their centring, and the products that they leave out."""

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.checks import GRADIENT, assert_close
from tests.conformance.inputs import BFLOAT16, FLOAT16, FLOAT32, Shape, normal
from tests.conformance.tangents import check_tangents, expected_tangents, random_tangents, run_tangents
from unified_attn.integers import ceil_div
from unified_attn.ops.attention_op import ATTENTION_TANGENT


def check_among_scattered_blocks(cuda, dtype, q_len, kv_len, dims, moving, density):
    q, k, v, dout = Shape(1, 2, 1, q_len, kv_len, *dims).arrays(dtype)
    keep = np.random.default_rng(0).random((1, 2, ceil_div(q_len, 32), ceil_div(kv_len, 32))) < density
    mask, tangents = ua.block_mask(cuda.put(keep), q_len, kv_len, block_size=32), random_tangents(q, k, v, {}, moving)
    check_tangents(cuda, q, k, v, dout, tangents=tangents, mask=mask, causal=True)


@pytest.mark.every_path
@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_scattered_blocks(cuda, dtype):
    shape = Shape(1, 4, 2, 300, 420, 32)
    for size, density in ((128, 0.4), (32, 0.15)):
        keep = np.random.default_rng(size).random((1, 4, -(-300 // size), -(-420 // size))) < density
        mask = ua.block_mask(cuda.put(keep), 300, 420, block_size=size)
        check_tangents(cuda, *shape.arrays(dtype), mask=mask, causal=True)


@pytest.mark.every_path
@pytest.mark.parametrize(("dtype", "dims"), [(FLOAT16, (200, 72)), (FLOAT16, (40, 256)), (FLOAT32, (128, 88))], ids=str)
def test_the_widest_heads_on_tensor_cores_in_a_window(cuda, dtype, dims):
    shape = Shape(1, 2, 1, 150, 190, *dims)
    check_tangents(cuda, *shape.arrays(dtype), window=(70, 9), bias=normal(dtype, (150, 190))[0])


@pytest.mark.parametrize(
    ("dims", "moving"),
    [pytest.param((128, 128), "qkv", marks=pytest.mark.cuda_stand_in), ((96, 24), "k"), ((40, 80), "v")],
    ids=str,
)
def test_two_warpgroups_among_scattered_blocks(cuda, dims, moving):
    check_among_scattered_blocks(cuda, BFLOAT16, 200, 270, dims, moving, density=0.4)


@pytest.mark.every_path
@pytest.mark.parametrize(("dtype", "dim"), [(BFLOAT16, 32), (BFLOAT16, 64), (FLOAT32, 32)], ids=str)
def test_one_key_has_all_but_a_millionth_of_each_rows_weight(cuda, dtype, dim):
    """All results are then that small, so any rounding of that key's own terms would be larger than they are."""
    q, k, v, dout = Shape(1, 2, 1, 70, 150, dim).arrays(dtype)
    bias = np.where(np.arange(150) == np.arange(70)[:, None] * 2, 0, -20).astype(FLOAT32)
    check_tangents(cuda, q, k, v, dout, bias=bias, tangents=random_tangents(q, k, v, {}, ["q", "k"]))


@pytest.mark.cuda_stand_in
def test_a_large_tangent_that_all_keys_share_moves_no_weight(cuda):
    q, k, v, dout = Shape(1, 2, 1, 70, 150, 32).arrays(BFLOAT16)
    tangents = random_tangents(q, k, v, {}, ["q", "k"]) | {"bias": np.full((70, 150), 3000, FLOAT32)}
    check_tangents(cuda, q, k, v, dout, bias=np.zeros((70, 150), FLOAT32), tangents=tangents)


def test_a_sink_of_minus_infinity_is_none_in_rows_without_keys_too(cuda):
    sinks = np.array([-np.inf, 30], FLOAT32)
    check_tangents(cuda, *Shape(1, 2, 1, 40, 75, 16).arrays(FLOAT16), sinks=sinks, causal=True, q_offset=-5)


@pytest.mark.cuda_stand_in
def test_products_with_missing_tangents_are_left_out(cuda):
    if not cuda.is_stand_in:
        pytest.skip("only the stand-in counts instructions")
    q, k, v, dout = Shape(1, 1, 1, 64, 64, 16).arrays(FLOAT16)
    one_product = 64 * 64 * 16 // (16 * 8 * 16)
    for moving, products in (("qkv", 6), ("q", 4), ("v", 2)):
        cuda.cuda_stand_in.counts.clear()
        run_tangents(cuda, ATTENTION_TANGENT, q, k, v, dout, random_tangents(q, k, v, {}, moving))
        counts = cuda.cuda_stand_in.counts
        assert sum(count for name, count in counts.items() if name.startswith("mma")) == products * one_product


# On Hopper these run as f16x2. Their queries and keys span two descales.
def float32_arrays(*dims):
    q, k, v, dout = Shape(1, 2, 2, 135, 150, *dims).arrays(FLOAT32)
    return q, k, v, dout, random_tangents(q, k, v, {})


@pytest.mark.parametrize(
    ("dims", "moving"),
    [((128, 128), "qkv"), ((64, 64), "qkv"), ((40, 88), "k"), ((100, 50), "qv"), ((64, 128), "v")],
    ids=str,
)
def test_float32_among_scattered_blocks(cuda, dims, moving):
    check_among_scattered_blocks(cuda, FLOAT32, 140, 200, dims, moving, density=0.5)


@pytest.mark.parametrize("powers", [(-40, -40, -40), (40, 40, 40), (30, -30, 0), (-30, 0, 30)], ids=str)
def test_float32_tangents_of_any_size_beside_their_values(cuda, powers):
    q, k, v, dout, tangents = float32_arrays(64)
    for x, power in zip(tangents.values(), powers, strict=True):
        x *= 2.0**power
        x[:, :, 128:] *= 2**10
    check_tangents(cuda, q, k, v, dout, tangents=tangents)


@pytest.mark.parametrize("name", ["k", "tq", "tv"])
def test_a_float32_head_that_f16x2_cannot_hold_beside_one_that_it_can(cuda, name):
    """The huge token is hidden from all others."""
    q, k, v, dout, tangents = float32_arrays(64)
    (k if name == "k" else tangents[name[1]])[0, 1, 5] *= 2.0**40
    check_tangents(cuda, q, k, v, dout, tangents=tangents, mask=(np.arange(135)[:, None] != 5) & (np.arange(150) != 5))


@pytest.mark.parametrize("zeros", ["v", "tv", pytest.param("both", marks=pytest.mark.cuda_stand_in)])
def test_float32_results_are_made_of_light_keys_beside_a_heavy_one_without_a_value(cuda, zeros):
    q, k, v, dout, tangents = float32_arrays(64)
    tangents = {"v": tangents["v"]} if zeros == "tv" else {"q": tangents["q"]} if zeros == "v" else tangents
    for x in {"v": [v], "tv": [tangents.get("v")], "both": [v, tangents.get("v")]}[zeros]:
        x[:, :, 3] = 0
    options = {"bias": np.where(np.arange(150) == 3, 0, -30).astype(FLOAT32)}
    found = run_tangents(cuda, ATTENTION_TANGENT, q, k, v, dout, tangents, **options)
    expected, _ = expected_tangents(q, k, v, dout, tangents, **options)
    assert_close(found["tout"], expected["tout"], 2 * GRADIENT[FLOAT32])


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("kind", ["sharp", "large-channel"])
def test_float32_with_large_logits(cuda, kind, dim):
    q, k, v, dout, tangents = float32_arrays(dim)
    if kind == "sharp":
        q *= 8
    else:
        q[..., 1] += 15
        k[..., 1] += 15
    check_tangents(cuda, q, k, v, dout, tangents=tangents)
