"""What our errors are compared with: PyTorch's fused backends, and the plain formula in the same dtype."""

import warnings

import numpy as np
import pytest

from . import libraries
from .inputs import FLOAT32

RESULTS = ("out", "dq", "dk", "dv")


def visible(queries, keys):
    """Under `causal`."""
    return np.tri(queries, keys, keys - queries, dtype=bool)


def fused_backends(target, q, k, v, dout, bias=None, causal=False):
    """The results of each backend that takes the call: on the GPU beside our CUDA kernels, else on the CPU."""
    torch = pytest.importorskip("torch")
    from torch.nn.attention import SDPBackend, sdpa_kernel

    on_gpu = target.backend == "cuda"
    if on_gpu and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no cuda device")
    library = libraries.Torch("cuda" if on_gpu else "cpu")
    queries, keys = q.shape[-2], k.shape[-2]
    if causal and (bias is not None or queries != keys):
        bias, causal = np.where(visible(queries, keys), 0 if bias is None else bias, -np.inf).astype(q.dtype), False
    mask = None if bias is None else library.upload(bias)[None, None]

    found = {}
    for name in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION")[: 3 if on_gpu else 1]:
        inputs = [library.upload(x).requires_grad_() for x in (q, k, v)]
        try:
            with sdpa_kernel(getattr(SDPBackend, name)), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of why it refuses
                out = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, is_causal=causal)
                gradients = torch.autograd.grad(out, inputs, library.upload(dout))
        except RuntimeError:
            continue
        found[name] = {key: library.download(x.detach()) for key, x in zip(RESULTS, (out, *gradients), strict=True)}
    assert found, "no fused backend takes this call"
    return found


def plain_formula(q, k, v, dout, bias=None, causal=False):
    """As a framework evaluates it: each step is computed in float32 and stored in the inputs' dtype."""
    dtype, scale = q.dtype, np.float32(q.shape[-1] ** -0.5)

    def stored(x):
        return x.astype(dtype).astype(FLOAT32)

    q, k, v, dout = map(stored, (q, k, v, dout))
    scores = stored(stored(q @ k.swapaxes(-1, -2)) * scale)
    if bias is not None:
        scores = stored(scores + stored(bias))
    if causal:
        scores = np.where(visible(*scores.shape[-2:]), scores, -np.inf)
    exps = np.exp(scores - scores.max(-1, keepdims=True))
    weights = stored(exps / exps.sum(-1, keepdims=True))
    dweights = stored(dout @ v.swapaxes(-1, -2))
    dscores = stored(stored(weights * (dweights - (weights * dweights).sum(-1, keepdims=True))) * scale)
    results = weights @ v, dscores @ k, dscores.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ dout
    return dict(zip(RESULTS, map(stored, results), strict=True))
