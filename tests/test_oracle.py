"""The oracle against what does not depend on it: known values, PyTorch, finite differences and exact arithmetic."""

import ast
import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from unified_attn import oracle


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


def assert_same(actual, expected):
    assert_allclose(actual, expected, rtol=1e-12, atol=1e-13)


def finite_differences(loss, x, step=1e-6):
    gradient = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        nudge = np.zeros_like(x)
        nudge[index] = step
        gradient[index] = (loss(x + nudge) - loss(x - nudge)) / (2 * step)
    return gradient


@pytest.mark.parametrize("path", sorted(Path(oracle.__file__).parent.glob("oracle*.py")), ids=lambda path: path.stem)
def test_imports_nothing_from_the_package_but_the_types_of_its_arguments(path):
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    modules = ["." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert "numpy" in modules
    own = {
        module for module in modules if module.startswith((".", "unified_attn")) and not module.startswith(".oracle_")
    }
    assert own <= {".functions.symbols", ".ops.quantized"}
    assert all([x.name for x in n.names] == ["Quantized"] for n in nodes if getattr(n, "module", "") == "ops.quantized")


def test_known_values():
    assert_allclose(oracle.softmax([1000, 1001, 1002]), [0.09003057, 0.24472847, 0.66524096], atol=1e-8)
    assert_same(oracle.softmax([42]), [1])
    assert_same(oracle.softmax([5, 5, 5]), [1 / 3] * 3)
    assert_array_equal(oracle.softmax([-np.inf, -np.inf]), [0, 0])
    assert_same(oracle.attention(np.ones((2, 2)), np.ones((2, 2)), [[0, 10], [20, 30]]), [[10, 20], [10, 20]])
    assert oracle.mse_loss([1, 2, 3], [1.5, 2.5, 3.5]) == 0.25
    assert oracle.mse_loss([0, 0, 0], [1, 2, 3]) == 14 / 3
    assert oracle.mse_loss([5], [3]) == 4
    assert np.isnan(oracle.mse_loss([], [])) and oracle.mse_loss([], [], reduction="sum") == 0
    assert_same(oracle.rope([[1, 0, 1, 0]], [1]), [[math.cos(1), math.sin(1), math.cos(0.01), math.sin(0.01)]])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_matches_pytorch(torch, axis):
    x, dy = normal((3, 4, 5), (3, 4, 5))
    tensor = torch.tensor(x, requires_grad=True)
    y = tensor.softmax(axis)
    y.backward(torch.tensor(dy))
    assert_same(oracle.softmax(x, axis), y.detach())
    assert_same(oracle.softmax_backward(dy, y.detach().numpy(), axis), tensor.grad)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_mse_matches_pytorch(torch, reduction):
    pred, target, dloss = normal((3, 4), (3, 4), (3, 4) if reduction == "none" else ())
    tensor = torch.tensor(pred, requires_grad=True)
    loss = torch.nn.functional.mse_loss(tensor, torch.tensor(target), reduction=reduction)
    loss.backward(torch.tensor(dloss))
    assert_same(oracle.mse_loss(pred, target, reduction=reduction), loss.detach())
    assert_same(oracle.mse_loss_backward(dloss, pred, target, reduction=reduction), tensor.grad)


def test_rope_is_a_complex_multiplication():
    (x,) = normal((2, 3, 5, 12))
    positions, offset = np.array([[4, 0, 9, 2, 2], [1, 2, 3, 4, -5]]), np.array([3, 7])
    turn = np.exp(1j * (positions + offset[:, None])[:, None, :, None] * 500.0 ** (-np.arange(0, 8, 2) / 8))
    options = {"base": 500.0, "offset": offset, "rotary_dim": 8}

    y = oracle.rope(x, positions, **options)
    assert_same(y[..., 0:8:2] + 1j * y[..., 1:8:2], (x[..., 0:8:2] + 1j * x[..., 1:8:2]) * turn)
    assert_array_equal(y[..., 8:], x[..., 8:])
    assert_same(oracle.rope(x.swapaxes(1, 2), positions, layout="bthd", **options), y.swapaxes(1, 2))
    assert_same(oracle.rope(x, cos=turn.real[:, 0], sin=turn.imag[:, 0], rotary_dim=8), y)
    assert_same(oracle.rope(x, positions, offset=offset, freqs=500.0 ** (-np.arange(4) / 4), rotary_dim=8), y)

    y = oracle.rope(x, positions, interleaved=False, **options)
    assert_same(y[..., :4] + 1j * y[..., 4:8], (x[..., :4] + 1j * x[..., 4:8]) * turn)


@pytest.mark.parametrize("position", [10, 10**7, -(10**7), 2**40 + 1])
def test_rope_angle_is_exact_at_any_position(position):
    mpmath = pytest.importorskip("mpmath")
    with mpmath.workdps(60):
        angles = [position * mpmath.mpf(10000) ** (mpmath.mpf(-2 * i) / 20) for i in range(10)]
        expected = [float(part(angle)) for angle in angles for part in (mpmath.cos, mpmath.sin)]
    assert_allclose(oracle.rope([[1.0, 0.0] * 10], [position])[0], expected, rtol=0, atol=1e-15)


def test_rope_backward_is_the_transpose():
    x, dy, cos, sin = normal((2, 3, 6), (2, 3, 6), (3, 2), (3, 2))
    options = {"cos": cos, "sin": sin, "rotary_dim": 4}
    expected = finite_differences(lambda x: (oracle.rope(x, **options) * dy).sum(), x)
    assert_allclose(oracle.rope_backward(dy, **options), expected, atol=1e-8)


@pytest.mark.parametrize("option", ["plain", "causal", "mask", "bias", "scale"])
def test_attention_matches_pytorch(torch, option):
    q, k, v, dout, bias = normal((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3), (2, 4, 5, 3), (4, 1, 7))
    tensors = [torch.tensor(x, requires_grad=True) for x in (q, k, v, bias)]
    ours, theirs = {
        "plain": ({}, {}),
        "causal": ({"causal": True, "q_offset": 0}, {"is_causal": True}),
        "mask": ({"mask": bias > -0.5}, {"attn_mask": torch.tensor(bias > -0.5)}),
        "bias": ({"bias": bias}, {"attn_mask": tensors[3]}),
        "scale": ({"scale": -0.7}, {"scale": -0.7}),
    }[option]
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors[:3], enable_gqa=True, **theirs)
    expected.backward(torch.tensor(dout))

    assert_same(oracle.attention(q, k, v, **ours), expected.detach())
    gradients = oracle.attention_backward(dout, q, k, v, None, None, bias_grad=option == "bias", **ours)
    for gradient, tensor in zip(gradients, tensors[: 4 if option == "bias" else 3], strict=False):
        assert_same(gradient, tensor.grad)


def kept(seed, b, h, i, j, dropout):
    """The definition in docs/accuracy.md, on Python's integers."""

    def mix(x):
        x %= 2**32
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    def spread(salt, n):
        t = (mix(mix(mix(mix(salt + seed % 2**32) + seed % 2**64 // 2**32) + b) + h) + n * 0x9E3779B9) % 2**32
        return (t ^ t >> 15) | 1

    return spread(0x243F6A88, i) * spread(0xB7E15162, j) % 2**32 >= math.floor(dropout * 2**32)


def every_option():
    q, k, v, bias, sinks, mask = normal((2, 4, 4, 3), (2, 2, 6, 3), (2, 2, 6, 2), (4, 1, 6), 4, (2, 1, 4, 6))
    options = {
        "scale": 0.8,
        "softcap": 1.5,
        "bias": bias,
        "alibi_slopes": [0.5, 0.25, 0.1, 0.0],
        "sinks": sinks,
        "causal": True,
    }
    options.update(window=(3, 1), mask=mask > -1, q_lengths=[4, 3], kv_lengths=[6, 2], dropout=0.25, seed=-(2**40))
    return q, k, v, options


def test_attention_follows_the_contract_weight_by_weight():
    q, k, v, o = every_option()
    out, lse = oracle.attention(q, k, v, return_lse=True, **o)
    weights = oracle.attention_weights(q, k, **o)
    for b, h, i in itertools.product(range(2), range(4), range(4)):
        p = i + o["kv_lengths"][b] - o["q_lengths"][b]
        exps = np.zeros(6)
        for j in range(o["kv_lengths"][b]):
            if i < o["q_lengths"][b] and p - 3 <= j <= p and o["mask"][b, 0, i, j]:
                s = 1.5 * math.tanh(0.8 * (q[b, h, i] @ k[b, h // 2, j]) / 1.5)
                exps[j] = math.exp(s + o["bias"][h, 0, j] - o["alibi_slopes"][h] * abs(p - j))
        total = exps.sum() + math.exp(o["sinks"][h])
        row = exps / total * [kept(o["seed"], b, h, i, j, 0.25) for j in range(6)] / 0.75
        assert_same(weights[b, h, i], row)
        assert_same(out[b, h, i], row @ v[b, h // 2])
        assert_same(lse[b, h, i], math.log(total))


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
def test_attention_gradients_match_finite_differences(name):
    q, k, v, options = every_option()
    dout, dlse = normal((2, 4, 4, 2), (2, 4, 4))
    dlse[1, :, 3:] = 0  # rows past the length pass no gradient on, not even to the sinks
    arguments = dict(q=q, k=k, v=v, **options)

    def loss(x):
        out, lse = oracle.attention(**{**arguments, name: x}, return_lse=True)
        return (out * dout).sum() + (lse * dlse).sum()

    gradients = oracle.attention_backward(dout, out=None, lse=None, dlse=dlse, bias_grad=True, **arguments)
    expected = finite_differences(loss, arguments[name])
    assert np.abs(expected).max() > 0.1
    assert_allclose(getattr(gradients, f"d{name}"), expected, atol=1e-7)


def test_what_lies_past_the_lengths_affects_nothing():
    q, k, v, options = every_option()
    dout, dlse = normal((2, 4, 4, 2), (2, 4, 4))

    def results():
        gradients = oracle.attention_backward(dout, q, k, v, None, None, dlse=dlse, bias_grad=True, **options)
        return [*oracle.attention(q, k, v, return_lse=True, **options), *gradients]

    clean = results()
    q[1, :, 3:] = dout[1, :, 3:] = dlse[1, :, 3:] = k[1, :, 2:] = v[1, :, 2:] = np.nan
    for actual, expected in zip(results(), clean, strict=True):
        assert_array_equal(actual, expected)


def test_attention_layouts_agree():
    arrays = normal((2, 4, 5, 3), (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3))

    def results(arrays, **options):
        out = oracle.attention(*arrays[1:], causal=True, **options)
        return [out, *oracle.attention_backward(*arrays, None, None, causal=True, **options)[:3]]

    for options, convert in [
        ({"layout": "bthd"}, lambda x: x.swapaxes(1, 2)),
        ({"num_heads": 4}, lambda x: x.swapaxes(1, 2).reshape(2, x.shape[2], -1)),
        ({}, lambda x: x[1]),
        ({}, lambda x: x[:, None]),
    ]:
        for actual, expected in zip(results([convert(x) for x in arrays], **options), results(arrays), strict=True):
            assert_same(actual, convert(expected))
    assert_same(results([x[0, 0] for x in arrays])[0], results(arrays)[0][0, 0])


def test_varlen_is_attention_on_a_padded_batch():
    q_starts, k_starts = [0, 3, 3, 7, 9], [0, 5, 7, 7, 11]
    q, k, v, dout, dlse, sinks = normal((10, 4, 3), (12, 2, 3), (12, 2, 2), (10, 4, 2), (4, 10), 4)
    options = {
        "causal": True,
        "q_offset": [1, 0, 2, 3],
        "sinks": sinks,
        "alibi_slopes": sinks**2,
        "dropout": 0.3,
        "seed": 5,
    }

    def padded(x, starts):
        rows = [x[start:end] for start, end in itertools.pairwise(starts)]
        return np.stack([np.concatenate([row, np.zeros((5 - len(row), *x.shape[1:]))]) for row in rows])

    batch = [padded(dout, q_starts), padded(q, q_starts), padded(k, k_starts), padded(v, k_starts)]
    batch_options = dict(options, layout="bthd", q_lengths=np.diff(q_starts), kv_lengths=np.diff(k_starts))
    batch_dlse = padded(dlse.T, q_starts).swapaxes(1, 2)
    expected = oracle.attention_backward(*batch, None, None, dlse=batch_dlse, **batch_options)

    out, lse = oracle.varlen_attention(q, k, v, q_starts, k_starts, return_lse=True, **options)
    actual = oracle.varlen_attention_backward(dout, q, k, v, out, lse, q_starts, k_starts, dlse=dlse, **options)
    assert_same(padded(out, q_starts), oracle.attention(*batch[1:], **batch_options))
    assert_same(padded(actual.dq, q_starts), expected.dq)
    assert_same(padded(actual.dk, k_starts), expected.dk)
    assert_same(padded(actual.dv, k_starts), expected.dv)
    assert_same(actual.dsinks, expected.dsinks)
    assert not out[9:].any() and not actual.dk[11:].any() and (lse[:, 9:] == -np.inf).all()


@pytest.mark.parametrize("layout", ["bhtd", "bthd"])
def test_merging_parts_gives_attention_over_all_keys(layout):
    q, k, v, draw = normal((2, 3, 3, 4), (2, 3, 3, 4), (2, 3, 3, 4), (3, 3))
    masks = (draw > 0, draw <= 0, np.zeros((3, 3), bool))
    parts = [oracle.attention(q, k, v, mask=mask, layout=layout, return_lse=True) for mask in masks]
    merged = oracle.merge_attention(*zip(*parts, strict=True), layout=layout)
    for actual, expected in zip(merged, oracle.attention(q, k, v, layout=layout, return_lse=True), strict=True):
        assert_same(actual, expected)


def test_dropout_keeps_its_share_without_patterns():
    zeros = np.zeros((2, 2, 256, 1))
    keep = oracle.attention_weights(zeros, zeros, dropout=0.3, seed=1) > 0
    assert abs(keep.mean() - 0.7) < 0.005
    other_seed = oracle.attention_weights(zeros, zeros, dropout=0.3, seed=2) > 0
    for other in [other_seed, keep.swapaxes(2, 3), *(np.roll(keep, 1, axis) for axis in range(4))]:
        assert abs(np.corrcoef(keep.ravel(), other.ravel())[0, 1]) < 0.015


@pytest.mark.parametrize("fill", [np.finfo(np.float64).min, -1e30, 1e30])
def test_a_bias_that_absorbs_the_scores_gives_uniform_weights_in_both_passes(fill):
    q, k, v, dout = np.random.default_rng(0).standard_normal((4, 1, 7, 4))
    options = {"bias": np.full((7, 7), fill), "sinks": np.array([fill]), "scale": 1.0}
    out, lse = oracle.attention(q, k, v, return_lse=True, **options)
    gradients = oracle.attention_backward(dout, q, k, v, out, lse, bias_grad=True, **options)
    dweights = dout[0] @ v[0].T
    delta = dweights.sum(-1, keepdims=True) / 8
    dscores = (dweights - delta) / 8
    np.testing.assert_array_equal(oracle.attention_weights(q, k, **options), 1 / 8)
    np.testing.assert_allclose(out[0], np.tile(v[0].sum(0) / 8, (7, 1)))
    expected = dscores @ k, dscores.T @ q, np.tile(dout.sum(1) / 8, (1, 7, 1)), dscores, [-delta.sum() / 8]
    for actual, exact in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(actual, exact)


def test_the_gradient_of_a_key_that_has_all_but_1e_30_of_the_weight():
    q, k, v, dout = (np.array(x, float) for x in ([[1]], [[0], [-70]], [[3], [5]], [[1]]))
    out, lse = oracle.attention(q, k, v, return_lse=True)
    np.testing.assert_allclose(
        oracle.attention_backward(dout, q, k, v, out, lse).dk, np.exp(-70) * np.array([[-2], [2]])
    )
