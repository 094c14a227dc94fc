"""Each transform of MLX on each float operand of each op gives the right value, or raises `UnsupportedError`."""

import functools

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance import targets
from unified_attn import dispatch

from .cases import FORWARD, MAPPED, REVERSE, SECOND, TRACED, TWICE_FORWARD, VALUE, Probe, operands_for

pytestmark = pytest.mark.one_in(19)

mx = pytest.importorskip("mlx.core")
binding = pytest.importorskip("unified_attn.bindings.mlx")


def by_grad(f, x, t):
    return (mx.grad(f)(x) * t).sum()


def by_jvp(f, x, t):
    return mx.jvp(f, [x], [t])[1][0]


def one_example(f):
    return lambda x: mx.vmap(f)(x[None])[0]


# Each takes the loss, a point, and a direction for each order of its derivative.
TRANSFORMS = {
    "call": (lambda f, x: f(x), 0, {VALUE}),
    "checkpoint": (lambda f, x: mx.checkpoint(f)(x), 0, {VALUE}),
    "grad": (by_grad, 1, {REVERSE}),
    "vjp": (lambda f, x, t: (mx.vjp(f, [x], [mx.array(1.0)])[1][0] * t).sum(), 1, {REVERSE}),
    "grad(checkpoint)": (lambda f, x, t: by_grad(mx.checkpoint(f), x, t), 1, {REVERSE}),
    "grad(compile)": (lambda f, x, t: by_grad(mx.compile(f), x, t), 1, {REVERSE}),
    "grad(vmap)": (lambda f, x, t: by_grad(one_example(f), x, t), 1, {REVERSE, MAPPED}),
    "jvp": (by_jvp, 1, {FORWARD}),
    "jvp(checkpoint)": (lambda f, x, t: by_jvp(mx.checkpoint(f), x, t), 1, {FORWARD}),
    "jvp(vmap)": (lambda f, x, t: by_jvp(one_example(f), x, t), 1, {FORWARD, MAPPED}),
    "grad(grad)": (lambda f, x, t, u: by_grad(lambda x: by_grad(f, x, t), x, u), 2, {SECOND}),
    "jvp(grad)": (lambda f, x, t, u: by_jvp(lambda x: by_grad(f, x, t), x, u), 2, {SECOND}),
    "grad(jvp)": (lambda f, x, t, u: by_grad(lambda x: by_jvp(f, x, t), x, u), 2, {SECOND}),
    "jvp(jvp)": (lambda f, x, t, u: by_jvp(lambda x: by_jvp(f, x, t), x, u), 2, {SECOND, TWICE_FORWARD}),
}
OUTER = {"plain": set(), "compile": {TRACED}, "vmap": {MAPPED}, "compile(vmap)": {TRACED, MAPPED}}
NESTINGS = [("plain", name) for name in TRANSFORMS]
NESTINGS += [(outer, name) for outer in list(OUTER)[1:] for name in ("call", "grad", "jvp", "grad(grad)")]


@pytest.fixture(scope="module", params=["cpu", "metal", "cuda"])
def backend(request):
    with targets.opened(f"{request.param}-mlx"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNIFIED_ATTN_BACKEND", request.param)
        yield request.param


def put(x):
    return mx.array(np.asarray(x, np.float32))


@pytest.mark.parametrize(("name", "operand"), operands_for("mlx"))
@pytest.mark.parametrize(("outer", "transform"), NESTINGS)
def test_a_transform(outer, transform, name, operand, backend):
    probe = Probe(name, operand)
    if backend == "cpu":  # it needs values
        probe.gives -= {MAPPED, TRACED}
    if name in ("attention_backward", "varlen_backward") and transform.endswith("(grad)"):  # it takes them all
        probe.gives -= {SECOND}
    inner, order, needs = TRANSFORMS[transform]
    loss, directions = probe.loss(put), [put(x) for x in (probe.t, probe.u)[:order]]

    def function(x):
        return inner(loss, x, *directions)

    points = [probe.x, probe.other]
    if MAPPED in OUTER[outer]:
        function, points = mx.vmap(function, in_axes=probe.x.ndim), [np.stack(x, -1) for x in (points[::-1], points)]
    if TRACED in OUTER[outer]:
        function = functools.partial(_after_tracing, mx.compile(function), put(points[0]))
    probe.check(needs | OUTER[outer], order, lambda: np.array(function(put(points[1]))), 1e-4)


def _after_tracing(function, example, x):
    function(example)
    return function(x)


def test_a_tangent_does_not_run_the_forward_pass_again(monkeypatch):
    ops, prepare = [], dispatch.prepare

    def counting(op, *others):
        return prepare(op, *others).within(lambda run: lambda operands: ops.append(op.name) or run(operands))

    monkeypatch.setattr(dispatch, "prepare", counting)
    dispatch.clear_plans()
    x = put(np.ones((1, 4, 8)))
    mx.jvp(lambda x: ua.attention(x, x, x, backend="cpu"), [x], [x])
    dispatch.clear_plans()
    assert ops == ["attention", "attention_tangent"]
