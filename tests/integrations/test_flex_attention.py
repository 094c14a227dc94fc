"""`ua.torch.flex_attention` against the dense formula in PyTorch, and masks and score functions in compiled code."""

import functools
from unittest import mock

import numpy as np
import pytest

import unified_attn as ua
from unified_attn.masks import build

from .tensors import assert_close, assert_equal, on_each_device, randn, torch, with_gradients

flex = pytest.importorskip("torch.nn.attention.flex_attention")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint

LENGTH = 150
SHAPES = (2, 4, LENGTH, 16), (2, 2, LENGTH, 16), (2, 2, LENGTH, 16)


def formula(q, k, v, score_mod=None, visible=True):
    """In float64, with the function on whole grids of indices. `visible` is a dense mask or a function."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * q.shape[-1] ** -0.5
    indices = torch.meshgrid(*(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij")
    scores = scores if score_mod is None else score_mod(scores, *indices)
    visible = torch.as_tensor(visible(*indices) if callable(visible) else visible, device=q.device)
    sees_any = visible.expand_as(scores).any(-1, keepdim=True)
    return scores.masked_fill(~visible & sees_any, -torch.inf).softmax(-1) @ v * sees_any


def ours(*args, **options):
    return ua.torch.flex_attention(*args, **options, enable_gqa=True)


def relative(table):
    return lambda score, b, h, i, j: torch.tanh(score) + table[h, (i - j).clamp(-20, 20)]


@on_each_device
@pytest.mark.parametrize("block_size", [128, 40, (16, 64)])
def test_pytorchs_mask_and_a_learned_table(block_size, device):
    *qkv, table = randn(*SHAPES, (4, 41), device=device)
    document = torch.arange(LENGTH, device=device) // torch.tensor([[50], [90]], device=device)
    keep = flex.and_masks(lambda b, h, i, j: document[b, i] == document[b, j], lambda b, h, i, j: i + h >= j)
    mask = flex.create_block_mask(keep, 2, 4, LENGTH, LENGTH, device=device, BLOCK_SIZE=block_size)
    actual = with_gradients(lambda q, k, v, table: ours(q, k, v, relative(table), mask), *qkv, table)
    assert_close(actual, with_gradients(lambda q, k, v, table: formula(q, k, v, relative(table), keep), *qkv, table))
    arrays = [x.detach().cpu().numpy() for x in qkv]
    assert_close(actual[0], ua.oracle.attention(*arrays, score_mod=relative(table), mask=mask))


@pytest.mark.parametrize("mask_mod", [None, lambda b, h, i, j: (i + j + h) % 2 == 0])
def test_the_function_counts_only_in_the_blocks_listed_as_partial(mask_mod):
    q, k, v = randn(*SHAPES)
    counts, partial, full = (
        torch.tensor([[[1, 0, 1]]]),
        torch.tensor([[[[2], [1], [0]]]]),
        torch.tensor([[[[0], [2], [1]]]]),
    )
    lists = counts.int(), partial.int(), torch.ones_like(counts).int(), full.int()
    mask = flex.BlockMask.from_kv_blocks(*lists, 64, mask_mod, (LENGTH, LENGTH), compute_q_blocks=False)

    def visible(b, h, i, j):
        is_partial = (j // 64 == partial[0, 0, i // 64, 0]) & (i // 64 != 1)
        return (j // 64 == full[0, 0, i // 64, 0]) | (is_partial & mask_mod(b, h, i, j) if mask_mod else is_partial)

    assert_close(ours(q, k, v, block_mask=mask), formula(q, k, v, visible=visible))


def test_pytorchs_mask_is_converted_again_only_when_it_changes():
    q, k, v = randn(*SHAPES)
    offset = torch.tensor(0)
    mask = flex.create_block_mask(lambda b, h, i, j: (i + j + offset) % 3 > 0, None, None, LENGTH, LENGTH, "cpu")
    with torch.inference_mode():
        first = ours(q, k, v, block_mask=mask)
    with mock.patch.object(build, "_Builder", side_effect=AssertionError("it was built again")):
        assert_equal(with_gradients(lambda *qkv: ours(*qkv, block_mask=mask), q, k, v)[0], first)
    offset += 1
    assert_close(ours(q, k, v, block_mask=mask), formula(q, k, v, visible=mask.mask_mod))
    mask.mask_mod = lambda b, h, i, j: (i + j + offset) % 4 > 0
    assert_close(ours(q, k, v, block_mask=mask), formula(q, k, v, visible=mask.mask_mod))


def test_what_is_returned():
    q, k = randn(SHAPES[0], (1, 4, 20, 16))
    expected = ua.attention(q, k.expand(2, -1, -1, -1), k.expand(2, -1, -1, -1), scale=0.5, return_lse=True)
    assert_equal(ours(q, k, k, scale=0.5, return_lse=True, kernel_options={"BLOCK_M": 32}), expected)
    out, aux = ours(q, k, k, scale=0.5, return_aux=flex.AuxRequest(lse=True))
    assert_equal((out, aux.lse), expected)
    assert ours(q, k, k, return_aux=flex.AuxRequest())[1] == flex.AuxOutput()


def test_mistakes_are_named():
    q, k, v = randn(*SHAPES)
    with pytest.raises(ValueError, match="enable_gqa"):
        ua.torch.flex_attention(q, k, v)
    with pytest.raises(ValueError, match=r"\[B, H, T, D\]"):
        ours(q[0], k[0], v[0])
    with pytest.raises(TypeError, match="block_mask must be a BlockMask"):
        ours(q, k, v, block_mask=torch.ones(LENGTH, LENGTH).bool())
    with pytest.raises(ValueError, match="made for scores"):
        ours(q, k, v, block_mask=flex.create_block_mask(flex.noop_mask, None, None, 256, 256, "cpu"))
    with pytest.raises(ValueError, match="return_aux"):
        ours(q, k, v, return_lse=True, return_aux=flex.AuxRequest())
    with pytest.raises(ua.UnsupportedError, match="max_scores"):
        ours(q, k, v, return_aux=flex.AuxRequest(max_scores=True))
    with pytest.raises(TypeError, match="dot cannot be traced"):
        ours(q, k, v, lambda score, b, h, i, j: torch.dot(score, score))


def test_a_derivative_of_the_users_own_is_refused():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, gradient: gradient)

    with pytest.raises(TypeError, match="its own backward"):
        ours(*randn(*SHAPES), lambda score, b, h, i, j: StraightThrough.apply(score))
    compiled = torch.compile(lambda *x: ours(*x, lambda s, b, h, i, j: StraightThrough.apply(s)), backend="eager")
    with pytest.raises(TypeError, match="its own backward"):
        compiled(*randn(*SHAPES))
    with pytest.raises(TypeError, match=r"prims\.tanh cannot be traced"):
        ours(*randn(*SHAPES), lambda score, b, h, i, j: torch.ops.prims.tanh(score))


def test_a_captured_number_is_compared_with_a_symbolic_size():
    nine = ua.capture(torch.tensor(9))

    def attend(x):
        return ours(x, x, x, lambda score, b, h, i, j: score * (nine == x.shape[2]) + (x.shape[2] != nine) * (i > j))

    compiled = torch.compile(attend, backend="eager", dynamic=True, fullgraph=True)
    for x in randn((1, 2, 9, 8), (1, 2, 11, 8)):
        assert torch.equal(compiled(x), attend(x))


def masks(device):
    document = torch.arange(LENGTH, device=device).expand(2, -1) // 50

    def keep(b, h, i, j):
        return (document[b, i] == document[b, j]) & (i >= j)

    built, theirs = ua.block_mask(keep, LENGTH, LENGTH), flex.create_block_mask(keep, 1, 1, LENGTH, LENGTH, device)
    return {
        "built": lambda q: built,
        "function": lambda q: keep,
        "pytorch": lambda q: theirs,
        "chosen": lambda q: ua.block_mask(q[:, :, :3, :3] > 0, LENGTH, LENGTH, block_size=64),
    }


def attend(make):
    return lambda q, k, v, table: ua.attention(q, k, v, mask=make(q), score_mod=relative(table))


@on_each_device
@pytest.mark.parametrize("name", ["built", "function", "pytorch", "chosen"])
def test_compiled(name, device):
    inputs, function = randn(*SHAPES, (4, 41), device=device), attend(masks(device)[name])
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_equal(with_gradients(compiled, *inputs), with_gradients(function, *inputs))


def test_compiled_for_any_length_and_number():
    def function(q, window):
        return ua.attention(
            q,
            q,
            q,
            mask=lambda b, h, i, j: i - j < window,
            score_mod=lambda s, b, h, i, j: s + j % window + (window == i) + (j != q.shape[2] - 1),
        )

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    for stance, length, window in (("default", 70, 9), ("fail_on_recompile", 200, 33)):
        (q,) = randn((2, 3, length, 16), grad=False)
        with torch.compiler.set_stance(stance):
            assert_equal(compiled(q, window), function(q, window))


def test_every_spelling_compiles_within_a_checkpoint():
    q, table, gain = randn((1, 2, 20, 16), (2, 9), ())
    captured = ua.capture(table)

    def score_mod(s, b, h, i, j):
        total = (2 - s) + 3 / (2 + s * s) + 2**-h + 7 // (j + 1) + 7 % (i + 1) + (i > 3) + (1 << h) + (5 | i) / 9
        total += abs(s) + abs(abs(i - j) - 3).to(s.dtype).sqrt() + ~(i > j) + gain.where(i > j, s)
        total *= gain
        return total + table[h][j] + captured[h, abs(i - j)] * captured[0][1] + torch.nn.functional.silu(s)

    def function(q, *_):
        return checkpoint(lambda q: ua.attention(q, q, q, score_mod=score_mod), q, use_reentrant=False)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_equal(with_gradients(compiled, q, table, gain), with_gradients(function, q, table, gain))


def test_what_the_compiler_cannot_trace_runs_outside_its_graph():
    (q,) = randn((1, 2, 20, 16), grad=False)

    def with_a_break(s, b, h, i, j):
        s = s * 2
        torch._dynamo.graph_break()
        return abs(s) + j

    for score_mod in (with_a_break, lambda s, b, h, i, j: np.tanh(s) + j):
        torch.compiler.reset()
        function = functools.partial(ua.attention, score_mod=score_mod)
        assert_equal(torch.compile(lambda q, f=function: f(q, q, q), backend="aot_eager")(q), function(q, q, q))
    with pytest.raises(TypeError, match="truth value"):
        torch.compile(
            lambda q: ua.attention(q, q, q, score_mod=lambda s, b, h, i, j: s if i > j else 0.0), backend="eager"
        )(q)


def test_a_mask_for_each_example_of_a_vmap():
    (q,), limits = randn((2, 1, 70, 16)), torch.tensor([3, 66])

    def function(q, limit):
        return ua.attention(q, q, q, mask=lambda b, h, i, j: j < limit)

    assert_close(
        torch.vmap(function)(q, limits), ua.attention(q, q, q, mask=torch.arange(70) < limits.view(2, 1, 1, 1))
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA device")
@pytest.mark.parametrize("name", ["built", "function", "pytorch", "chosen"])
def test_in_a_cuda_graph(name):
    inputs, function = randn(*SHAPES, (4, 41), device="cuda", grad=False), attend(masks("cuda")[name])
    function(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = function(*inputs)
    for x in inputs:
        x.neg_()
    graph.replay()
    assert_equal(out, function(*inputs))
