"""Other libraries' attention. A peer turns a case into a function of q, k and v, or raises."""

import functools
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from .machines import Machine
from .workload import Workload

Forward = Callable[[Any, Any, Any], Any]
AttentionPeer = Callable[[Workload, dict[str, Any], Machine], Forward]

CUDNN, FLASH, EFFICIENT, MATH, FLEX = "cuDNN", "FlashAttention-2", "memory-efficient", "PyTorch math", "FlexAttention"
FLASH_3, FLASH_3_REPEATABLE = "FlashAttention-3", "FlashAttention-3, repeatable"
PYTORCH = "PyTorch"  # with its own choice of kernel
PLAIN = {"numpy": "NumPy", "cupy": "CuPy", "mlx": "plain MLX"}

_SDPA_BACKENDS = {CUDNN: "CUDNN_ATTENTION", FLASH: "FLASH_ATTENTION", EFFICIENT: "EFFICIENT_ATTENTION", MATH: "MATH"}
_MAX_PLAIN_SCORES = 2**28


def for_attention(cuda_peers: tuple[str, ...], machine: Machine) -> dict[str, AttentionPeer]:
    if machine.library.name != "torch":
        plain: dict[str, AttentionPeer] = {PLAIN[machine.library.name]: _plain}
        return plain | ({"mx.fast": _mlx_fast} if machine.library.name == "mlx" else {})
    names = cuda_peers if machine.backend == "cuda" else (PYTORCH,)
    own: dict[str, AttentionPeer] = {
        FLEX: _flex,
        FLASH_3: functools.partial(_flash_3, False),
        FLASH_3_REPEATABLE: functools.partial(_flash_3, True),
    }
    names = tuple(name for name in names if not name.startswith(FLASH_3) or find_spec("flash_attn_3"))
    return {name: own.get(name, functools.partial(_sdpa, name)) for name in names}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """By `torch.compile`, for fixed shapes."""
    import torch

    from ... import torch_private

    torch_private.configure_compiler_for_benchmarks()
    return torch.compile(function, dynamic=False, fullgraph=True)


def _dense_mask(case: Workload, options: dict[str, Any], machine: Machine, causal_too: bool) -> Any:
    if case.window or (case.causal and causal_too):
        indices = (machine.library.from_numpy(np.arange(n, dtype=np.int32)) for n in (case.q_len, case.kv_len))
        return case.visible(next(indices)[:, None], next(indices))
    return options.get("mask", options.get("bias"))


def _sdpa(name: str, case: Workload, options: dict[str, Any], machine: Machine) -> Forward:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    mask = _dense_mask(case, options, machine, causal_too=case.q_len != case.kv_len)
    settings = {"dropout_p": case.dropout, "is_causal": case.causal and mask is None}
    settings["enable_gqa"] = case.kv_heads != case.heads
    attend = functools.partial(scaled_dot_product_attention, attn_mask=mask, **settings)

    def forward(q: Any, k: Any, v: Any) -> Any:
        with sdpa_kernel(getattr(SDPBackend, _SDPA_BACKENDS[name])):
            return attend(q, k, v)

    return attend if name == PYTORCH else forward


def _flash_3(deterministic: bool, case: Workload, options: dict[str, Any], machine: Machine) -> Forward:
    attend = import_module("flash_attn_interface").flash_attn_func

    def forward(*qkv: Any) -> Any:
        return attend(*(x.swapaxes(1, 2) for x in qkv), causal=case.causal, deterministic=deterministic).swapaxes(1, 2)

    return forward


def _flex(case: Workload, options: dict[str, Any], machine: Machine) -> Forward:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    counts, bias, settings = machine.library.from_numpy(case.key_counts()), options.get("bias"), {}
    if bias is not None:
        settings["score_mod"] = lambda score, b, h, i, j: score + bias[0, h, i, j]
    if case.padded or case.causal:
        visible = (lambda b, h, i, j: j < counts[b]) if case.padded else (lambda b, h, i, j: case.visible(i, j))
        settings["block_mask"] = create_block_mask(visible, case.batch, None, case.q_len, case.kv_len)
    return functools.partial(compiled(flex_attention), **settings)


def _mlx_fast(case: Workload, options: dict[str, Any], machine: Machine) -> Forward:
    if case.dropout:
        raise NotImplementedError("no dropout")
    mask = _dense_mask(case, options, machine, causal_too=False)
    mask = "causal" if mask is None and case.causal else mask
    return functools.partial(machine.xp.fast.scaled_dot_product_attention, scale=case.dim**-0.5, mask=mask)


def _plain(case: Workload, options: dict[str, Any], machine: Machine) -> Forward:
    """The formula as it is written, in MLX, CuPy or NumPy. NumPy's products are quick only from float32 up."""
    if case.dropout or case.batch * case.heads * case.q_len * case.kv_len > _MAX_PLAIN_SCORES:
        raise NotImplementedError("no dropout" if case.dropout else "too many scores to hold")
    xp, library, mask = machine.xp, machine.library, _dense_mask(case, options, machine, causal_too=True)
    dtype = case.dtype if library.name == "mlx" or case.dtype == "float64" else "float32"

    def forward(*qkv: Any) -> Any:
        q, k, v = (library.astype(x, dtype) for x in qkv)
        if case.kv_heads != case.heads:
            k, v = (xp.repeat(x, case.heads // case.kv_heads, 1) for x in (k, v))
        scores = (q * case.dim**-0.5) @ k.swapaxes(2, 3)
        if mask is not None:
            scores = scores + mask if "bias" in options else xp.where(mask, scores, -np.inf)
        return plain_softmax(xp, scores) @ v

    return forward


def plain_softmax(xp: Any, x: Any) -> Any:
    if xp.__name__ == "mlx.core":
        return xp.softmax(x, -1, precise=True)
    exps = xp.exp(x - x.max(-1, keepdims=True))
    return (exps / exps.sum(-1, keepdims=True, dtype=np.promote_types(x.dtype, np.float32))).astype(x.dtype, copy=False)
