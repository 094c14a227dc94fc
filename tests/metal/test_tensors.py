"""The tensor path of M5: the stand-in's tensor operations, our kernels on them, and when those are used."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.checks import FORWARD, assert_close, assert_same_bits, check_attention, run_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, FLOAT32, OPTIONS, Shape, int32, option_values
from tests.metal_standin import CompileError, dispatch
from unified_attn.backends.metal import first_use, mlx_launcher

from .attention_counts import our_tensor_rows
from .helpers import gpu_named, normal, piece_flops, standin_only
from .test_standin_is_faithful import run_tiled

pytestmark = [standin_only, pytest.mark.filterwarnings("error")]

SMALL = Shape(2, 4, 2, 40, 70)


@pytest.fixture(autouse=True)
def m5(request):
    if "metal_target" in request.fixturenames:
        request.getfixturevalue("metal_target")  # first, as it names the GPU too
    first_use.has_tensors.cache_clear()
    with gpu_named("Apple M5 Max"):
        yield
    first_use.has_tensors.cache_clear()


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_mlxs_kernel_for_m5_is_right_on_the_standin_and_only_with_its_layout(dtype):
    q, k, v = (normal((2, tokens, 64), dtype, seed) for seed, tokens in enumerate((70, 109, 109)))
    expected = ua.oracle.attention(q, k, v, causal=True)

    def attend():
        return run_tiled("steel_attention_nax.h", "attention_nax", q, k, v, 64, 32, do_causal=1)

    assert_close(attend(), expected, FORWARD[dtype])
    with dispatch.other_tensor_layout():
        assert np.abs(attend().astype(np.float64) - expected).max() > 0.1


@pytest.mark.parametrize(("dtype", "dims"), [(FLOAT16, (128, 128)), (BFLOAT16, (70, 17))], ids=str)
def test_both_passes_with_every_option(metal_target, dtype, dims):
    shape = Shape(*SMALL[:5], *dims)
    with dispatch.counted() as launches:
        check_attention(metal_target, *shape.arrays(dtype), **option_values(OPTIONS, shape, dtype))
    kernels = [x for x in launches if "attention_" in x.name]
    assert sum(x.tensor_multiplies > 0 for x in kernels) >= 5 and not any(x.multiplies for x in kernels)


def kernels_of(shape, dtype=FLOAT16, **options):
    """Of the forward and the backward pass."""
    q, k, v, dout = map(mx.array, shape.arrays(dtype))
    backward = ua.plan(ua.attention_backward, dout, q, k, v, dout, mx.zeros(q.shape[:3]), **options)
    return ua.plan(ua.attention, q, k, v, **options).kernel, backward.kernel


@pytest.mark.parametrize(
    ("shape", "options", "forward"),
    [
        (SMALL, {}, "tensor"),
        (SMALL, {"dtype": FLOAT32}, "matrix"),
        (SMALL._replace(head_dim=136), {}, "matrix"),
        (SMALL._replace(queries=8), {}, "matrix_decode"),
        (SMALL, {"invariant": True}, "matrix"),
        (SMALL, {"tiles": ua.TileConfig(32, 16)}, "matrix"),
    ],
    ids=str,
)
def test_both_passes_take_one_path(shape, options, forward):
    assert kernels_of(shape, **options) == (f"attention_{forward}", f"attention_{forward[:6]}_backward")


def test_an_m4_is_not_even_checked():
    with gpu_named("Apple M4 Max"):
        assert kernels_of(SMALL)[0] == "attention_matrix"
    assert first_use.has_tensors.cache_info().misses == 0


def test_with_another_layout_attention_warns_once_and_is_right(metal_target):
    with dispatch.other_tensor_layout():
        with pytest.warns(RuntimeWarning, match="without its neural accelerators") as caught:
            check_attention(metal_target, *SMALL.arrays(FLOAT16), causal=True)
        assert len(caught) == 1


def test_tensor_operations_that_do_not_compile_are_left_out_quietly(monkeypatch):
    def compiled(shader, real=mlx_launcher.compiled):
        if "MetalPerformancePrimitives" in shader.header:
            raise CompileError("no such header")
        return real(shader)

    monkeypatch.setattr(mlx_launcher, "compiled", compiled)
    assert kernels_of(SMALL) == ("attention_matrix", "attention_matrix_backward")


@pytest.mark.parametrize("metal_target", ["metal-mlx"], indirect=True)
def test_packed_sequences_have_the_same_bits_in_pieces(metal_target):
    arrays = [x[0].swapaxes(0, 1) for x in Shape(1, 2, 1, 100, 150, 32).arrays(FLOAT16)]
    arrays += [int32([0, 3, 71, 100]), int32([0, 20, 25, 150])]
    whole = check_attention(metal_target, *arrays, causal=True)
    with piece_flops(1):
        assert_same_bits(run_attention(metal_target, *arrays, causal=True), whole)


@pytest.mark.parametrize("metal_target", ["metal-mlx"], indirect=True)
def test_a_row_with_one_key_gets_no_gradient(metal_target):
    found = check_attention(metal_target, *SMALL._replace(keys=1).arrays(FLOAT16))
    assert not found.dq.any() and not found.dk.any()


@pytest.mark.parametrize("metal_target", ["metal-mlx"], indirect=True)
def test_rounded_gradients_do_not_reach_dq_through_a_part_that_the_keys_share(metal_target):
    q, k, v, dout = SMALL.arrays(FLOAT16)
    check_attention(metal_target, q, k + 20 * normal((SMALL.head_dim,), FLOAT16), v, dout)


def test_weights_are_rounded_before_a_product_cuts_them():
    """Each weight but the first is just below a number of 11 bits, so cutting would lose a thousandth."""
    q, k, v = np.ones((1, 1, 9, 64), FLOAT16), np.ones((1, 1, 128, 64), FLOAT16), np.ones((1, 1, 128, 64), FLOAT16)
    k[:, :, 0] = 0
    out = ua.attention(*map(mx.array, (q, k, v)), scale=float(np.log(0.5 + 0.99 * 2**-11)) / 64)
    assert (np.array(out) == 1).all()


def test_the_docs_have_our_counts():
    docs = (Path(__file__).parents[2] / "docs" / "metal-kernels.md").read_text(encoding="utf-8").splitlines()
    assert [row for row in our_tensor_rows(64) if row not in docs] == []
