"""The plans of the CUDA backend as nodes of MLX's graph: on an NVIDIA GPU, or else on the stand-in."""

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance import targets
from unified_attn import oracle

pytestmark = pytest.mark.one_in(3)

mx = pytest.importorskip("mlx.core")


@pytest.fixture(scope="module", autouse=True)
def gpu():
    with targets.opened("cuda-mlx", may_stand_in=True) as target:
        yield target


def normal(*shape, dtype=mx.bfloat16, seed=0):
    return mx.array(np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(dtype)


def wide(x):
    return np.array(x.astype(mx.float32), np.float64)


def assert_same_bits(found, expected):
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_array_equal(wide(x), wide(y))


def causal(q, k, v):
    return ua.attention(q, k, v, causal=True)


def both_passes(q, k, v, dout):
    (out,), gradients = mx.vjp(causal, [q, k, v], [dout])
    return out, *gradients


def attention_inputs(q_len=130, kv_len=130, dtype=mx.bfloat16):
    return [normal(2, 2, n, 64, dtype=dtype, seed=seed) for seed, n in enumerate((q_len, kv_len, kv_len, q_len))]


def one_element_in(x):
    """Row-major, and nearly all of its buffer, so `mx.contiguous` leaves it where it is."""
    return mx.concatenate([mx.zeros(1, x.dtype), x.flatten()])[1:].reshape(x.shape)


LAYOUTS = {
    "token-major": lambda x: mx.contiguous(x.swapaxes(1, 2)).swapaxes(1, 2),
    "start-of-a-cache": lambda x: mx.concatenate([x, mx.full(x.shape, np.nan, x.dtype)], 2)[:, :, : x.shape[2]],
    "misaligned": one_element_in,
    "transposed": lambda x: mx.contiguous(x.swapaxes(2, 3)).swapaxes(2, 3),
    "reversed": lambda x: mx.contiguous(x[:, :, ::-1])[:, :, ::-1],
    "odd-rows": lambda x: mx.concatenate([x, x[..., :1]], 3)[..., :-1],
}


@pytest.mark.parametrize(
    ("lengths", "dtype", "tolerance"),
    [
        ((130, 130), mx.bfloat16, 0.04),
        ((2, 700), mx.bfloat16, 0.04),
        ((130, 2100), mx.bfloat16, 0.04),
        ((130, 130), mx.float32, 2e-5),
    ],
    ids=["tensor-maps", "decoding", "split-keys", "shared-results"],
)
def test_both_passes_of_attention_match_the_oracle(lengths, dtype, tolerance):
    inputs = attention_inputs(*lengths, dtype)
    assert ua.plan(ua.attention, *inputs[:3], causal=True).backend == "cuda"
    q, k, v, dout = map(wide, inputs)
    out, lse = oracle.attention(q, k, v, causal=True, return_lse=True)
    expected = out, *oracle.attention_backward(dout, q, k, v, out, lse, causal=True)[:3]
    for found, exact in zip(both_passes(*inputs), expected, strict=True):
        np.testing.assert_allclose(wide(found), exact, atol=tolerance)


@pytest.mark.parametrize("lengths", [(130, 130), (2, 700)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_how_the_arrays_lie_changes_no_bit(layout, lengths):
    inputs = attention_inputs(*lengths)
    assert_same_bits(both_passes(*map(LAYOUTS[layout], inputs)), both_passes(*inputs))


def test_a_broadcast_array_is_read_as_its_copy():
    q, k, v, _ = attention_inputs()
    k, v = (mx.broadcast_to(x[:1], x.shape) for x in (k, v))
    assert_same_bits([causal(q, k, v)], [causal(q, mx.contiguous(k), mx.contiguous(v))])


@pytest.mark.parametrize("change", [one_element_in, lambda x: mx.contiguous(x.T).T])
def test_a_dense_operand_may_lie_anywhere(change):
    x = normal(5, 1001)
    assert_same_bits([ua.softmax(change(x))], [ua.softmax(x)])
    np.testing.assert_allclose(wide(ua.softmax(x)), oracle.softmax(wide(x)), rtol=2**-8)


def test_the_gradients_can_be_evaluated_one_by_one():
    inputs = attention_inputs()
    together = both_passes(*inputs)
    mx.eval(together)
    assert_same_bits(both_passes(*inputs)[::-1], together[::-1])


def test_a_compiled_step_follows_its_inputs_and_their_strides():
    step, inputs = mx.compile(both_passes), attention_inputs()
    for arrays in (inputs, [LAYOUTS["token-major"](x) for x in inputs[::-1]]):
        assert_same_bits(step(*arrays), both_passes(*arrays))


def test_vmap_gives_each_call_its_own_result():
    q, k, v, _ = attention_inputs()
    mapped = mx.vmap(causal, (0, None, None))(mx.stack([q, -q]), k, v)
    assert_same_bits(mapped, [causal(q, k, v), causal(-q, k, v)])


def test_an_int_operand_may_change_from_call_to_call():
    x = normal(1, 2, 5, 64, dtype=mx.float32)
    results = {offset: ua.rope(x, offset=offset) for offset in (3, 2**33 + 5)}
    for offset, found in results.items():
        np.testing.assert_allclose(wide(found), oracle.rope(wide(x), offset=offset), atol=1e-5)


def test_float64_reaches_the_kernels_if_asked():
    x = np.random.default_rng(0).standard_normal((3, 50))
    found = ua.softmax(mx.array(x, mx.float64), backend="cuda")
    np.testing.assert_allclose(np.array(found), oracle.softmax(x), rtol=1e-13)


def test_a_growing_cache_compiles_nothing(gpu):
    q, k, v, _ = attention_inputs(2, 700)
    causal(q, k[:, :, :690], v[:, :, :690])
    built = gpu.kernels_built()
    causal(q, k[:, :, :691], v[:, :, :691])
    assert gpu.kernels_built() == built
