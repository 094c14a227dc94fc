"""What PyTorch's users do with attention beyond one backward pass."""

import dataclasses
import functools
import tracemalloc
from unittest import mock

import pytest

import unified_attn as ua
from unified_attn.backends import cpu
from unified_attn.dispatch import clear_plans

from .tensors import assert_close, on_each_device, randn, torch

DOUBLE = {"dtype": torch.float64}


def every_option(q, k, v, bias, slopes, sinks, scale):
    options = {"causal": True, "softcap": 2.0, "kv_lengths": [4, 3], "dropout": 0.2, "seed": 5, "return_lse": True}
    return ua.attention(q, k, v, bias=bias, alibi_slopes=slopes, sinks=sinks, scale=scale, **options)


def packed(q, k, v, slopes):
    def curved(score, b, h, i, j):
        return score.sin() * (b + 1)

    return ua.varlen_attention(q, k, v, [0, 1, 3], [0, 2, 5], alibi_slopes=slopes, score_mod=curved)


def learned(q, k, v, table, gain, slopes):
    def score_mod(score, b, h, i, j):
        return (score * gain).sin() * table[h, i - j] + table[0, j] ** 2

    return ua.attention(q, k, v, score_mod=score_mod, alibi_slopes=slopes, return_lse=True)


@on_each_device
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (every_option, [(2, 2, 2, 2), (2, 1, 4, 2), (2, 1, 4, 3), (2, 4), (2,), (2,), ()]),
        (packed, [(3, 2, 2), (5, 1, 2), (5, 1, 2), (2, 2)]),
        (learned, [(1, 2, 2, 2), (1, 1, 3, 2), (1, 1, 3, 2), (2, 4), (), (2,)]),
        (functools.partial(ua.merge_attention, layout="bthd"), [(2, 3, 2, 2), (2, 2, 3)]),
    ],
    ids=["attention", "packed", "learned", "merge"],
)
def test_gradcheck_and_gradgradcheck_in_both_modes(function, shapes, device):
    inputs = randn(*shapes, device=device, **DOUBLE)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)


def test_the_gradient_of_a_tangent_of_what_a_score_function_reads():
    q, table, gain, slopes, ttable, tgain = randn((1, 2, 3, 2), (2, 4), (), (2,), (2, 4), (), **DOUBLE)

    def tangent(q, table, gain, ttable, tgain):
        return torch.func.jvp(lambda *x: learned(q, q, q, *x, slopes.detach()), (table, gain), (ttable, tgain))[1]

    assert torch.autograd.gradcheck(tangent, (q, table, gain, ttable, tgain))


def test_too_many_arrays_with_tangents_are_refused():
    q, *tables = randn((1, 3, 2), *[(3,)] * 5, grad=False)

    def attend(*tables):
        return ua.attention(q, q, q, score_mod=lambda score, b, h, i, j: score + sum(x[j] for x in tables))

    with pytest.raises(ua.UnsupportedError, match="reads 5 arrays, of which 5 have tangents"):
        torch.func.jvp(attend, tuple(tables), tuple(tables))


def test_the_gradient_of_dlse_is_zero_past_the_lengths():
    x, sinks = randn((2, 1, 3, 2), (1,), **DOUBLE)

    def lse(sinks):
        return ua.attention(x, x, x, sinks=sinks, q_lengths=[3, 1], return_lse=True)[1]

    assert torch.autograd.gradgradcheck(lse, [sinks])


def test_a_merged_part_without_keys_may_hold_anything():
    outs, lses, touts, tlses = randn(*[(2, 1, 3, 4), (2, 1, 3)] * 2, grad=False)
    outs[0], touts[0], lses[0] = torch.nan, torch.nan, -torch.inf
    assert_close(torch.func.jvp(ua.merge_attention, (outs, lses), (touts, tlses))[1], (touts[1], tlses[1]))


def dense(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def penalty(attend, x, weight):
    (slope,) = torch.autograd.grad(attend(*(x @ weight).chunk(3, -1)).float().square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), weight)


@on_each_device
def test_a_gradient_penalty_under_autocast(device):
    x, weight = randn((2, 20, 16), (16, 48), device=device)

    def cast(q, k, v):
        with torch.autocast(device, torch.bfloat16):
            return ua.attention(q, k, v)

    assert_close(penalty(cast, x, weight / 4), penalty(dense, x, weight / 4), 2e-2)


def test_attention_jvp_under_autocast():
    primals, tangents = (tuple(randn(*[(2, 20, 16)] * 3, grad=False, seed=seed)) for seed in (0, 1))
    with torch.autocast("cpu", torch.bfloat16):
        found = ua.attention_jvp(primals, tangents)
    assert found[1].dtype == torch.bfloat16
    assert_close(found, torch.func.jvp(dense, primals, tangents), 2e-2)


def with_launches(function, *inputs):
    calls, prepare = [], cpu.prepare

    def counting(problem, library):
        launch = prepare(problem, library)
        return dataclasses.replace(launch, run=lambda operands: calls.append(1) or launch.run(operands))

    clear_plans()
    with mock.patch.object(cpu, "prepare", counting):
        result = function(*inputs)
    clear_plans()
    return result, len(calls)


@pytest.mark.parametrize("transform", ["grad", "jacfwd", "hessian"])
def test_examples_and_directions_share_their_launches(transform):
    def launches(count):
        (x,) = randn((count, 1, count, 2), grad=False)
        each = getattr(torch.func, transform)(lambda x: ua.attention(x, x, x).square().sum())
        return with_launches(torch.vmap(each), x)[1]

    assert launches(2) == launches(5) > 0


@pytest.mark.parametrize("transform", ["grad", "jacfwd", "hessian"])
@pytest.mark.parametrize("lead", [(), (2,)], ids=["one sequence", "two"])
@pytest.mark.parametrize("mapped", ["mask", "kv_lengths", "bias"])
def test_examples_with_their_own_padding_and_a_learned_bias_share_their_launches(mapped, lead, transform):
    x, bias, noise = randn((3, *lead, 2, 3, 2), (3, 3, 3), (3, 3), grad=False, **DOUBLE)
    lengths = (torch.arange(x[..., 0, 0, 0].numel()) % 3 + 1).reshape(3, *lead)
    arrays = {"bias": bias, "mask": noise > -0.5, "kv_lengths": lengths}

    def loss(bias, mask, kv_lengths, x):
        return ua.attention(x, x, x, bias=bias, mask=mask, kv_lengths=kv_lengths).square().sum()

    each = getattr(torch.func, transform)(loss, argnums=0)
    expected = [
        with_launches(each, *(array[n if name == mapped else 0] for name, array in arrays.items()), x[n])
        for n in range(3)
    ]
    axes = [0 if name == mapped else None for name in arrays]
    given = [array if name == mapped else array[0] for name, array in arrays.items()]
    found, launches = with_launches(torch.vmap(each, (*axes, 0)), *given, x)
    assert_close(found, torch.stack([result for result, _ in expected]), 1e-12)
    assert launches == expected[0][1] <= 5


def test_attention_jvp_takes_an_array_as_its_scale():
    primals, tangents = (tuple(randn(*[(2, 5, 4)] * 3, grad=False, seed=seed)) for seed in (0, 1))
    found = ua.attention_jvp(primals, tangents, scale=torch.tensor(0.3))
    assert_close(found, ua.attention_jvp(primals, tangents, scale=0.3))


def test_memory_is_linear():
    def peak(tokens):
        x, slopes = randn((1, tokens, 8), (1,))
        tracemalloc.start()
        out = ua.attention(x, x, x, alibi_slopes=slopes, window=(64, 0))
        first = torch.autograd.grad(out.square().sum(), (x, slopes), create_graph=True)
        torch.autograd.grad(sum(gradient.square().sum() for gradient in first), (x, slopes))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(16384) < 16384**2 // 8  # a bit for each score


def test_a_third_derivative_raises():
    (x,) = randn((5, 8))
    loss = ua.attention(x, x, x)
    for _ in range(2):
        (loss,) = torch.autograd.grad(loss.square().sum(), x, create_graph=True)
    with pytest.raises(ua.UnsupportedError, match="no third derivative"):
        loss.sum().backward()


def test_mistakes_in_attention_jvp_are_named():
    x = torch.ones(4, 32)
    cache = ua.quantize(x, group_size=32)
    for words, error, primals, tangents, options in [
        ("tangents must be a tuple", TypeError, (x, x, x), x, {}),
        ("primals must be a tuple", TypeError, (x, x), (x, x, x), {}),
        ("tk must have the shape of k", ValueError, (x, x, x), (x, x[:2], x), {}),
        ("tv must have the dtype of v", TypeError, (x, x, x), (x, x, x.double()), {}),
        ("unexpected keyword argument 'dlse'", TypeError, (x, x, x), (x, x, x), {"dlse": x}),
        ("scale must be a number or an array with no axes", ValueError, (x, x, x), (x, x, x), {"scale": x[0]}),
        ("quantized keys and values has no", ua.UnsupportedError, (x, cache, cache), (x, None, None), {}),
    ]:
        with pytest.raises(error, match=words):
            ua.attention_jvp(primals, tangents, **options)
    assert not ua.attention_jvp((x, x, x), [None] * 3)[1].any()


@pytest.mark.parametrize(("saved", "forward_passes"), [(True, 1), (False, 2)])
def test_selective_checkpointing(saved, forward_passes):
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    (x,) = randn((2, 9, 8))
    contexts = functools.partial(create_selective_checkpoint_contexts, list(ua.torch.ATTENTION_OPS) * saved)
    clear_plans()
    with mock.patch.object(cpu.forward, "sequence_groups", wraps=cpu.forward.sequence_groups) as forward:
        out = checkpoint(lambda x: ua.attention(x.sin(), x, x).exp(), x, use_reentrant=False, context_fn=contexts)
        found = torch.autograd.grad(out.sum(), x)
    assert forward.call_count == forward_passes
    assert_close(found, torch.autograd.grad(dense(x.sin(), x, x).exp().sum(), x))
