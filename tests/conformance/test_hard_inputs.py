"""Attention on inputs far from unit normal, beside PyTorch's fused backends and the plain formula."""

import functools

import numpy as np
import pytest

from .checks import (
    FORWARD,
    GRADIENT,
    assert_close,
    assert_same_bits,
    check_attention,
    norm,
    relative_error,
    run_attention,
)
from .hard_inputs import KINDS, hard_input
from .inputs import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, Shape, int32, normal
from .peers import RESULTS, fused_backends, plain_formula

pytestmark = [pytest.mark.every_path, pytest.mark.one_in(19)]

# The plain formula below has no grouped heads.
LONG, DECODING, SHORT = Shape(2, 2, 2, 70, 150), Shape(2, 2, 2, 2, 300), Shape(4, 2, 2, 32, 32, 16)
every_float32_kernel = pytest.mark.parametrize("shape", [LONG, DECODING, SHORT], ids=["long", "decoding", "short"])

# Between them these reach every kernel family on every path. The second of each is whether it is causal.
FAMILIES = [
    (Shape(1, 2, 2, 300, 300), True),
    (Shape(2, 4, 4, 4, 600), False),  # decoding
    (Shape(32, 2, 2, 32, 32, 16), True),  # short
    *(
        pytest.param(*case, marks=pytest.mark.large)
        for case in [
            (Shape(2, 2, 2, 640, 640, 128), False),
            (Shape(1, 4, 4, 256, 1160), False),  # two blocks share a tile's keys
            (Shape(1, 1, 1, 128, 4096), False),  # more blocks do
            (Shape(2, 8, 8, 2, 1100, 128), False),  # decoding, too wide for a whole head's gradients in a block
            (Shape(4, 2, 2, 100, 100, 32), False),  # short, forward
            (Shape(1, 2, 2, 300, 300, 256), True),
            (Shape(4, 2, 2, 130, 130, 320), False),  # wide
            (Shape(4, 4, 4, 4, 600, 256), False),  # decoding, in float32 by panels
        ]
    ),
]


def errors_and_bounds(target, kind, shape, dtype, causal, seed):
    """By result: our error, and the most that it may be."""
    arrays, bias = hard_input(kind, shape, dtype, seed)
    peers = fused_backends(target, *arrays, bias, causal).values()
    actual, expected = (run_attention(side, *arrays, bias=bias, causal=causal) for side in (target, None))
    plain = functools.cache(lambda: plain_formula(*arrays, bias, causal))
    found = {}
    for name in RESULTS:
        exact = getattr(expected, name)
        best = min(relative_error(peer[name], exact) for peer in peers)
        if kind == "huge_bias" or best == np.inf:  # where the fused backends fail, the plain formula is the measure
            with np.errstate(all="ignore"):
                best = min(best, relative_error(plain()[name], exact))
        tolerance = (FORWARD if name == "out" else GRADIENT)[dtype]
        found[name] = relative_error(getattr(actual, name), exact), max(1.5 * best, tolerance)
    return found


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize(("shape", "causal"), FAMILIES, ids=str)
def test_no_error_is_much_above_that_of_pytorchs_best_fused_backend(target, pytestconfig, shape, causal, dtype, kind):
    """The stand-in is slow, so there each dtype has a seed of its own."""
    if kind == "tiny_values" and target.backend == "metal" and dtype != FLOAT16:
        pytest.skip("some of the values are subnormal, which Apple GPUs flush to zero")
    seeds = range(pytestconfig.getoption("examples") or 4)
    for seed in seeds[DTYPES.index(dtype) :: 3] if target.is_stand_in else seeds:
        for name, (error, bound) in errors_and_bounds(target, kind, shape, dtype, causal, seed).items():
            assert error <= bound, f"{name}, seed {seed}: relative error {error:.3g} exceeds {bound:.3g}"


def check_against_the_plain_formula(target, arrays, dtype, parts=(...,)):
    """Each of `parts` is measured alone, so that a large one cannot hide a small one."""
    arrays = [x.astype(dtype) for x in arrays]
    actual, expected = run_attention(target, *arrays), run_attention(None, *arrays)
    for name, plain in plain_formula(*arrays).items():
        for part in parts:
            exact = getattr(expected, name)[part]
            plain_error = relative_error(plain[part], exact)
            assert plain_error < 0.5, "the case is beyond the dtype"
            tolerance = max(2 * plain_error, (FORWARD if name == "out" else GRADIENT)[dtype])
            assert_close(getattr(actual, name)[part], exact, tolerance, f"{name}[{part}]")


def large_logits(q, k, v, dout):
    return 3 * q, 3 * k, v, dout


def common_offset(q, k, v, dout):
    """Keys share a large component, as a trained model's do: the logits are large and their differences are not."""
    return q + 2, k + 4, v, dout


def outlier_channels(q, k, v, dout):
    gain = np.where(np.arange(q.shape[-1]) % 32 == 5, 6, 1)
    return q * gain, k * gain, v * gain, dout


def heavy_tails(*arrays):
    rng = np.random.default_rng(1)
    return [x + 10 * rng.standard_normal(x.shape) * (rng.random(x.shape) < 0.01) for x in arrays]


def rising_logits(q, k, v, dout):
    """Each tile raises the running maximum."""
    return q + 1, k + np.linspace(-4, 4, k.shape[-2])[:, None], v, dout


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("make", [large_logits, common_offset, outlier_channels, heavy_tails, rising_logits])
def test_harder_distributions(target, make, dtype):
    check_against_the_plain_formula(target, make(*LONG._replace(batch=1).arrays(FLOAT64)), dtype)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
def test_logits_beyond_the_range_of_float16(target, dtype):
    """Each query points at one key, with a logit near 300,000."""
    _, k, v, _ = LONG._replace(batch=1).arrays(FLOAT64)
    k = (200 * np.sign(k)).astype(dtype)
    out = run_attention(target, k[:, :, :140:2], k, v.astype(dtype)).out
    assert_close(out, v.astype(dtype)[:, :, :140:2], FORWARD[dtype])


@every_float32_kernel
@pytest.mark.parametrize("logit", [1e2, 1e4])
def test_float32_logits_that_are_all_large_and_close_together(target, shape, logit):
    q, k, v, dout = shape.arrays(FLOAT64)
    q[..., 0] = k[..., 0] = (logit * shape.head_dim**0.5) ** 0.5
    check_against_the_plain_formula(target, [q, k, v, dout], FLOAT32)


@every_float32_kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("logit", [2e3, 1e5, 1e7])
def test_gradients_where_one_key_takes_all_the_weight(target, shape, dtype, logit):
    """The weight must come back from lse as 1. Then dv is dout, and dq and dk are the rounding of terms that cancel."""
    _, k, v, dout = shape._replace(batch=1).arrays(dtype)
    scale = 0.3  # its products round, unlike those of a power of two
    k = (k * (logit / scale) ** 0.5 / np.linalg.norm(k.astype(FLOAT64), axis=-1, keepdims=True)).astype(dtype)
    actual = run_attention(target, k[:, :, : shape.queries], k, v, dout, scale=scale)
    assert_close(actual.dv[:, :, : shape.queries], dout, GRADIENT[dtype], "dv")
    terms = norm(dout) * (logit * scale) ** 0.5
    assert max(norm(actual.dq), norm(actual.dk)) < GRADIENT[dtype] * terms


@pytest.mark.large
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("dim", [64, 128])
def test_the_largest_weight_is_exact_wherever_its_key_lies(target, dtype, dim):
    """Each query has a logit of 20 with its own key. Were that weight rounded, out would be 100 times further off."""
    _, k, v, dout = Shape(1, 2, 2, 2048, 2048, dim).arrays(FLOAT64)
    k *= (20 * dim**0.5) ** 0.5 / np.linalg.norm(k, axis=-1, keepdims=True)
    arrays = [x.astype(dtype) for x in (k, k, v, dout)]
    actual, expected = (run_attention(side, *arrays, causal=True) for side in (target, None))
    assert_close(actual.out, expected.out, 1.5 * relative_error(expected.out.astype(dtype), expected.out), "out")
    assert_close(actual.dq, expected.dq, 1.5, "dq")  # the rounded output no longer knows of the other keys


@every_float32_kernel
@pytest.mark.parametrize("gap", [12, 20, 30, 60])
@pytest.mark.parametrize("key", [0, -1], ids=["first", "last"])
def test_float32_beside_a_sink_without_a_value(target, shape, gap, key):
    """Logits are exact here, so that only the lightness of the other weights is at stake."""
    q, k, v, dout = shape.arrays(FLOAT32)
    q[..., 0], k[..., 0], k[..., key, :], v[..., key, :] = 1, 0, 0, 0
    k[..., key, 0] = gap * shape.head_dim**0.5
    actual, expected = (run_attention(side, q, k, v, dout) for side in (target, None))
    rounding = max(gap / 30, 1)  # of a logit's distance from the largest
    assert_close(actual.out, expected.out, rounding * FORWARD[FLOAT32], "out")
    for name in RESULTS[1:]:
        assert_close(getattr(actual, name), getattr(expected, name), GRADIENT[FLOAT32], name)


@every_float32_kernel
def test_float32_under_a_learned_sink_that_takes_all_the_weight(target, shape):
    check_attention(target, *shape.arrays(FLOAT32), sinks=np.full(shape.heads, 30, FLOAT32))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("gain", [1e4, 1e6, 1e9, 1e12])
@pytest.mark.parametrize("which", [[0], [1], [2], [3], [0, 1, 2]], ids=["q", "k", "v", "dout", "qkv"])
@pytest.mark.parametrize("shape", [Shape(1, 2, 1, 200, 200), SHORT], ids=["long", "short"])
def test_a_huge_token_leaves_the_rows_before_it_alone(target, shape, which, gain, dtype):
    arrays, token = shape.arrays(dtype), shape.keys // 2
    expected = run_attention(None, *arrays, causal=True)
    for index in which:
        arrays[index][:, :, token] *= gain
    actual = run_attention(target, *arrays, causal=True)
    assert_close(actual.out[:, :, :token], expected.out[:, :, :token], FORWARD[dtype], "out")
    assert_close(actual.dq[:, :, :token], expected.dq[:, :, :token], GRADIENT[dtype], "dq")


def test_a_huge_token_in_one_packed_float32_sequence(target):
    q, k, v, dout = normal(FLOAT32, (400, 4, 64), (400, 2, 64), (400, 2, 64), (400, 4, 64))
    sums = int32([0, 150, 150, 390])
    v[389, 1] *= 1e12
    actual, expected = (run_attention(side, q, k, v, dout, sums, sums, causal=True) for side in (target, None))
    assert_close(actual.out[:389], expected.out[:389], FORWARD[FLOAT32], "out")
    assert_close(actual.dq[:389], expected.dq[:389], GRADIENT[FLOAT32], "dq")
    assert_close(actual.dv, expected.dv, GRADIENT[FLOAT32], "dv")


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("shape", [Shape(1, 2, 2, 200, 640), DECODING], ids=["long", "decoding"])
@pytest.mark.parametrize("gain", [1e30, 1e36])
def test_huge_values_under_logits_that_leap(target, shape, dtype, gain):
    q, k, v, _ = (np.round(8 * x) / 8 for x in shape.arrays(FLOAT64))  # so that the logits are exact
    q[..., 0], k[..., 0] = 8, 0
    k[..., 200:, 0] = np.array([5, 20])[:, None]
    check_attention(target, *(x.astype(dtype) for x in (q, k, v * gain)))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("softcap", [30.0, 50.0])
def test_logits_near_the_soft_cap(target, dtype, softcap):
    """The cap multiplies any error of its tanh."""
    q, k, v, dout = LONG.arrays(FLOAT64)
    arrays = [x.astype(dtype) for x in (q * softcap / 2, k, v, dout)]
    check_attention(target, *arrays, softcap=softcap)


@pytest.mark.parametrize("shape", [LONG, DECODING, DECODING._replace(head_dim=128)], ids=str)
def test_what_large_logits_add_to_the_error_of_float32_weights(target, shape):
    """Even where the passes round q·k differently, the error grows only as the largest logit does."""
    q, k, v, dout = shape.arrays(FLOAT32)
    arrays, bias = (16 * q, 16 * k, v, dout), np.zeros((shape.queries, shape.keys), FLOAT32)
    actual, expected = run_attention(target, *arrays, bias=bias), run_attention(None, *arrays, bias=bias)
    tolerance = 5e-7 * expected.lse.max()
    assert_close(actual.dv, expected.dv, tolerance, "dv")
    assert_close(actual.dbias, expected.dbias, tolerance, "dbias", floor=norm(expected.dv))


@pytest.mark.parametrize("shape", [LONG, DECODING], ids=["long", "decoding"])
def test_huge_float32_logits_with_a_bias_give_finite_gradients(target, shape):
    """Near 1e12 two ways to round q·k differ by far more than the exponential can bear."""
    q, k, v, dout = shape._replace(batch=1).arrays(FLOAT32)
    bias = np.zeros((shape.queries, shape.keys), FLOAT32)
    result = run_attention(target, q * 2.0**20, k * 2.0**20, v, dout, bias=bias)
    assert all(np.isfinite(x).all() for x in (result.dq, result.dk, result.dv, result.dbias))


@every_float32_kernel
@pytest.mark.parametrize(
    "gains",
    [
        (1, 1, 1e-20, 1),
        (1, 1, 1e15, 1),
        (1e-20, 1e20, 1, 1),
        (1e15, 1e-15, 1, 1),
        (1e-20, 1e-10, 1, 1),
        (1, 1, 1, 1e-20),
    ],
    ids=["tiny-v", "huge-v", "tiny-q-huge-k", "huge-q-tiny-k", "tiny-q-and-k", "tiny-dout"],
)
def test_float32_at_any_scale(target, shape, gains):
    arrays = shape._replace(batch=1).arrays(FLOAT64)
    check_against_the_plain_formula(target, [x * gain for x, gain in zip(arrays, gains, strict=True)], FLOAT32)


@every_float32_kernel
@pytest.mark.parametrize("which", [2, 3], ids=["v", "dout"])
def test_float32_with_one_outlier(target, shape, which):
    arrays = shape._replace(batch=1).arrays(FLOAT64)
    arrays[which][0, 0, 1, 3] = 1e4
    check_against_the_plain_formula(target, arrays, FLOAT32, parts=[..., np.s_[..., 4:]])


@every_float32_kernel
def test_float32_with_batches_and_heads_of_different_scale(target, shape):
    q, k, v, dout = shape._replace(batch=2).arrays(FLOAT64)
    gain = np.array([[1e-12, 1], [1e12, 1e-4]])[..., None, None]
    arrays = [q * gain, k / gain, v * gain[::-1], dout * gain[:, ::-1] ** 0.5]
    check_against_the_plain_formula(target, arrays, FLOAT32, parts=list(np.ndindex(2, 2)))


@pytest.mark.large
@pytest.mark.parametrize("queries", [1, 67])
def test_float32_over_65536_keys(target, queries):
    q, k, v, dout = Shape(1, 1, 1, queries, 65536).arrays(FLOAT64)
    check_against_the_plain_formula(target, [q, k, v, dout], FLOAT32)
    # Values of one sign show an accumulator that rounds towards zero.
    arrays = [x.astype(FLOAT32) for x in (q, k, v + 3)]
    assert_close(run_attention(target, *arrays).out, run_attention(None, *arrays).out, FORWARD[FLOAT32])


@pytest.mark.parametrize(
    ("dtype", "shape"), [(FLOAT16, LONG), (FLOAT32, LONG), (FLOAT32, DECODING), (FLOAT32, SHORT)], ids=str
)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_poisoned_batch_element_leaves_the_others_alone(target, dtype, shape, poison):
    arrays = shape._replace(batch=3, heads=1, kv_heads=1).arrays(dtype)
    clean = run_attention(target, *arrays)
    for x in arrays:
        x[1, 0, 0, 0] = x[1, 0, -1, -1] = poison
    dirty = run_attention(target, *arrays)
    assert not np.isfinite(dirty.out[1]).all()
    assert_same_bits(tuple(x[::2] for x in dirty[:5]), tuple(x[::2] for x in clean[:5]))
