"""Tensors for the tests, and their comparison."""

import pytest

from tests.conformance import checks

torch = pytest.importorskip("torch")

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA device")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


def randn(*shapes, dtype=torch.float32, device="cpu", grad=True, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_(grad) for shape in shapes]


def float64(x):
    return x.detach().cpu().double().numpy()


def assert_close(actual, expected, tolerance=5e-6, name="result"):
    """Takes tensors, or sequences of them."""
    if isinstance(actual, torch.Tensor):
        expected = float64(expected) if isinstance(expected, torch.Tensor) else expected
        checks.assert_close(float64(actual), expected, tolerance, name)
    else:
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_close(*pair, tolerance, f"{name} {index}")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def with_gradients(function, *inputs):
    """The results, then the gradients of a fixed random weighting of them."""
    results = function(*inputs)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    # bfloat16 holds weights that every dtype holds.
    weights = [randn(x.shape, dtype=torch.bfloat16, grad=False, seed=9)[0].to(x) for x in results]
    gradients = torch.autograd.grad(results, [x for x in inputs if x.requires_grad], weights)
    return [x.detach() for x in (*results, *gradients)]
