"""On Metal our ops are nodes of MLX's lazy graph, and work under its transformations and any nesting of them."""

import functools

import mlx.core as mx
import numpy as np
import pytest

import unified_attn as ua

from .helpers import assert_close, graph_of, normal

MAPPED = 3
QKV = [(2, 4, 9, 16), (2, 2, 11, 16), (2, 2, 11, 16)]


def merged(ops, outs, lses):
    return ops.merge_attention(outs, lses)[0]


def with_bias(ops, q, k, v, bias):
    return ops.attention(q, k, v, bias=bias)


def calling(name, *args, **options):
    return lambda ops, *arrays: getattr(ops, name)(*arrays, *args, **options)


# name: (a call on `ua` or on `ua.oracle`, the shapes of its arrays, whether vmap needs just one launch)
CALLS = {
    "softmax": (calling("softmax"), [(5, 33)], True),
    "softmax-first-axis": (calling("softmax", 0), [(5, 33)], True),
    "rope": (calling("rope", offset=7), [(2, 3, 5, 16)], True),
    "rope-one-head": (calling("rope", [4, 0, 9, 1, 1]), [(5, 16)], True),
    "rope-offsets": (calling("rope", offset=[3, 9]), [(2, 3, 5, 16)], False),
    "mse": (calling("mse_loss"), [(5, 7), (5, 7)], False),
    "mse-none": (calling("mse_loss", reduction="none"), [(5, 7), (5, 7)], True),
    "attention": (calling("attention", causal=True), QKV, True),
    "attention-dropout": (calling("attention", dropout=0.3, seed=5), QKV, False),
    "attention-bias": (with_bias, [*QKV, (9, 11)], True),
    "merge": (merged, [(2, 4, 9, 16), (2, 4, 9)], False),
}

every_call = pytest.mark.parametrize("name", CALLS)


def setup(name, lead=()):
    call, shapes, _ = CALLS[name]
    arrays = [mx.array(normal(lead + shape, seed=seed)) for seed, shape in enumerate(shapes)]
    return functools.partial(call, ua), arrays


def expected(name, arrays):
    return CALLS[name][0](ua.oracle, *map(np.array, arrays))


def weights(shape):
    return normal(shape, seed=99)


def gradients_of(function, count):
    def loss(*arrays):
        result = function(*arrays)
        return (result * mx.array(weights(result.shape))).sum()

    gradients = mx.grad(loss, argnums=tuple(range(count)))
    return gradients if count > 1 else lambda x: (gradients(x),)


def assert_gradients(name, arrays, gradients):
    """Each against a central difference of the oracle, along a random direction."""
    arrays, step = [np.array(x, np.float64) for x in arrays], 1e-5
    for slot, gradient in enumerate(map(np.array, gradients)):
        direction = normal(gradient.shape, np.float64, seed=50 + slot)
        ahead, behind = (
            expected(name, [*arrays[:slot], arrays[slot] + sign * step * direction, *arrays[slot + 1 :]])
            for sign in (1, -1)
        )
        slope = np.sum((ahead - behind) * weights(np.shape(ahead))) / (2 * step)
        assert abs(np.sum(gradient * direction) - slope) <= 2e-5 * np.linalg.norm(gradient)


@every_call
def test_forward_and_backward_evaluate_nothing(name):
    function, arrays = setup(name)
    pending = [mx.sin(x) for x in arrays]
    results = [function(*pending), *gradients_of(function, len(arrays))(*pending)]
    assert all("CustomKernel" in graph_of(result) for result in results)
    assert all(graph_of(x) == ["Sin"] for x in pending)


@every_call
def test_compile(name):
    function, arrays = setup(name)
    compiled = mx.compile(lambda *arrays: function(*arrays))
    for inputs in (arrays, [-x for x in arrays]):
        assert_close(compiled(*inputs), expected(name, inputs))


@every_call
@pytest.mark.parametrize("outer", [lambda f: f, mx.compile], ids=["plain", "compiled"])
def test_grad(name, outer):
    function, arrays = setup(name)
    assert_gradients(name, arrays, outer(gradients_of(function, len(arrays)))(*arrays))


@every_call
def test_vmap(name):
    function, arrays = setup(name, (MAPPED,))
    result = mx.vmap(function)(*arrays)
    launches = graph_of(function(*(x[0] for x in arrays))).count("CustomKernel")
    assert graph_of(result).count("CustomKernel") == launches * (1 if CALLS[name][2] else MAPPED)
    assert_close(result, np.stack([expected(name, [x[i] for x in arrays]) for i in range(MAPPED)]))


@every_call
def test_vmap_of_one_argument_along_its_last_axis(name):
    function, (_, *rest) = setup(name)
    first = setup(name, (MAPPED,))[1][0]
    result = mx.vmap(function, in_axes=(first.ndim - 1, *[None] * len(rest)))(mx.moveaxis(first, 0, -1), *rest)
    assert_close(result, np.stack([expected(name, [first[i], *rest]) for i in range(MAPPED)]))


@every_call
def test_vmap_of_grad_and_grad_of_vmap(name):
    function, arrays = setup(name, (MAPPED,))
    per_example = mx.vmap(gradients_of(function, len(arrays)))(*arrays)
    for i in range(MAPPED):
        assert_gradients(name, [x[i] for x in arrays], [gradient[i] for gradient in per_example])

    summed = gradients_of(lambda *arrays: mx.vmap(function)(*arrays).sum(0), len(arrays))(*arrays)
    for got, want in zip(summed, per_example, strict=True):
        assert_close(got, want, slack=2)


def test_nested_vmap():
    x = normal((2, 3, 4, 5))
    assert_close(mx.vmap(mx.vmap(lambda x: ua.softmax(x, 0)))(mx.array(x)), ua.oracle.softmax(x, 2))


def test_vmap_over_positions():
    x, positions = normal((3, 4, 8)), np.array([[0, 1, 2, 3], [9, 5, 7, 100]])
    result = mx.vmap(lambda positions: ua.rope(mx.array(x), positions))(mx.array(positions))
    assert_close(result, np.stack([ua.oracle.rope(x, row) for row in positions]))


def test_a_compiled_step_takes_a_new_offset_each_time():
    x = normal((1, 2, 1, 8))
    step = mx.compile(lambda x, offset: ua.rope(x, offset=offset))
    for offset in (3, 4):
        assert_close(step(mx.array(x), mx.array(offset)), ua.oracle.rope(x, offset=offset))


def test_a_compiled_step_takes_new_lengths_each_time():
    q, k, v = (normal(shape, seed=seed) for seed, shape in enumerate(QKV))
    step = mx.compile(lambda lengths: ua.attention(*map(mx.array, (q, k, v)), kv_lengths=lengths + 1))
    for lengths in (np.array([3, 8]), np.array([10, 1])):
        assert_close(step(mx.array(lengths)), ua.oracle.attention(q, k, v, kv_lengths=lengths + 1))


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
def test_the_cpu_backend_says_that_it_cannot_be_traced(transform):
    with pytest.raises(ua.UnsupportedError, match="only a GPU's backend"):
        transform(lambda x: ua.softmax(x, backend="cpu"))(mx.ones((2, 9)))


def test_vmap_over_no_examples():
    x = mx.zeros((0, 3, 8))
    assert mx.vmap(ua.softmax)(x).shape == x.shape
    assert mx.vmap(ua.mse_loss)(x, x).shape == (0,)
