"""Paged and quantized caches, and `invariant`, under PyTorch's compiler, autograd and autocast."""

import pytest

import unified_attn as ua

from .tensors import assert_close, assert_equal, float64, on_each_device, randn, torch, with_gradients

TABLE = torch.tensor([[3, 0], [1, 2]], dtype=torch.int32)
SHAPES = (2, 4, 3, 64), (4, 2, 8, 64), (4, 2, 8, 32)


@on_each_device
@pytest.mark.parametrize("format", [None, "int4", "fp8"])
def test_compiled(format, device):
    def step(q, k, v, table, lengths):
        if format:
            k, v = ua.quantize(k, format, 32), ua.quantize(v, format, 32)
        out, lse = ua.attention(q, k, v, block_table=table, kv_lengths=lengths, causal=True, return_lse=True)
        return (out * 2, lse, ua.dequantize(v)) if format else (out * 2, lse)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for table, lengths in [(TABLE, [16, 5]), (TABLE.repeat(1, 2), [3, 30])]:
        given = *randn(*SHAPES, grad=False, device=device), table.to(device), torch.tensor(lengths, device=device)
        assert_equal(compiled(*given), step(*given))


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_a_compiled_function_takes_a_quantized_cache(format):
    q, k, v = randn((5, 4, 64), (4, 8, 2, 64), (4, 8, 2, 32), grad=False)
    k, v = ua.quantize(k, format, 32), ua.quantize(v, format, 32)

    def step(q, k, v):
        return ua.varlen_attention(q, k, v, [0, 4, 5], None, block_table=TABLE, invariant=True).sum(-1)

    assert_equal(torch.compile(step, fullgraph=True, backend="aot_eager")(q, k, v), step(q, k, v))


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_the_shapes_that_a_compiler_is_told(format):
    def results(q, k, v):
        k, v = ua.quantize(k, format, 32), ua.quantize(v, format, 32)
        found = *k[1:], ua.attention(q, k, v, block_table=TABLE.to(q.device))
        return [(x.shape, x.dtype) for x in found if x is not None]

    real = randn(*SHAPES, grad=False, dtype=torch.bfloat16)
    assert results(*[x.to("meta") for x in real]) == results(*real)


def test_asking_for_a_gradient_raises():
    q, k, v = randn(*SHAPES)
    quantized = [ua.quantize(x.detach()[:2], "int8", 32) for x in (k, v)]
    for result in [ua.attention(q, k, v, block_table=TABLE), ua.attention(q, *quantized), ua.quantize(k).scales]:
        with pytest.raises(ua.UnsupportedError, match="has no derivative: train on"):
            result.sum().backward()
    with pytest.raises(ua.UnsupportedError, match="has no derivative: train on"):
        torch.func.jvp(lambda q: ua.attention(q, k, v, block_table=TABLE), (q,), (q,))


def test_invariant_is_differentiated():
    q, k, v = randn(*[(2, 2, 9, 16)] * 3)
    found, expected = (
        with_gradients(lambda *x, on=on: ua.attention(*x, invariant=on), q, k, v) for on in (True, False)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_never_casts_a_cache(dtype):
    (q,), (k, v) = randn(SHAPES[0], grad=False), randn(*SHAPES[1:], dtype=dtype, grad=False)
    quantized = [ua.quantize(x, "fp8") for x in (k, v)]
    with torch.autocast("cpu", torch.bfloat16):
        found = [ua.attention(q, *cache, block_table=TABLE) for cache in ((k, v), quantized)]
    assert_equal(found[0], ua.attention(q.to(dtype), k, v, block_table=TABLE))
    assert_equal(found[1], ua.attention(q.bfloat16(), *quantized, block_table=TABLE))


def test_fp8_is_pytorchs():
    (x,) = randn((50, 40), grad=False)
    found = ua.quantize(x, "fp8")
    assert_equal(found.data.float(), (x / found.scales).to(torch.float8_e4m3fn).float())
    assert_equal(ua.dequantize(found), found.data.float() * found.scales)


def test_vmap():
    q, k, v = randn((3, *SHAPES[0]), (3, *SHAPES[1]), SHAPES[2], grad=False)

    def step(q, k):
        return ua.attention(q, ua.quantize(k), ua.quantize(v, "int8", 32), block_table=TABLE)

    assert_close(torch.vmap(step)(q, k), float64(torch.stack(list(map(step, q, k)))))
