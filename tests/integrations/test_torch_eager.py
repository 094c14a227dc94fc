"""Our ops among PyTorch's eager machinery."""

import subprocess
import sys

import pytest

import unified_attn as ua

from .tensors import assert_close, assert_equal, on_each_device, randn, torch, with_gradients

QKV = [(2, 2, 20, 16)] * 3


def test_drop_ins_load_only_when_named():
    program = """
import sys, unified_attn as ua
assert not {"torch", "mlx", "cupy", "transformers"} & set(sys.modules)
assert not hasattr(ua, "jax")
ua.torch.scaled_dot_product_attention
assert "torch" in sys.modules and not {"mlx", "transformers", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype, device):
    q, k, v = randn(*QKV, device=device)

    def under_autocast(q, k, v):
        with torch.autocast(device, dtype):
            return ua.attention(q, k.to(dtype), v)

    expected = with_gradients(lambda *qkv: ua.attention(*(x.to(dtype) for x in qkv)), q, k, v)
    assert_equal(with_gradients(under_autocast, q, k, v), expected)
    with torch.autocast(device, dtype):
        half = q.detach().to(dtype)
        assert ua.softmax(half).dtype == ua.mse_loss(half, half, reduction="none").dtype == torch.float32
        assert ua.rope(half).dtype == ua.softmax(half, out=half).dtype == dtype
        assert ua.attention(q.double(), k.double(), v.double()).dtype == torch.float64


@on_each_device
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_weights_again(reentrant, device):
    from torch.utils.checkpoint import checkpoint

    def layer(q, k, v):
        return ua.attention(ua.rope(q), k, v, causal=True, dropout=0.3).square()

    def gradients(function):
        inputs = randn(*QKV, device=device)
        torch.manual_seed(1)
        function(*inputs).sum().backward()
        return [x.grad for x in inputs]

    assert_equal(gradients(lambda *qkv: checkpoint(layer, *qkv, use_reentrant=reentrant)), gradients(layer))


@on_each_device
def test_inference_mode(device):
    q, k, v = randn(*QKV, device=device)
    expected = ua.softmax(ua.attention(q, k, v))
    with torch.inference_mode():
        out = ua.attention(q, k, v)
        assert ua.softmax(out, out=out) is out
    assert out.is_inference()
    assert_close(out, expected)


def test_rope_is_linear_and_has_every_derivative():
    assert torch.autograd.gradgradcheck(ua.rope, randn((3, 4), dtype=torch.float64))


@pytest.mark.parametrize("name", ["q_lengths", "kv_lengths", "q_offset"])
def test_a_constant_that_requires_a_gradient_raises(name):
    (x,) = randn((1, 2, 5, 8), grad=False)
    options = {name: torch.ones(1, requires_grad=True)}
    with pytest.raises(ua.UnsupportedError, match=f"{name} requires a gradient"):
        ua.attention(x, x, x, **options)
    with torch.no_grad():
        assert ua.attention(x, x, x, **options).shape == x.shape


@pytest.mark.parametrize("name", ["kv_lengths", "q_lengths", "q_offset", "alibi_slopes", "sinks"])
def test_a_list_cannot_be_uploaded_during_a_capture(name, monkeypatch):
    (x,) = randn(QKV[0], grad=False)
    ua.attention(x, x, x, **{name: [2, 1]})
    monkeypatch.setattr(ua.arrays.library_of(x), "is_capturing", lambda: True)
    with pytest.raises(ua.UnsupportedError, match=f"^{name} is on the host.*pass a torch array"):
        ua.attention(x, x, x, **{name: [2, 1]})


def test_changes_between_forward_and_backward():
    q, k, v = randn(*QKV)
    lengths = [20, 7]
    expected = torch.autograd.grad(ua.attention(q, k, v, kv_lengths=lengths).sum(), k)
    out = ua.attention(q, k, v, kv_lengths=lengths)
    lengths[1] = 20
    assert_equal(torch.autograd.grad(out.sum(), k, retain_graph=True), expected)
    out.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_result_that_backward_does_not_need_may_be_written_to():
    (x,) = randn((2, 5, 3, 8))
    expected = with_gradients(lambda x: ua.rope(x, layout="bthd") * 2, x)
    assert_equal(with_gradients(lambda x: ua.rope(x, layout="bthd").mul_(2), x), expected)


@pytest.mark.parametrize(
    ("call", "shapes", "scores"),
    [
        (ua.attention, [(3, 4, 5, 16), (3, 2, 7, 16), (3, 2, 7, 8)], 3 * 4 * 5 * 7),
        (lambda *x: ua.attention(*x, layout="bthd"), [(5, 4, 16), (7, 2, 16), (7, 2, 8)], 4 * 5 * 7),
        (lambda *x: ua.attention(*x, num_heads=4), [(3, 5, 64), (3, 7, 32), (3, 7, 16)], 3 * 4 * 5 * 7),
        (lambda *x: ua.varlen_attention(*x, [0, 3, 6], [0, 4, 8]), [(6, 4, 16), (8, 2, 16), (8, 2, 8)], 2 * 4 * 3 * 4),
    ],
    ids=["bhtd", "bthd", "num_heads", "varlen"],
)
def test_flops_are_counted(call, shapes, scores):
    from torch.utils.flop_counter import FlopCounterMode

    inputs = randn(*shapes)
    with FlopCounterMode(display=False) as counter:
        out = call(*inputs)
        assert counter.get_total_flops() == 2 * scores * (16 + 8)
        out.sum().backward()
    assert counter.get_total_flops() == 2 * scores * (4 * 16 + 3 * 8)
