"""Each transform of PyTorch on each float operand of each op gives the right value, or raises `UnsupportedError`."""

import functools
import io
from types import SimpleNamespace

import numpy as np
import pytest

import unified_attn as ua

from ..tensors import assert_close, on_each_device, randn, torch
from .cases import CASES, FORWARD, MAPPED, REVERSE, SECOND, THIRD, TRACED, TWICE_FORWARD, VALUE, Probe, operands_for

func, functional, forward_ad = torch.func, torch.autograd.functional, torch.autograd.forward_ad

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit"),
    pytest.mark.one_in(13),
]


def leaf(x):
    return x.clone().requires_grad_()


def along(gradient, t):
    return (gradient * t).sum()


def bilinear(hessian, t, u):
    return t.flatten() @ hessian.reshape(t.numel(), -1) @ u.flatten()


def by_backward(f, x, t):
    x = leaf(x)
    return along(torch.autograd.grad(f(x), x)[0], t)


def by_dual(f, x, t):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, t))).tangent


def by_dual_without_grad(f, x, t):
    with torch.no_grad():
        return by_dual(f, x, t)


def by_batched_cotangents(f, x, t):
    x = leaf(x)
    rows = torch.autograd.grad(f(x), x, x.new_tensor([1, 3]), is_grads_batched=True)[0]
    return along(rows[1] - 2 * rows[0], t)


def by_mapped_backward(f, x, t):
    x = leaf(x)
    loss = f(x)
    rows = func.vmap(lambda weight: torch.autograd.grad(loss, x, weight)[0])(x.new_tensor([1, 3]))
    return along(rows[1] - 2 * rows[0], t)


def by_double_backward(f, x, t, u):
    x = leaf(x)
    return along(torch.autograd.grad(along(torch.autograd.grad(f(x), x, create_graph=True)[0], t), x)[0], u)


def by_dual_over_backward(f, x, t, u):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(leaf(x), u)
        return along(forward_ad.unpack_dual(torch.autograd.grad(f(x), x)[0]).tangent, t)


def checkpointed(reentrant):
    def slope(f, x, t):
        x = leaf(x)
        torch.utils.checkpoint.checkpoint(f, x, use_reentrant=reentrant).backward()
        return along(x.grad, t)

    return slope


def by_jvp(f, x, t):
    return func.jvp(f, (x,), (t,))[1]


def by_grad(f, x, t):
    return along(func.grad(f)(x), t)


def exported(f, example):
    module = type("Loss", (torch.nn.Module,), {"forward": lambda self, x: f(x)})()
    torch.export.save(torch.export.export(module, (example,)), file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file).module()


def made_fx(mode):
    from torch.fx.experimental.proxy_tensor import make_fx

    return lambda f, example: make_fx(f, tracing_mode=mode, _allow_non_fake_inputs=True)(example)


def in_a_subclass(f, x):
    from torch.testing._internal.two_tensor import TwoTensor

    loss = f(TwoTensor(x, x.clone()))
    return loss.b if isinstance(loss, TwoTensor) else loss


class Marked(torch.Tensor):
    """It has only `__torch_function__`."""


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, backend=backend)


# Each takes the loss, a point, and a direction for each order of its derivative.
VALUES = {
    "call": (lambda f, x: f(x), {VALUE}),
    "functionalize": (lambda f, x: func.functionalize(f)(x), {VALUE}),
    "subclass": (in_a_subclass, {VALUE}),
    "function-subclass": (lambda f, x: f(x.as_subclass(Marked)), {VALUE}),
}
SLOPES = {
    "backward": (by_backward, {REVERSE}),
    "grad": (by_grad, {REVERSE}),
    "vjp": (lambda f, x, t: along(func.vjp(f, x)[1](x.new_ones(()))[0], t), {REVERSE}),
    "jacrev": (lambda f, x, t: along(func.jacrev(f)(x), t), {REVERSE}),
    "functionalize(grad)": (lambda f, x, t: along(func.functionalize(func.grad(f))(x), t), {REVERSE}),
    "grad(functionalize)": (lambda f, x, t: by_grad(func.functionalize(f), x, t), {REVERSE}),
    "grad(vmap)": (lambda f, x, t: by_grad(lambda x: func.vmap(f)(x[None])[0], x, t), {REVERSE, MAPPED}),
    "backward(vmap)": (lambda f, x, t: by_backward(lambda x: func.vmap(f)(x[None])[0], x, t), {REVERSE, MAPPED}),
    "is_grads_batched": (by_batched_cotangents, {REVERSE}),
    "vmap(backward)": (by_mapped_backward, {REVERSE}),
    "functional.vjp": (lambda f, x, t: along(functional.vjp(f, x)[1], t), {REVERSE}),
    "functional.jacobian": (lambda f, x, t: along(functional.jacobian(f, x, vectorize=True), t), {REVERSE}),
    "functional.jvp": (lambda f, x, t: functional.jvp(f, x, t)[1], {SECOND}),  # by differentiating the backward pass
    "checkpoint": (checkpointed(False), {REVERSE}),
    "reentrant-checkpoint": (checkpointed(True), {REVERSE}),
    "jvp": (by_jvp, {FORWARD}),
    "jacfwd": (lambda f, x, t: along(func.jacfwd(f)(x), t), {FORWARD}),
    "linearize": (lambda f, x, t: func.linearize(f, x)[1](t), {FORWARD}),
    "forward_ad": (by_dual, {FORWARD}),
    "forward_ad-no_grad": (by_dual_without_grad, {FORWARD}),
    "functional.jacobian-forward": (
        lambda f, x, t: along(functional.jacobian(f, x, vectorize=True, strategy="forward-mode"), t),
        {FORWARD},
    ),
}
CURVATURES = {
    "create_graph": (by_double_backward, {SECOND}),
    "forward_ad(backward)": (by_dual_over_backward, {SECOND}),
    "hessian": (lambda f, x, t, u: bilinear(func.hessian(f)(x), t, u), {SECOND}),
    "grad(grad)": (lambda f, x, t, u: by_grad(lambda x: by_grad(f, x, t), x, u), {SECOND}),
    "grad(jvp)": (lambda f, x, t, u: by_grad(lambda x: by_jvp(f, x, t), x, u), {SECOND}),
    "jvp(jvp)": (lambda f, x, t, u: by_jvp(lambda x: by_jvp(f, x, t), x, u), {SECOND, TWICE_FORWARD}),
    "functional.hessian": (lambda f, x, t, u: bilinear(functional.hessian(f, x, vectorize=True), t, u), {SECOND}),
    "functional.hvp": (lambda f, x, t, u: along(functional.hvp(f, x, t)[1], u), {SECOND, THIRD}),
    "functional.vhp": (lambda f, x, t, u: along(functional.vhp(f, x, t)[1], u), {SECOND}),
}
PLAIN = {
    name: (transform, order, needs)
    for order, transforms in enumerate((VALUES, SLOPES, CURVATURES))
    for name, (transform, needs) in transforms.items()
}
TRACERS = {
    "jit.trace": lambda f, example: torch.jit.trace(f, example, check_trace=False),
    "make_fx": made_fx("real"),
    "make_fx-symbolic": made_fx("symbolic"),
    "export": exported,
}
# Compiling is slow, so it gets an operand of each kind of rule.
COMPILED = [
    ("attention", "q"),
    ("attention", "alibi_slopes"),
    ("attention-scale", "scale"),
    ("sdpa-scale", "scale"),
    ("varlen", "alibi_slopes"),
    ("merge", "lses"),
    ("weights", "q"),
    ("softmax", "x"),
    ("rope", "freqs"),
    ("rope-tables", "sin"),
    ("rope-picked", "sin"),
    ("rope-norm", "norm_weight"),
    ("mse", "pred"),
    ("cross_entropy", "logits"),
    ("linear_cross_entropy", "weight"),
    ("attention_backward", "dout"),
]

every_operand = pytest.mark.parametrize(("name", "operand"), operands_for("torch"))
some_operands = pytest.mark.parametrize(("name", "operand"), COMPILED)


@pytest.fixture
def on(name, operand, device):
    """A probe's loss, points and directions as tensors, and `check(needs, order, run)`."""
    probe = Probe(name, operand)

    def put(x):
        return torch.tensor(x, dtype=torch.float64, device=device)

    def check(needs, order, run):
        probe.check(needs, order, lambda: np.array(run().detach().cpu().tolist()), 1e-5)

    x, other, *directions = map(put, (probe.x, probe.other, probe.t, probe.u))
    return SimpleNamespace(f=probe.loss(put), x=x, other=other, directions=directions, check=check)


@on_each_device
@every_operand
@pytest.mark.parametrize("transform", PLAIN)
def test_a_transform(transform, on):
    function, order, needs = PLAIN[transform]
    on.check(needs, order, lambda: function(on.f, on.other, *on.directions[:order]))


def mapped(transform, on):
    function, order, _ = PLAIN[transform]
    return func.vmap(lambda x: function(on.f, x, *on.directions[:order]), in_dims=-1)


@on_each_device
@every_operand
@pytest.mark.parametrize("transform", ["call", "grad", "jvp", "grad(grad)"])
def test_vmap_of_a_transform(transform, on):
    _, order, needs = PLAIN[transform]
    on.check(needs | {MAPPED}, order, lambda: mapped(transform, on)(torch.stack([on.x, on.other], -1)))


@on_each_device
@every_operand
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_and_its_gradient_at_another_point(tracer, on):
    graph = functools.cache(lambda: TRACERS[tracer](on.f, on.x))
    on.check({TRACED}, 0, lambda: graph()(on.other))
    on.check({TRACED, REVERSE}, 1, lambda: by_backward(graph(), on.other, on.directions[0]))


@on_each_device
@some_operands
@pytest.mark.parametrize(
    "transform",
    ["grad", "vjp", "jacrev", "checkpoint", "jvp", "jacfwd", "forward_ad", "hessian", "grad(grad)"],
)
def test_a_transform_inside_compile(transform, on):
    """`create_graph=True` is left out: PyTorch refuses it for any compiled function."""
    function, order, needs = PLAIN[transform]
    on.check(needs, order, lambda: compiled(function)(on.f, on.other, *on.directions[:order]))


@on_each_device
@some_operands
@pytest.mark.parametrize("transform", ["call", "grad"])
def test_vmap_inside_compile(transform, on):
    _, order, needs = PLAIN[transform]
    on.check(needs | {MAPPED}, order, lambda: compiled(mapped(transform, on))(torch.stack([on.x, on.other], -1)))


@on_each_device
@some_operands
def test_a_compiled_function_and_its_gradient(on):
    function = compiled(on.f)
    on.check({VALUE}, 0, lambda: function(on.other))
    on.check({REVERSE}, 1, lambda: by_backward(function, on.other, on.directions[0]))


@on_each_device
@some_operands
def test_forward_mode_in_a_graph_that_is_run_as_it_was_traced(on):
    function = compiled(by_dual_without_grad, backend="eager")
    on.check({FORWARD}, 1, lambda: function(on.f, on.other, on.directions[0]))


SHARDED = ("attention", "attention-plain", "attention-dropout", "varlen", "sdpa", "flash", "flash-varlen")


@pytest.fixture(scope="module")
def mesh():
    distributed = pytest.importorskip("torch.distributed")
    from torch.distributed.device_mesh import init_device_mesh

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@pytest.mark.parametrize(("name", "operand"), [pair for pair in operands_for("torch") if pair[1] != "scale"])
@pytest.mark.parametrize("kind", ["DTensor", "nested", "jagged"])
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_tensors_without_a_rule_are_refused(kind, name, operand, mesh):
    from torch.distributed.tensor import distribute_tensor

    if kind == "DTensor" and operand == "q" and name.removesuffix("-scale") in SHARDED:
        pytest.skip("ranks.py tries these")
    probe = Probe(name, operand)
    x = torch.tensor(probe.x)
    if kind == "DTensor":
        x = distribute_tensor(x, mesh)
    else:
        x = torch.nested.as_nested_tensor(list(torch.atleast_2d(x)), layout=torch.jagged if kind == "jagged" else None)
    with pytest.raises(ua.UnsupportedError):
        probe.results(torch.tensor)(x)


def test_ring_attention_refuses_what_it_has_no_rule_for(mesh):
    (x,) = randn((2, 4, 8), grad=False)

    def loss(q):
        return ua.torch.ring_attention(q, x, x).sum()

    for transform in (by_grad, by_jvp, by_dual, lambda f, x, _: func.vmap(f)(x[None])):
        with pytest.raises(ua.UnsupportedError, match="ring_attention"):
            transform(loss, x, x)


@on_each_device
@pytest.mark.parametrize("operand", ["positions", "offset"])
def test_positions_that_are_floats_have_the_derivatives_of_their_angles(operand, device):
    x, weights = randn(*[CASES["rope"].shapes["x"]] * 2, dtype=torch.float64, device=device, grad=False)
    given = {"positions": x.new_tensor([3, 0, 7]), "offset": x.new_tensor([1, 4])}

    def by_positions(value):
        return (ua.rope(x, **{**given, operand: value}, base=50.0) * weights).sum()

    def by_tables(value):
        positions, offset = {**given, operand: value}.values()
        angles = (positions + offset[:, None])[..., None] * 50.0 ** -(torch.arange(4).to(x) / 4)
        return (ua.rope(x, cos=angles.cos(), sin=angles.sin()) * weights).sum()

    for transform in (func.jacrev, func.jacfwd):
        assert_close(transform(by_positions)(given[operand]), transform(by_tables)(given[operand]), 1e-12)


@on_each_device
def test_a_cotangent_of_zeros_without_memory(device):
    (x,) = randn((2, 4, 8), device=device)
    assert torch.autograd.grad(ua.attention(x, x, x).sgn().sum() + x.sum(), x)[0].eq(1).all()
