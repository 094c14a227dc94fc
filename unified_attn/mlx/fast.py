"""`mx.fast.scaled_dot_product_attention` and `mx.fast.rope`."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from ..ops import rope as rope_op
from ..ops import scalars
from ..ops.attention import attention


def scaled_dot_product_attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    window_size: int = -1,
    mask: str | mx.array | None = None,
    sinks: mx.array | None = None,
    force_fused: bool = False,
    stream: Any = None,
) -> mx.array:
    """MLX's function on our kernels. All of them are fused, so `force_fused` always holds."""
    options: dict[str, Any] = {}
    if window_size != -1:
        if scalars.integer("window_size", window_size) < 1:
            raise ValueError(f"window_size must be positive, or -1 for no window, got {window_size}")
        options["window"] = (window_size - 1, window_size - 1)
    if isinstance(mask, str):
        options["causal"] = scalars.choice("mask", mask, ("causal",)) == "causal"
    elif mask is not None:
        options["mask" if _array("mask", mask).dtype == mx.bool_ else "bias"] = mask
    with _on(stream) as backend:
        if not _array("q", q).dtype == _array("k", k).dtype == _array("v", v).dtype:
            dtype = mx.result_type(q, k, v)
            q, k, v = (x.astype(dtype) for x in (q, k, v))
        return attention(q, k, v, scale=_number(scale), sinks=sinks, backend=backend, **options)


def rope(
    a: mx.array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | mx.array,
    freqs: mx.array | None = None,
    stream: Any = None,
) -> mx.array:
    """MLX's function on our kernels. `a` is `[B, ..., T, D]`, and `freqs` divides the position."""
    if _array("a", a).ndim < 3:
        raise ValueError(f"a must be [B, ..., T, D], got shape {a.shape}")
    if (base is None) == (freqs is None):
        raise ValueError("exactly one of base and freqs must be given")
    if scalars.integer("dims", dims) % 2 or not 0 < dims <= a.shape[-1]:
        raise ValueError(f"dims must be even and between 2 and the last axis of a, {a.shape[-1]}, got {dims}")
    base, scale = _number(base), scalars.real("scale", _number(scale))
    with _on(stream) as backend:
        angles: dict[str, Any]
        if freqs is not None:
            angles = {"freqs": scale / _array("freqs", freqs).astype(mx.float32)}
        elif scale == 1:
            angles = {"base": base}
        else:
            angles = {"freqs": scale * scalars.positive("base", base) ** (np.arange(0, dims, 2) / -dims)}
        if isinstance(offset, mx.array) and offset.size == 1:
            offset = offset.reshape(())
        x = a.reshape(a.shape[0], math.prod(a.shape[1:-2]), *a.shape[-2:])
        turned = rope_op.rope(x, interleaved=traditional, offset=offset, rotary_dim=dims, backend=backend, **angles)
        return turned.reshape(a.shape)


def _number(x: Any) -> Any:
    """MLX reads an array of one element as a number."""
    return x.item() if isinstance(x, mx.array) and x.size == 1 else x


def _array(name: str, x: Any) -> mx.array:
    if not isinstance(x, mx.array):
        raise TypeError(f"{name} must be an MLX array, got {type(x).__name__}")
    return x


@contextlib.contextmanager
def _on(stream: Any) -> Iterator[str | None]:
    """Makes a stream or device the default, and gives the backend that it calls for."""
    if stream is None:
        yield None
    else:
        with mx.stream(stream):
            yield "cpu" if mx.default_device() == mx.cpu else None
