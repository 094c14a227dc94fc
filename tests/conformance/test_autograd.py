"""Each op through the ordinary autograd of PyTorch and MLX, on each backend."""

import numpy as np
import pytest

import unified_attn as ua
from unified_attn import oracle

from .checks import GRADIENT, assert_close, run_attention
from .inputs import FLOAT16, FLOAT32, OPTIONS, SMALL, Shape, int32, normal, option_values

pytestmark = pytest.mark.autograd


def gradients(target, function, primals, cotangents):
    """`function` returns a list with an array for each cotangent."""
    results = target.library.vjp(function, [target.put(x) for x in primals], [target.put(x) for x in cotangents])
    return [target.get(x) for x in results]


def assert_gradients(actual, expected, dtype):
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, GRADIENT[dtype], f"gradient {index}")


@pytest.mark.parametrize("wanted", [("q", "k", "v", "bias", "sinks"), ("bias",), ("sinks",), ("v",)], ids="-".join)
def test_attention(target, wanted):
    shape = SMALL._replace(batch=1, heads=8)
    (q, k, v, dout), options = shape.arrays(FLOAT16), option_values(OPTIONS, shape, FLOAT16)
    expected = run_attention(None, q, k, v, dout, **options)
    dlse, arguments = options.pop("dlse"), dict(q=q, k=k, v=v, **options)
    fixed = {name: target.put(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}

    def function(*primals):
        arguments = {**fixed, **dict(zip(wanted, primals, strict=True))}
        return list(ua.attention(**arguments, return_lse=True, backend=target.backend))

    actual = gradients(target, function, [arguments[name] for name in wanted], [dout, dlse])
    assert [x.dtype for x in actual] == [arguments[name].dtype for name in wanted]
    assert_gradients(actual, [getattr(expected, f"d{name}") for name in wanted], FLOAT16)


@pytest.mark.parametrize("result", [0, 1], ids=["out", "lse"])
def test_the_sum_of_one_result(target, result):
    q, k, v, dout = SMALL.arrays(FLOAT16)
    dout, dlse = np.full(dout.shape, 1 - result), np.full(dout.shape[:3], result)

    def function(*arrays):
        return [ua.attention(*arrays, return_lse=True, backend=target.backend)[result].sum()]

    actual = gradients(target, function, [q, k, v], [np.ones((), [FLOAT16, FLOAT32][result])])
    assert_gradients(actual, oracle.attention_backward(dout, q, k, v, None, None, dlse=dlse)[:3], FLOAT16)


def test_backward_uses_the_seed_that_forward_drew(target):
    """With values that are the identity the output is the weights, and dv must be made of those same weights."""
    q, k, _, dout = Shape(1, 1, 1, 131, 64).arrays(FLOAT16)
    outs = []

    def function(v):
        outs.append(ua.attention(target.put(q), target.put(k), v, dropout=0.2, backend=target.backend))
        return outs[-1:]

    (dv,) = gradients(target, function, [np.eye(64, dtype=FLOAT16)[None, None]], [dout])
    weights = target.get(outs[0]).astype(np.float64)
    assert 0.15 < (weights == 0).mean() < 0.25
    assert_close(dv, weights.swapaxes(2, 3) @ dout, GRADIENT[FLOAT16])


def test_varlen_attention(target):
    (q, k, v, dout), starts = normal(FLOAT16, *[(150, 2, 64)] * 4), int32([0, 131, 148])

    def function(*arrays):
        return [ua.varlen_attention(*arrays, target.put(starts), starts.tolist(), backend=target.backend)]

    expected = oracle.varlen_attention_backward(dout, q, k, v, None, None, starts, starts)
    assert_gradients(gradients(target, function, [q, k, v], [dout]), expected[:3], FLOAT16)


def test_merged_attention_has_the_gradients_of_the_whole(target):
    shape = SMALL._replace(keys=262)
    (q, k, v, dout), (dlse,) = shape.arrays(FLOAT32), normal(FLOAT32, shape.scores[:3], seed=1)

    def function(q, k, v):
        halves = (np.s_[:, :, :131], np.s_[:, :, 131:])
        parts = [ua.attention(q, k[half], v[half], return_lse=True, backend=target.backend) for half in halves]
        return list(ua.merge_attention(*zip(*parts, strict=True), backend=target.backend))

    expected = oracle.attention_backward(dout, q, k, v, None, None, dlse=dlse)
    assert_gradients(gradients(target, function, [q, k, v], [dout, dlse]), expected[:3], FLOAT32)


@pytest.mark.parametrize("axis", [1, -1])
def test_softmax(target, axis):
    x, dy = normal(FLOAT32, (3, 10, 128), (3, 10, 128))
    actual = gradients(target, lambda x: [ua.softmax(x, axis, backend=target.backend)], [x], [dy])
    assert_gradients(actual, [oracle.softmax_backward(dy, oracle.softmax(x, axis), axis)], FLOAT32)


def test_rope(target):
    (x, dy), options = normal(FLOAT32, (2, 19, 3, 64), (2, 19, 3, 64)), {"offset": [3, 9], "layout": "bthd"}
    actual = gradients(target, lambda x: [ua.rope(x, backend=target.backend, **options)], [x], [dy])
    assert_gradients(actual, [oracle.rope_backward(dy, **options)], FLOAT32)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_mse(target, reduction):
    pred, goal, dloss = normal(FLOAT32, (7, 33), (7, 33), (7, 33) if reduction == "none" else ())

    def function(*arrays):
        return [ua.mse_loss(*arrays, reduction=reduction, backend=target.backend)]

    dpred = oracle.mse_loss_backward(dloss, pred, goal, reduction=reduction)
    assert_gradients(gradients(target, function, [pred, goal], [dloss]), [dpred, -dpred], FLOAT32)
