"""Our ops under PyTorch's tracers: opcheck, torch.compile, torch.export."""

import numpy as np
import pytest

import unified_attn as ua

from .tensors import assert_close, assert_equal, on_each_device, randn, torch, with_gradients

QKV = [(2, 4, 9, 16), (2, 2, 11, 16), (2, 2, 11, 8)]


def token_major(q, k, v):
    return ua.attention(*(x.transpose(1, 2) for x in (q, k, v)), causal=True)


def every_option(q, k, v, bias, sinks):
    mask, slopes = torch.arange(11, device=q.device) != 3, np.array([0.5, 0.25, 0.125, 0.0625])
    options = {"window": (6, None), "softcap": 5.0, "q_offset": 1, "kv_lengths": [11, 7], "scale": 0.3}
    dropout = {"dropout": 0.25, "seed": 2**64 - 3}
    return ua.attention(
        q, k, v, mask=mask, bias=bias, sinks=sinks, alibi_slopes=slopes, return_lse=True, **options, **dropout
    )


def merged(q, k, v):
    first = ua.attention(q, k[:, :, :4], v[:, :, :4], return_lse=True)
    second = ua.attention(q, k[:, :, 4:], v[:, :, 4:], return_lse=True)
    return ua.merge_attention([first[0], second[0]], [first[1], second[1]])


CALLS = {
    "token-major": (token_major, [(2, 9, 4, 16), (2, 11, 2, 16), (2, 11, 2, 16)]),
    "every-option": (every_option, [*QKV, (4, 9, 11), (4,)]),
    "lse-alone": (lambda q, k, v: ua.attention(q, k, v, return_lse=True)[1], QKV),
    "packed-heads": (lambda q, k, v: ua.attention(q, k, v, num_heads=4), [(9, 32), (5, 16), (5, 8)]),
    "varlen": (lambda q, k, v: ua.varlen_attention(q, k, v, [0, 3, 8], [0, 5, 8], causal=True), [(8, 2, 16)] * 3),
    "merge": (merged, QKV),
    "softmax": (lambda x: ua.softmax(x.transpose(0, 1), 1), [(3, 5, 7)]),
    "rope": (lambda x: ua.rope(x.transpose(1, 2), offset=5, rotary_dim=8), [(2, 5, 3, 16)]),
    "mse": (lambda x, y: (ua.mse_loss(x, y), ua.mse_loss(x.T, y.T, reduction="none")), [(3, 5)] * 2),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "unified_attn":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@on_each_device
@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name, device):
    function, shapes = CALLS[name]
    with Recorder() as recorder:
        with_gradients(function, *randn(*shapes, device=device))
    assert len(recorder.calls) >= 2, "a forward and a backward op"
    for op, arguments in dict(recorder.calls).items():
        differentiable = ("q", "k", "v", "bias", "sinks", "outs", "lses", "x", "pred", "target")
        wanted = [field.name in differentiable and "backward" not in op.name() for field in op._schema.arguments]
        pairs = zip(arguments, wanted, strict=True)
        torch.library.opcheck(op, [x.detach().requires_grad_(grad) if torch.is_tensor(x) else x for x, grad in pairs])


@on_each_device
@pytest.mark.parametrize("name", CALLS)
def test_a_full_graph_gives_the_eager_bits(name, device):
    function, shapes = CALLS[name]
    inputs = randn(*shapes, device=device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_equal(with_gradients(compiled, *inputs), with_gradients(function, *inputs))


def block(x):
    q, k, v = x.unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
    q, k = ua.rope(q, offset=x.shape[1]), ua.rope(k)
    out = ua.torch.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    return ua.mse_loss(ua.softmax(out * 2), x[..., :32])


@on_each_device
def test_one_graph_serves_all_lengths(device):
    backend = "inductor" if device == "cuda" else "aot_eager"  # on the CPU, Inductor takes a minute of C++
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (9, 21):
            inputs = randn((3, tokens, 96), device=device)
            assert_close(with_gradients(compiled, *inputs), with_gradients(block, *inputs))


@on_each_device
def test_compiled_dropout_is_new_in_each_call_and_the_same_in_its_backward(device):
    q, k = randn((2, 16, 16), (2, 16, 16), device=device, grad=False)
    v = torch.eye(16, device=device).repeat(2, 1, 1).requires_grad_()  # the output is the dropped weights
    compiled = torch.compile(
        lambda: [ua.attention(q, k, v, dropout=0.5) for _ in "ab"], fullgraph=True, backend="aot_eager"
    )
    (first, second), (third, _) = compiled(), compiled()
    assert not torch.equal(first, second) and not torch.equal(first, third)
    assert_close(torch.autograd.grad(first.sum(), v)[0][..., 0], first.sum(1))


@on_each_device
def test_autocast_inside_a_graph(device):
    def function(q, k, v):
        with torch.autocast(device, torch.bfloat16):
            out = ua.attention(q, k, v)
            return out, ua.softmax(out)

    inputs = randn(*QKV, device=device)
    results = torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs)
    assert [x.dtype for x in results] == [torch.bfloat16, torch.float32]
    assert_equal(results, function(*inputs))


def test_explicit_backward_flash_tiles_and_out_in_a_graph():
    tiles = ua.TileConfig(64, 64)

    def function(q, k, v):
        out, lse = ua.attention(q, k, v, causal=True, return_lse=True)
        dq = ua.attention_backward(out, q, k, v, out, lse, causal=True).dq
        flash = ua.torch.flash_attn_func(ua.attention(q, q, q, tiles=tiles), q, q, window_size=(2, -1))
        return ua.rope(dq, out=dq), ua.softmax_backward(out, out), ua.mse_loss_backward(0.5, q, dq), flash

    inputs = randn(*QKV, grad=False)
    assert_equal(torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs), function(*inputs))


def test_bad_input_keeps_its_message_in_a_graph():
    q, k, v = randn(*QKV)
    with pytest.raises(ValueError, match="kv_lengths must be between 0 and 11, got 12"):
        torch.compile(lambda: ua.attention(q, k, v, kv_lengths=[12, 1]), backend="aot_eager")()
    lengths = torch.ones(2, requires_grad=True)
    with pytest.raises(ua.UnsupportedError, match="kv_lengths requires a gradient"):
        torch.compile(lambda: ua.attention(q, k, v, kv_lengths=lengths), backend="aot_eager")()


class Block(torch.nn.Module):
    forward = staticmethod(block)


def test_an_exported_graph_is_saved_and_computes_on_new_inputs(tmp_path):
    example, other = randn((3, 9, 96), (3, 9, 96), grad=False)
    torch.export.save(torch.export.export(Block(), (example,)), tmp_path / "block.pt2")
    assert_equal(torch.export.load(tmp_path / "block.pt2").module()(other), block(other))


def test_make_fx_and_vmap_see_our_ops():
    from torch.fx.experimental.proxy_tensor import make_fx

    example, other = randn((3, 9, 96), (3, 9, 96), grad=False)
    assert_equal(make_fx(block)(example)(other), block(other))
    assert_close(torch.vmap(ua.softmax)(other), ua.softmax(other))


def test_a_meta_tensor_does_not_get_the_plan_of_an_empty_one_on_the_cpu():
    assert ua.softmax(torch.empty(0, 3)).is_cpu
    assert ua.softmax(torch.empty(0, 3, device="meta")).is_meta


def test_meta_tensors_give_shapes():
    out, lse, dq, dk, dv = with_gradients(lambda *qkv: ua.attention(*qkv, return_lse=True), *randn(*QKV, device="meta"))
    assert [x.shape for x in (out, lse, dq, dk, dv)] == [(2, 4, 9, 8), (2, 4, 9), *QKV]
    assert out.is_meta
