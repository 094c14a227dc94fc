"""The drop-ins for PyTorch's SDPA and for FlashAttention, against the originals' meanings."""

import inspect

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance import checks

from .tensors import assert_close, assert_equal, float64, randn, torch, with_gradients

F = torch.nn.functional
sdpa = ua.torch.scaled_dot_product_attention


@pytest.fixture
def device(target, monkeypatch):
    """A drop-in has no `backend` argument, so the variable chooses."""
    if target.library.module != "torch":
        pytest.skip("not a PyTorch target")
    monkeypatch.setenv("UNIFIED_ATTN_BACKEND", target.backend)
    return target.library.device


def in_float64(function, *tensors, **options):
    """PyTorch's results and gradients on the CPU."""

    def exact(x):
        is_float = torch.is_tensor(x) and x.is_floating_point()
        return x.detach().cpu().double().requires_grad_(x.requires_grad) if is_float else x

    options = {name: exact(x) for name, x in options.items()}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return with_gradients(lambda *xs: function(*xs, **options), *map(exact, tensors))


def samples(name, device, dtype):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(op for op in op_db if op.name == name and not op.variant_test_name)
    torch.manual_seed(0)
    return list(info.sample_inputs(device, dtype, requires_grad=True))


def dropped_like_ours(q, k, v, dropout_p, is_causal, seed):
    """No two libraries drop the same weights, so the kept set comes from the oracle."""
    identity = torch.eye(k.shape[-2], dtype=q.dtype).expand(*k.shape[:-1], -1)
    weights = F.scaled_dot_product_attention(q, k, identity, is_causal=is_causal)
    zeros = [np.zeros((*weights.shape[:-2], length, 1)) for length in weights.shape[-2:]]
    kept = ua.oracle.attention_weights(*zeros, dropout=dropout_p, seed=seed) > 0
    return weights * torch.from_numpy(kept) / (1 - dropout_p) @ v


@pytest.mark.autograd
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shrink", [1, 8], ids=["as-given", "unit-scale"])
def test_opinfo_samples_of_sdpa(shrink, dtype, device):
    """Samples lie in [-9, 9], so most rows put all their weight on one key. Their dq and dk then cancel to the
    rounding of the saved output, and are measured against the terms that cancel. Shrunk, they get no such floor.
    """
    cases = samples("nn.functional.scaled_dot_product_attention", device, getattr(torch, dtype))
    assert len(cases) >= 25
    for index, case in enumerate(cases):
        inputs, options = [x / shrink for x in (case.input, *case.args)], case.kwargs
        if options["dropout_p"]:
            torch.manual_seed(index)
            seed = ua.arrays.library_of(case.input).draw_seed().item()
            expected = in_float64(dropped_like_ours, *inputs, **options, seed=seed)
        else:
            expected = in_float64(F.scaled_dot_product_attention, *inputs, **options)
        torch.manual_seed(index)
        actual = with_gradients(lambda *qkv, options=options: sdpa(*qkv, **options), *inputs)
        out, dq, dk, dv = zip(map(float64, actual), map(float64, expected), strict=True)
        checks.assert_close(*out, checks.FORWARD[np.dtype(dtype)], f"out of sample {index}")
        checks.assert_close(*dv, checks.GRADIENT[np.dtype(dtype)], f"dv of sample {index}")
        terms = checks.norm(out[1]) * float64(inputs[1]).std() if shrink == 1 else 0
        for pair in (dq, dk):
            checks.assert_close(*pair, checks.GRADIENT[np.dtype(dtype)], f"dq or dk of sample {index}", terms)


@pytest.mark.autograd
@pytest.mark.parametrize("name", ["softmax", "nn.functional.mse_loss"])
def test_opinfo_samples_of_softmax_and_mse(name, device):
    ours, theirs = (ua.softmax, torch.softmax) if name == "softmax" else (ua.mse_loss, F.mse_loss)
    cases = samples(name, device, torch.float32)
    assert len(cases) >= 6
    for case in cases:
        tensors = [x for x in (case.input, *case.args) if torch.is_tensor(x)]
        rest, options = case.args[len(tensors) - 1 :], case.kwargs
        actual = with_gradients(lambda *xs: ours(*xs, *rest, **options), *tensors)  # noqa: B023
        expected = in_float64(lambda *xs: theirs(*xs, *rest, **options), *tensors)  # noqa: B023
        torch.testing.assert_close([x.cpu() for x in actual], [x.float() for x in expected], rtol=5e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(5, 8), (7, 8), (7, 4)], {"is_causal": True}),
        ([(2, 7, 8), (2, 3, 8), (2, 3, 8)], {"is_causal": True, "scale": 0.7}),
        ([(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 4)], {"enable_gqa": True}),
        ([(2, 6, 5, 8), (2, 2, 7, 8), (2, 3, 7, 4)], {"enable_gqa": True}),
        ([(2, 4, 5, 8), (1, 1, 7, 8), (2, 4, 7, 4)], {}),
        ([(2, 4, 5, 8), (2, 1, 7, 8), (2, 1, 7, 4)], {}),
        ([(5, 8), (3, 2, 4, 7, 8), (2, 1, 7, 4)], {}),
        ([(2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8), (2, 1, 5, 7)], {}),
        ([(2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8)], {"attn_mask": torch.ones(5, 7, dtype=torch.bool).tril(-1)}),
        ([(2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8)], {"dropout_p": 1.0}),
    ],
)
def test_sdpa_means_what_pytorch_means(shapes, options):
    inputs = randn(*shapes, dtype=torch.float64)
    expected = in_float64(F.scaled_dot_product_attention, *inputs, **options)
    assert_close(with_gradients(lambda *xs: sdpa(*xs, **options), *inputs), expected, 1e-12)


@pytest.mark.parametrize(("kind", "diagonal"), [("causal_upper_left", 0), ("causal_lower_right", 2)])
def test_sdpa_reads_a_causal_bias(kind, diagonal):
    from torch.nn.attention import bias

    q, k, v = randn((1, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8))
    expected = F.scaled_dot_product_attention(q, k, v, torch.ones(5, 7, dtype=torch.bool).tril(diagonal))
    assert_close(sdpa(q, k, v, getattr(bias, kind)(5, 7)), expected)


def test_sdpa_has_the_signature_of_pytorch():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    theirs = [(x.name, x.default_value if x.has_default_value() else inspect._empty, x.kwarg_only) for x in schema]
    assert [
        (x.name, x.default, x.kind == x.KEYWORD_ONLY) for x in inspect.signature(sdpa).parameters.values()
    ] == theirs


FLASH = [
    ((), {}),
    ((0.0, 0.4, True), {"scale": 0.4, "causal": True}),
    ((0.0, None, False, (2, -1), 3.0), {"window": (2, None), "softcap": 3.0}),
    ((0.0, None, False, (-1, 1), 0.0, torch.tensor([1, 0.5, 0.25, 0.125]), True), {"window": (None, 1)}),
]


@pytest.mark.parametrize(("arguments", "options"), FLASH)
def test_flash_attention(arguments, options):
    options = {**options, "alibi_slopes": arguments[5].numpy() if len(arguments) > 5 else None}
    qkv = randn((2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 8))
    expected = ua.oracle.attention(*map(float64, qkv), layout="bthd", **options)
    assert_close(ua.torch.flash_attn_func(*qkv, *arguments), expected)
    sums = [torch.tensor([0, length, 2 * length], dtype=torch.int32) for length in (5, 7)]
    packed = ua.torch.flash_attn_varlen_func(*(x.flatten(0, 1) for x in qkv), *sums, 5, 7, *arguments)
    assert_close(packed.unflatten(0, (2, 5)), expected)


def test_flash_attention_returns_its_lse_and_drops():
    q, k, v = randn((1, 5, 2, 8), (1, 3, 2, 8), (1, 3, 2, 8))
    out, lse, probs = ua.torch.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    expected = ua.attention(q, k, v, layout="bthd", causal=True, return_lse=True)
    assert_equal((out, lse[..., 2:]), (expected[0], expected[1][..., 2:]))
    assert lse[..., :2].isposinf().all() and probs.numel() == 0
    torch.manual_seed(0)
    dropped = ua.torch.flash_attn_func(q, k, v, 0.5)
    torch.manual_seed(0)
    assert_equal(dropped, ua.attention(q, k, v, layout="bthd", dropout=0.5))


def test_the_fourth_argument_is_dropout_as_in_flash_attention_2_and_not_the_scale_of_3():
    qkv = randn(*[(1, 16, 2, 8)] * 3)
    torch.manual_seed(0)
    seed = ua.arrays.library_of(qkv[0]).draw_seed().item()
    torch.manual_seed(0)
    expected = ua.oracle.attention(*map(float64, qkv), layout="bthd", dropout=0.125, seed=seed)
    assert_close(ua.torch.flash_attn_func(*qkv, 0.125), expected)
    scaled = ua.oracle.attention(*map(float64, qkv), layout="bthd", scale=0.125)
    assert_close(ua.torch.flash_attn_func(*qkv, softmax_scale=0.125), scaled)


def test_what_cannot_be_honoured_is_named():
    x, fewer = randn((1, 4, 4, 8), (1, 2, 4, 8))
    nested = torch.nested.as_nested_tensor(list(x), layout=torch.jagged)
    packing = ([0, 4], [0, 4], 4, 4)
    for name, error, call in [
        ("enable_gqa", ValueError, lambda: sdpa(x, fewer, fewer)),
        ("attn_mask", TypeError, lambda: sdpa(x, x, x, torch.ones(4, 4, dtype=torch.int64))),
        ("dropout_p", ValueError, lambda: sdpa(x, x, x, dropout_p=1.5)),
        ("query", ua.UnsupportedError, lambda: sdpa(nested, nested, nested)),
        ("window_size", TypeError, lambda: ua.torch.flash_attn_func(x, x, x, window_size=3)),
        (
            "return_attn_probs",
            ua.UnsupportedError,
            lambda: ua.torch.flash_attn_func(x, x, x, 0.1, return_attn_probs=True),
        ),
        ("block_table", ValueError, lambda: ua.torch.flash_attn_varlen_func(x[0], x, x, *packing, block_table=x)),
    ]:
        with pytest.raises(error, match=name):
            call()
