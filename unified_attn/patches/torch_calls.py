"""Whether a patch takes a call on PyTorch's tensors. Dynamo traces these functions."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..backends import NAMES, backend_named
from ..problems import MAX_HEAD_DIM
from ..switching import speed
from ..switching.report import UNCOUNTED
from ..torch.counted import needs_gradient
from ..torch_private import is_in_forward_mode, is_in_torch_func, is_transformed, run_while_dynamo_traces


def obstacle(first: Any, *others: Any) -> str | None:
    """Why a call on these tensors stays with PyTorch, whatever their shapes. `others` may be None."""
    for x in (first, *others):
        if type(x) is not Tensor and type(x) is not torch.nn.Parameter and x is not None:
            return UNCOUNTED if _is_inside_the_compiler() else "a tensor subclass, or a value that is being traced"
        if x is not None and x.is_nested:
            return "nested tensors"
    if first is None or not (first.is_cuda or first.is_cpu or first.is_mps):
        return "on a device that we have no backend for"
    if first.is_cpu and not speed.is_forced():
        return speed.ON_THE_CPU
    if torch.compiler.is_dynamo_compiling():
        is_watched = torch.compiler.is_exporting() or is_in_torch_func() or is_in_forward_mode()
    else:
        is_watched = is_transformed()
    if is_watched:  # we lack some derivatives, and an exported graph must load without us
        return "under torch.func, forward mode, export, a tracer or a dispatch mode"
    if not allows_fused_kernels():  # which is how programs get second derivatives
        return "the program chose PyTorch's math backend"
    return _absence("cuda" if first.is_cuda else "cpu" if first.is_cpu else "metal", first.dtype == torch.float64)


def reason_to_leave(call: speed.Call, like: Tensor) -> str | None:
    """For a call without an `obstacle`. A compiled graph cannot fall back later, so limits are tested here too."""
    if not (0 < call.head_dim <= MAX_HEAD_DIM and 0 < call.value_dim <= MAX_HEAD_DIM):
        return f"a head dim that is not from 1 to {MAX_HEAD_DIM}"
    if speed.is_forced():
        return None
    if like.is_cuda:
        return speed.slower_on_cuda(call, _arch(like.device.index))
    if torch.compiler.is_dynamo_compiling():  # where lengths may have no value
        return speed.slower_on_a_mac(call, "torch")
    dtype = torch.get_autocast_dtype("mps") if torch.is_autocast_enabled("mps") else like.dtype
    return speed.slower_on_a_mac(call, "torch", speed.measured_faster(call, "torch", str(dtype).removeprefix("torch.")))


def describe(sizes: tuple[int, ...], mask: Tensor | None, dropout: float, *tensors: Tensor | None) -> speed.Call:
    """`sizes` are the first seven fields of a `Call`."""
    batch, heads, kv_heads, q_len, kv_len, head_dim, value_dim = sizes
    # A checkpoint may run a call first without gradients and then with them, and both runs must drop the same weights.
    is_training = dropout != 0 or needs_gradient(mask, *tensors)
    itemsize = 2 if tensors[0] is None else tensors[0].element_size()
    return speed.Call(batch, heads, kv_heads, q_len, kv_len, head_dim, value_dim, is_training, itemsize)


def _is_inside_the_compiler() -> bool:
    """It runs `multi_head_attention_forward` on fake tensors, several times for one call."""
    compiler = torch.compiler
    return compiler.is_compiling() and not (compiler.is_dynamo_compiling() or compiler.is_exporting())


def allows_fused_kernels() -> bool:
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()


def _absence(default: str, is_float64: bool) -> str | None:
    name = speed.forced_backend() if speed.is_forced() else default
    if name not in NAMES:
        return f"UNIFIED_ATTN_BACKEND names no backend: {name!r}"
    if name == "metal" and is_float64:
        return "float64, which Apple GPUs lack"
    absence = _backend_named(name).absence()
    return absence and f"the {name} backend is unavailable: {absence}"


def _arch(index: int) -> int:
    major, minor = _capability(index)
    return 10 * major + minor


_backend_named = functools.cache(backend_named)
_capability = functools.cache(torch.cuda.get_device_capability)

run_while_dynamo_traces(speed.is_forced, allows_fused_kernels, _absence, _arch)
