"""A repeated eager backward pass skips its rule, unless anything differs that the rule or the plan would see."""

import gc
import weakref

import pytest

import unified_attn as ua
from tests import address_backend
from unified_attn import dispatch

from .tensors import assert_equal, on_each_device, randn, torch, with_gradients

SHAPE = (2, 2, 6, 8)


@pytest.fixture
def rules_run(monkeypatch):
    from unified_attn.bindings.torch.autograd import Recipe

    calls, gradients = [], Recipe.gradients
    monkeypatch.setattr(Recipe, "gradients", lambda *arguments: calls.append(None) or gradients(*arguments))
    dispatch.clear_plans()
    return calls


def afresh(function):
    dispatch.clear_plans()
    return function()


CALLS = {
    "attention": lambda q, k, v, n: ua.attention(q, k, v, causal=True),
    "lse": lambda q, k, v, n: ua.attention(q, k, v.detach(), return_lse=True),
    "integers": lambda q, k, v, n: ua.attention(q, k, v, causal=True, q_offset=n, dropout=0.5, seed=n * n),
    "softmax": lambda q, k, v, n: ua.softmax(q),
    "rope": lambda q, k, v, n: ua.rope(q, offset=n),
    "mse": lambda q, k, v, n: ua.mse_loss(q, k.detach()),
}


@on_each_device
@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_pass_runs_no_rule_and_gives_the_same_bits(name, device, rules_run):
    def run(n):
        q, k, v = randn(*[SHAPE] * 3, device=device, seed=n)
        return with_gradients(lambda q: CALLS[name](q, k, v, n), q)

    run(1)
    quick = run(2)
    assert len(rules_run) == 1
    assert_equal(quick, afresh(lambda: run(2)))


def test_tensors_that_were_one_object_in_the_first_pass(rules_run):
    x, *qkv = randn(*[SHAPE] * 4)
    with_gradients(lambda x: ua.attention(x, x, x), x)
    assert_equal(with_gradients(ua.attention, *qkv), afresh(lambda: with_gradients(ua.attention, *qkv)))
    assert len(rules_run) == 2


def transposed(x):
    return x.mT.contiguous().mT


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


@pytest.mark.parametrize("change", [transposed, misaligned, lambda x: torch.complex(x, -x).conj().imag])
@pytest.mark.parametrize("what", ["cotangent", "saved"])
def test_another_layout_gets_its_own_plan(what, change):
    dout, *qkv = randn(*[SHAPE] * 4)
    with address_backend.installed() as log:
        expected = torch.autograd.grad(ua.attention(*qkv), qkv, dout)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, change if what == "saved" else lambda x: x):
            out = ua.attention(*qkv)
        actual = torch.autograd.grad(out, qkv, change(dout) if what == "cotangent" else dout)
        assert len(log.prepared) + len(log.resized) == 3
    torch.testing.assert_close(actual, expected)


def test_a_cotangent_that_the_first_pass_lacked():
    qkv = randn(*[SHAPE] * 3)

    def both():
        return with_gradients(lambda *qkv: ua.attention(*qkv, return_lse=True), *qkv)

    expected = afresh(both)
    afresh(lambda: with_gradients(lambda *qkv: ua.attention(*qkv, return_lse=True)[0], *qkv))
    assert_equal(both(), expected)


def test_a_shortcut_keeps_no_tensor():
    qkv = randn(*[SHAPE] * 3)
    afresh(lambda qkv=qkv: with_gradients(ua.attention, *qkv))
    storage = weakref.ref(qkv[0].untyped_storage())
    del qkv
    gc.collect()
    assert storage() is None
