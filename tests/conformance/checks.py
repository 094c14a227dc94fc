"""The contract's tolerances, and each op's forward and backward pass held against the oracle."""

from typing import Any, NamedTuple

import numpy as np
import pytest

import unified_attn as ua
from unified_attn import oracle

from .inputs import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, VIEWS, normal

FORWARD = {FLOAT64: 1e-13, FLOAT32: 2e-6, FLOAT16: 6e-4, BFLOAT16: 5e-3}
GRADIENT = {FLOAT64: 1e-12, FLOAT32: 5e-6, FLOAT16: 1.2e-3, BFLOAT16: 1e-2}


def norm(x):
    return float(np.sqrt(np.square(np.asarray(x, np.float64)).sum()))


def relative_error(actual, expected, floor=0.0):
    """L2 error over the L2 norm of `expected`, or over `floor` if that is larger. NaN or a stray infinity gives inf."""
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True) or not np.isfinite(actual[finite]).all():
        return np.inf
    error, size = norm(actual[finite] - expected[finite]), max(norm(expected[finite]), floor)
    return error / size if size else np.inf if error else 0.0


def assert_close(actual, expected, tolerance, name="result", floor=0.0):
    error = relative_error(actual, expected, floor)
    assert error <= tolerance, f"{name}: relative error {error:.3g} exceeds {tolerance:.3g}; {worst(actual, expected)}"


def worst(actual, expected):
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    with np.errstate(invalid="ignore"):
        distance = np.nan_to_num(np.where(actual == expected, 0, np.abs(actual - expected)), nan=np.inf)
    index = tuple(int(i) for i in np.unravel_index(distance.argmax(), distance.shape))
    return f"worst at {index} of {actual.shape}: {actual[index]:.6g} for {expected[index]:.6g}"


def assert_same_bits(first, second):
    """Takes arrays, or tuples of arrays and None."""
    if isinstance(first, tuple):
        for pair in zip(first, second, strict=True):
            assert_same_bits(*pair)
    elif first is not None or second is not None:
        assert (first.dtype, first.shape) == (second.dtype, second.shape)
        is_same = first.tobytes() == second.tobytes()
        assert is_same, worst(first, second)


class Attention(NamedTuple):
    out: Any
    lse: Any
    dq: Any = None
    dk: Any = None
    dv: Any = None
    dbias: Any = None
    dsinks: Any = None
    dcaptured: Any = None


def run_attention(target, q, k, v, dout=None, *cu_seqlens, dlse=None, **options):
    """Forward, then backward from that result if there is a `dout`. A `target` of None stands for the oracle."""

    def call(name, *args, **options):
        name = f"varlen_{name}" if cu_seqlens else name
        if target is None:
            return getattr(oracle, name)(*args, *cu_seqlens, **options)
        return target.call(getattr(ua, name), *args, *cu_seqlens, **options)

    out, lse = call("attention", q, k, v, return_lse=True, **options)
    if dout is None:
        return Attention(out, lse)
    if options.get("bias") is not None:
        options["bias_grad"] = True
    gradients = call("attention_backward", dout, q, k, v, out, lse, dlse=dlse, **options)
    own = gradients.dq, gradients.dk, gradients.dv, gradients.dbias, gradients.dsinks
    return Attention(out, lse, *own, gradients.dcaptured or None)


def size_of_sink_terms(expected, dout, sinks, heads_last):
    """dsinks is a handful of sums that can cancel by chance, so its error is measured against the terms summed."""
    products = np.nan_to_num(dout.astype(np.float64) * expected.out)
    *batch, heads, queries = expected.lse.shape
    if heads_last:
        products = products.reshape(*batch, queries, heads, products.size // max(expected.lse.size, 1)).swapaxes(-2, -3)
    with np.errstate(invalid="ignore"):
        share = np.nan_to_num(np.exp(np.asarray(sinks).astype(np.float64)[:, None] - expected.lse), posinf=0)
    return norm(share * products.sum(-1))


def size_of_bias_terms(expected, *arrays, bias, **options):
    """The gradients of a row's scores add up to zero, but for a sink and dlse. That sum is measured against them."""
    rows = (*expected.lse.shape, arrays[1].shape[-3 if options.get("layout") == "bthd" else -2])
    return norm(run_attention(None, *arrays, bias=np.broadcast_to(bias, rows), **options).dbias)


def check_attention(target, q, k, v, dout=None, *cu_seqlens, floor=0.0, **options):
    """`floor` is for results of a few elements, which can be small by chance."""
    actual = run_attention(target, q, k, v, dout, *cu_seqlens, **options)
    expected = run_attention(None, q, k, v, dout, *cu_seqlens, **options)
    assert [x is None for x in actual] == [x is None for x in expected]
    assert (actual.out.dtype, actual.lse.dtype) == (q.dtype, FLOAT64 if q.dtype == FLOAT64 else FLOAT32)
    assert_close(actual.out, expected.out, FORWARD[q.dtype], "out", floor)
    assert_close(actual.lse, expected.lse, FORWARD[q.dtype], "lse", floor)
    assert not actual.out[~expected.out.any(-1)].any(), "a row that sees no key is not exactly zero"
    if dout is None:
        return actual

    assert actual.dq.dtype == actual.dk.dtype == actual.dv.dtype == q.dtype
    assert_close(actual.dv, expected.dv, GRADIENT[q.dtype], "dv", floor)
    assert not actual.dv[~expected.dv.any(-1)].any(), "dv of a key that no row sees is not exactly zero"
    for name in ("dq", "dk", "dbias"):
        if (gradient := getattr(expected, name)) is not None:
            # With one key to a row these cancel to zero, and what is left is rounding on the scale of dv.
            size = norm(expected.dv) if norm(gradient) < 1e-9 * norm(expected.dv) else floor
            if name == "dbias" and gradient.shape[-1:] in [(), (1,)]:
                size = max(size, size_of_bias_terms(expected, q, k, v, dout, **options))
            assert_close(getattr(actual, name), gradient, GRADIENT[q.dtype], name, size)
    if expected.dsinks is not None:
        heads_last = bool(cu_seqlens) or "num_heads" in options or options.get("layout") == "bthd"
        terms = size_of_sink_terms(expected, dout, options["sinks"], heads_last)
        tolerance = max(GRADIENT[q.dtype], GRADIENT[actual.dsinks.dtype])
        assert_close(actual.dsinks, expected.dsinks, tolerance, "dsinks", max(terms, floor))
    for index, (found, gradient) in enumerate(zip(actual.dcaptured or (), expected.dcaptured or (), strict=True)):
        assert (found is None) == (gradient is None)
        if gradient is not None:
            assert_close(found, gradient, max(GRADIENT[q.dtype], GRADIENT[found.dtype]), f"dcaptured[{index}]", floor)
    return actual


def check_softmax(target, x, axis=-1, dy=None, floor=0.0):
    y = target.call(ua.softmax, x, axis)
    assert y.dtype == x.dtype
    assert_close(y, oracle.softmax(x, axis), FORWARD[x.dtype], "y")
    dy = normal(x.dtype, x.shape, seed=1)[0] if dy is None else dy
    dx = target.call(ua.softmax_backward, dy, y, axis)
    assert dx.dtype == x.dtype
    assert_close(dx, oracle.softmax_backward(dy, y, axis), GRADIENT[x.dtype], "dx", floor)
    return y


def check_rope(target, x, *positions, **options):
    """Returns the results of both passes, with `x` as the input of each."""
    y, dx = (target.call(op, x, *positions, **options) for op in (ua.rope, ua.rope_backward))
    assert y.dtype == dx.dtype == x.dtype
    assert_close(y, oracle.rope(x, *positions, **options), FORWARD[x.dtype], "y")
    assert_close(dx, oracle.rope_backward(x, *positions, **options), GRADIENT[x.dtype], "dx")
    return y, dx


def check_mse(target, pred, goal, reduction="mean"):
    promoted = pred.dtype if pred.dtype == goal.dtype else FLOAT64 if FLOAT64 in (pred.dtype, goal.dtype) else FLOAT32
    loss = target.call(ua.mse_loss, pred, goal, reduction=reduction)
    assert loss.dtype == (promoted if reduction == "none" or promoted == FLOAT64 else FLOAT32)
    assert_close(loss, oracle.mse_loss(pred, goal, reduction=reduction), FORWARD[loss.dtype], "loss")
    # Scaled so that the mean's gradient stays within float16's normal range.
    dloss = np.asarray(normal(FLOAT64, loss.shape, seed=1)[0] * (pred.size if reduction == "mean" else 1), loss.dtype)
    dpred = target.call(ua.mse_loss_backward, dloss, pred, goal, reduction=reduction)
    assert dpred.dtype == pred.dtype
    assert_close(dpred, oracle.mse_loss_backward(dloss, pred, goal, reduction=reduction), GRADIENT[pred.dtype], "dpred")
    return loss


def check_in_place(target, name, x, *args, **options):
    """`out=` as the input itself, and as another array with other strides."""
    op, expected = getattr(ua, name), getattr(oracle, name)(x, *args, **options)
    source = target.put(x)
    if not target.library.is_mutable:
        with pytest.raises(ValueError, match="out"):
            op(source, *args, out=source, backend=target.backend, **options)
        return
    for out in (target.put(VIEWS["odd-row-pitch"](np.full_like(x, np.nan))), source):
        assert op(source, *args, out=out, backend=target.backend, **options) is out
        assert_close(target.get(out), expected, FORWARD[x.dtype], "out")
