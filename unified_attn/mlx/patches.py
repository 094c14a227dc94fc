"""The patches of `mx.fast.scaled_dot_product_attention`, and of mlx-lm's attention over a quantized cache."""

from typing import Any

import mlx.core as mx

from .. import api
from ..arrays.mlx import MLX
from ..backends import backend_named
from ..switching import speed
from ..switching.changes import Changes
from ..switching.kernels import kernel_of
from ..switching.report import count_served
from . import fast, transforms

_NOT_ON_A_GPU = "not on an Apple GPU, where the original is faster"


def install(changes: Changes) -> None:
    transforms.install(changes)
    changes.replace(mx.fast, "scaled_dot_product_attention", serve)
    changes.when_imported("mlx_lm.models.base", _install_quantized)


def _install_quantized(changes: Changes, base: Any) -> None:
    changes.replace(base, "quantized_scaled_dot_product_attention", serve_quantized)


def serve(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float,
    window_size: int = -1,
    mask: Any = None,
    sinks: Any = None,
    force_fused: bool = False,
    stream: Any = None,
) -> Any:
    if not all(isinstance(x, mx.array) and x.ndim == 4 for x in (q, k, v)):
        return "not [B, H, T, D] arrays"
    if not speed.is_forced():
        if not _is_on_apples_gpu(stream):
            return _NOT_ON_A_GPU
        batch, heads, q_len, head_dim = q.shape
        call = speed.Call(batch, heads, k.shape[1], q_len, k.shape[2], head_dim, v.shape[3], transforms.is_training())
        if reason := speed.slower_on_a_mac(call, "mlx", speed.measured_faster(call, "mlx", MLX.dtype(q))):
            return reason
    return transforms.obstacle() or fast.sdpa_through(_attend, q, k, v, scale, window_size, mask, sinks, stream)


def serve_quantized(
    queries: Any, q_keys: Any, q_values: Any, scale: float, mask: Any, group_size: int = 64, bits: int = 8
) -> Any:
    return serve_triples(queries, q_keys, q_values, scale, mask, None, bits)


def serve_triples(q: Any, k: Any, v: Any, scale: float, mask: Any, sinks: Any, bits: int) -> Any:
    """The original stores every score, so on a Mac we take these calls without a measurement."""
    if bits not in (4, 8):
        return "a cache that is quantized to neither 4 nor 8 bits"
    if transforms.is_training():
        return "a quantized cache under a derivative or mx.compile(shapeless=True)"
    if not speed.is_forced() and not _is_on_apples_gpu(None):
        return _NOT_ON_A_GPU
    return fast.sdpa_through(_attend, q, k, v, scale, -1, mask, sinks, None)


def _is_on_apples_gpu(stream: Any) -> bool:
    if not backend_named("metal").works_on(MLX):
        return False
    device = mx.default_device() if stream is None else getattr(stream, "device", stream)
    return device != mx.cpu or (stream is None and not mx.metal.is_available())  # the stand-in has only that device


def _attend(*arrays: Any, **options: Any) -> Any:
    result = api.attention(*arrays, **options)
    count_served(kernel_of(api.attention, arrays, options))
    return result
