"""Cross-entropy beside PyTorch's, and what its linear form computes and keeps under each autograd."""

import tracemalloc

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance import targets
from tests.conformance.test_cross_entropy import ALL_TERMS, small_chunks  # noqa: F401
from unified_attn.api import DESCRIPTIONS
from unified_attn.arrays import NUMPY, library_of
from unified_attn.backends import linear_loss

from .tensors import assert_close, on_each_device, randn, torch
from .test_torch_drop_ins import samples

F = torch.nn.functional


@on_each_device
def test_pytorchs_own_samples(device):
    """Left out: class weights and probabilities as targets, which we do not take."""
    ran = 0
    for sample in samples("nn.functional.cross_entropy", device, torch.float64):
        logits, (target,), options = sample.input, sample.args, sample.kwargs
        if "weight" in options or target.is_floating_point():
            continue
        expected = F.cross_entropy(logits, target, **options).nan_to_num()  # a mean over no row is NaN there
        actual = ua.cross_entropy(logits.movedim(1, -1), target, **options)
        for pair in ((actual, expected), [torch.autograd.grad(x.sum(), logits)[0] for x in (actual, expected)]):
            torch.testing.assert_close(*pair, rtol=1e-12, atol=1e-12)
        ran += 1
    assert ran >= 8


@on_each_device
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_both_modes_and_second_derivatives_across_chunks(reduction, device, small_chunks):  # noqa: F811
    arrays = randn((2, 9, 2), (3, 2), (3,), dtype=torch.float64, device=device)
    target = torch.tensor([[0, 1, 2] * 3, [2, -100, 1] * 3], device=device)

    def loss(hidden, weight, bias):
        return ua.linear_cross_entropy(hidden, weight, target, bias=bias, reduction=reduction, **ALL_TERMS)

    assert torch.autograd.gradcheck(loss, arrays, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, arrays, check_fwd_over_rev=True, fast_mode=True)


@on_each_device
def test_autocast_narrows_the_products_and_keeps_the_loss_wide(device):
    hidden, weight = randn((6, 8), (50, 8), dtype=torch.float32, device=device)
    target = torch.arange(6, device=device)
    with torch.autocast(device, torch.bfloat16):
        losses = ua.linear_cross_entropy(hidden, weight, target), ua.cross_entropy(hidden @ weight.T, target)
        expected = F.cross_entropy(hidden @ weight.T, target)
    assert losses[0] == ua.linear_cross_entropy(hidden.bfloat16(), weight.bfloat16(), target)
    for loss in losses:
        assert_close(loss, expected, 5e-3)
        assert_close(*(torch.autograd.grad(x, weight, retain_graph=True)[0] for x in (loss, expected)), 1e-2)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_formula_that_onnx_gets(reduction):
    from unified_attn.bindings.torch.onnx import formula_of

    hidden, weight, bias = randn((2, 3, 8), (50, 8), (50,), dtype=torch.float64, grad=False)
    target = torch.tensor([[0, -100, 49], [7, 7, 1]])
    options = {"bias": bias, "reduction": reduction, **ALL_TERMS}
    call = DESCRIPTIONS[ua.linear_cross_entropy](hidden, weight, target, **options)
    assert_close(formula_of(*call[:3])[0], ua.linear_cross_entropy(hidden, weight, target, **options), 1e-13)


@pytest.fixture
def products(monkeypatch):
    """The shapes of the sums over chunks that were begun: one for each gradient of a weight or a bias."""
    shapes, add = set(), linear_loss._Chunks._add

    def counted(chunks, sums, slot, a, b):
        shapes.add((a.shape[0], b.shape[1]))
        add(chunks, sums, slot, a, b)

    monkeypatch.setattr(linear_loss._Chunks, "_add", counted)
    return shapes


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_frozen_weight_costs_no_gradient_in_pytorch(is_frozen, products):
    hidden, weight = randn((6, 8), (50, 8))
    ua.linear_cross_entropy(hidden, weight.requires_grad_(not is_frozen), torch.arange(6)).backward()
    assert products == (set() if is_frozen else {(50, 8)})


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_frozen_weight_costs_no_gradient_in_mlx(is_frozen, products):
    mx = pytest.importorskip("mlx.core")
    gradient = mx.grad(ua.linear_cross_entropy, (0,) if is_frozen else (0, 1))
    mx.eval(gradient(mx.ones((6, 8)), mx.ones((50, 8)), mx.arange(6)))
    assert products == (set() if is_frozen else {(50, 8)})


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 3), (torch.float16, 4)], ids=str)
def test_a_training_step_makes_the_logits_once_unless_it_may_underflow(dtype, count, monkeypatch):
    seen, scale = [], 2.0**14
    monkeypatch.setattr(type(NUMPY), "matmul", lambda _, a, b: seen.append(a.shape) or a @ b, raising=False)
    hidden, weight = randn((64, 8), (50, 8), dtype=dtype)
    hidden, target = (hidden.detach() / 2**12).requires_grad_(), torch.arange(64) % 50
    loss = ua.linear_cross_entropy(hidden, weight, target)
    loss *= scale
    loss.backward()
    assert len(seen) == count
    expected = torch.autograd.grad(
        scale * F.cross_entropy(hidden.double() @ weight.double().T, target), (hidden, weight)
    )
    for x, gradient in zip((hidden, weight), expected, strict=True):
        assert_close(x.grad, gradient, 1e-2 if dtype == torch.bfloat16 else 1.2e-3)


ROWS, CLASSES = 256, 2048  # 32 chunks
ALL_LOGITS = ROWS * CLASSES * 4


def test_only_a_chunk_of_logits_is_alive_in_numpy(small_chunks):  # noqa: F811
    arrays = np.ones((ROWS, 2), np.float32), np.ones((CLASSES, 2), np.float32), np.arange(ROWS)
    tracemalloc.start()
    try:
        ua.linear_cross_entropy(*arrays, backend="cpu")
        ua.linear_cross_entropy_backward(1.0, *arrays, backend="cpu")
        assert tracemalloc.get_traced_memory()[1] < ALL_LOGITS / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("compiles", [False, True])
def test_only_a_few_chunks_of_logits_are_alive_in_mlx(compiles, small_chunks):  # noqa: F811
    with targets.opened("metal-mlx") as target:
        mx = target.library.xp
        step = mx.value_and_grad(ua.linear_cross_entropy, (0, 1))
        arrays = mx.ones((ROWS, 2)), mx.ones((CLASSES, 2)), mx.arange(ROWS)
        mx.eval(arrays)
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval((mx.compile(step) if compiles else step)(*arrays))
        assert mx.get_peak_memory() - before < ALL_LOGITS / 4


@on_each_device
def test_products_are_added_up_in_float32(device):
    """On a GPU, the terms are not rounded either."""
    a, b = randn((16, 8), (8, 24), dtype=torch.bfloat16, device=device, grad=False)
    library = library_of(a)
    total = library.add_product(library.add_product(None, a, b), a, b)
    assert total.dtype == torch.float32
    is_fused = device == "cuda" and torch.__version__ >= "2.11" and torch.cuda.get_device_capability() >= (8, 0)
    assert_close(total, 2 * a.double() @ b.double(), 2e-6 if is_fused else 5e-3)
