"""Wide float32 heads, whose warps each own a panel of the columns. Without a GPU these run on the stand-in."""

import math
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

import unified_attn as ua
from tests.conformance import targets
from tests.conformance.caches import paged, quantized
from tests.conformance.checks import GRADIENT, assert_close, assert_same_bits, check_attention, run_attention
from tests.conformance.inputs import FLOAT32, FLOAT64, OPTIONS, Shape, int32, normal, option_values
from tests.cuda.attention_calls import both_passes, plan
from tests.cuda.offline import DEVICES, build, spilled_bytes
from tests.cuda.test_families import HOPPER, MMA, check
from unified_attn.backends.cuda.attention.panels import patches

pytestmark = pytest.mark.one_in(3)

VAE, DECODING = Shape(1, 1, 1, 150, 200, 512), Shape(2, 8, 2, 1, 600, 256)
both_formats = pytest.mark.parametrize("shape", [VAE, DECODING._replace(batch=1)], ids=["f16x2", "3xtf32"])


@pytest.fixture
def gpu():
    with targets.opened(HOPPER, may_stand_in=True) as target:
        yield target


def main_kernel(shape, backward):
    """Not in patches, which test_patches.py has."""
    with mock.patch.object(patches, "serves", return_value=False):
        kernels = plan(90, shape, backward, "float32")[1]
    return next(kernel for kernel in kernels if kernel.name.startswith("panels"))


@pytest.mark.parametrize("arch", [80, 86, 90, 120])
@pytest.mark.parametrize("queries", [1, 20, 128, 129, 4096])
def test_both_passes_fit_and_have_one_format(arch, queries):
    for dims in [(132, 132), (256, 256), (260, 8), (16, 512), (512, 512), (576, 512)]:
        plans = [plan(arch, Shape(4, 8, 2, queries, 4096, *dims), backward, "float32") for backward in (False, True)]
        with_many = "panels f16x2" if max(dims) > 256 or arch == 90 else "mma-split"
        expected = "panels 3xtf32" if queries <= 128 else with_many
        for launch, kernels in plans:
            assert launch.kernel.startswith(expected)
            assert max(kernel.shared_bytes for kernel in kernels) <= DEVICES[arch].shared_bytes


@both_passes
@pytest.mark.parametrize(
    "shape",
    [
        *(Shape(1, 1, 1, tokens, tokens, 512) for tokens in (1024, 2048, 4096)),
        Shape(1, 1, 1, 16, 50000, 512),
        Shape(1, 32, 1, 256, 256, 512),
    ],
    ids=str,
)
def test_one_kv_head_fills_the_gpu(shape, backward):
    assert math.prod(main_kernel(shape, backward).grid) >= 0.9 * DEVICES[90].sms


@pytest.mark.parametrize(
    ("shape", "backward"),
    [(Shape(1, 1, 1, 4096, 4096, 512), False), (Shape(1, 1, 1, 4096, 4096, 512), True), (DECODING, False)],
    ids=str,
)
def test_no_sums_are_spilled(shape, backward):
    """A few addresses are. Sums would take hundreds of bytes."""
    assert spilled_bytes(build(90, main_kernel(shape, backward).module).log) < 100


@pytest.mark.parametrize(
    ("name", "shape", "kernels"),
    [
        (HOPPER, VAE, ("f16x2 32x16", "f16x2 16x16")),
        (HOPPER, Shape(12, 2, 2, 130, 100, 320, 72), ("f16x2 64x16", "f16x2 32x16")),
        (HOPPER, DECODING, ("3xtf32 16x16", "3xtf32 32x16")),
        (MMA, Shape(1, 24, 1, 2, 300, 576, 512), ("3xtf32 32x16", "3xtf32 16x16")),
    ],
    ids=["vae", "tall", "decoding", "latent"],
)
def test_each_tiling(name, shape, kernels):
    check(name, shape.arrays(FLOAT32), kernels, causal=True)


@pytest.mark.parametrize("shape", [Shape(2, 4, 2, 130, 150, 260), Shape(2, 4, 2, 9, 300, 136, 200)], ids=str)
def test_every_option(gpu, shape):
    check_attention(gpu, *shape.arrays(FLOAT32), **option_values(OPTIONS, shape, FLOAT32))


@pytest.mark.parametrize(
    ("name", "names"),
    [(HOPPER, ()), (HOPPER, OPTIONS), (MMA, ["causal"]), ("cuda-mlx", ["causal"])],
    ids=["plain", "every option", "mma", "mlx"],
)
def test_many_short_heads_store_their_dscores(name, names):
    shape = Shape(34, 2, 1, 37, 50, 260, 40)
    launch, kernels = plan(90, shape, True, "float32")
    assert kernels[-1].name == "panels_dq"
    assert launch.workspace_bytes <= 2 * shape.arrays(FLOAT32)[0].nbytes
    with targets.opened(name, may_stand_in=True) as target:
        check_attention(target, *shape.arrays(FLOAT32), **option_values(names, shape, FLOAT32))


@pytest.mark.parametrize("queries", [[1, 40, 0, 2], [170, 1, 0, 130]], ids=["3xtf32", "f16x2"])
def test_packed_sequences_with_rubbish_behind_them(queries):
    sums = [int32(np.cumsum([0, *lengths])) for lengths in (queries, [150, 300, 5, 0])]
    q_shape, kv_shape = (sum(queries) + 3, 2, 260), (458, 1, 260)
    arrays = normal(FLOAT32, q_shape, kv_shape, kv_shape, q_shape)
    for x in arrays:
        x[-3:] = np.nan
    with targets.opened(HOPPER, may_stand_in=True) as target:
        check_attention(target, *arrays, *sums, causal=True)


@pytest.mark.parametrize("format", [None, "int4", "fp8"])
def test_a_cache_is_read_where_it_is(gpu, format):
    q, k, v, _ = Shape(2, 8, 2, 2, 300, 320, 256).arrays(FLOAT32)
    lengths = int32([295, 150])
    k, v, table = paged(quantized(k, format, 64), quantized(v, format, 64), 16, lengths)
    options, found = {"block_table": table, "kv_lengths": lengths, "causal": True}, []
    check_attention(gpu, q, k, v, **options)
    gpu.call(lambda *args, **kwargs: found.append(ua.plan(ua.attention, *args, **kwargs).kernel), q, k, v, **options)
    assert found == ["panels 3xtf32 16x16"]


def test_a_decoded_sequence_has_the_same_bits_in_any_batch(gpu):
    q, k, v, _ = DECODING._replace(batch=9).arrays(FLOAT32)
    alone, among = (run_attention(gpu, q[:n], k[:n], v[:n], causal=True).out for n in (1, 9))
    assert_same_bits(alone, among[:1])


@both_formats
def test_both_passes_round_the_logits_alike(gpu, shape):
    """Each query has a logit of 1e5 with one key. An ulp of difference would take 1% off its weight."""
    _, k, v, dout = shape.arrays(FLOAT64)
    k *= (1e5 * shape.head_dim**0.5) ** 0.5 / np.linalg.norm(k, axis=-1, keepdims=True)
    q = k[:, :, : shape.queries].repeat(shape.heads // shape.kv_heads, axis=1)
    arrays = [x.astype(FLOAT32) for x in (q, k, v, dout)]
    actual, expected = (run_attention(side, *arrays, causal=True) for side in (gpu, None))
    assert_close(actual.dv, expected.dv, GRADIENT[FLOAT32], "dv")


@both_formats
def test_a_huge_value_leaves_the_other_columns_alone(gpu, shape):
    """f16x2 cannot hold both, so it must leave the head to the SIMT kernels."""
    q, k, v, _ = shape.arrays(FLOAT32)
    v[..., 100, -1] = 1e12
    actual, expected = (run_attention(side, q, k, v, causal=True).out for side in (gpu, None))
    assert_close(actual[..., :-1], expected[..., :-1], 2e-6, "out")


def test_with_few_queries_a_key_with_all_the_weight_leaves_no_gradient(gpu):
    """dout·v and dout·out must cancel exactly."""
    q, k, v, dout = DECODING.arrays(FLOAT32)
    q[..., 0], k[..., 77, 0] = 100, 100
    result = run_attention(gpu, q, k, v, dout, causal=True)
    assert result.dv.any() and not result.dq.any() and not result.dk.any()
