"""`mx.fast.scaled_dot_product_attention` and `mx.fast.rope`."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from .. import api
from ..arrays.mlx import MLX
from ..errors import UnsupportedError
from ..ops import scalars
from ..ops.quantized import Quantized

Triple = Sequence[mx.array]  # what `mx.quantize` returns

_AS_IT_IS = contextlib.nullcontext()


def scaled_dot_product_attention(
    q: mx.array,
    k: mx.array | Triple,
    v: mx.array | Triple,
    *,
    scale: float,
    window_size: int = -1,
    mask: str | mx.array | None = None,
    sinks: mx.array | None = None,
    force_fused: bool = False,
    stream: Any = None,
) -> mx.array:
    """MLX's function on our kernels. All of them are fused, so `force_fused` always holds.

    `k` and `v` may also be what `mx.quantize` returns, both with the same bits, 4 or 8, and the same group size.
    """
    return sdpa_through(api.attention, q, k, v, scale, window_size, mask, sinks, stream)


def sdpa_through(
    attend: Callable[..., mx.array],
    q: mx.array,
    k: Any,
    v: Any,
    scale: float,
    window_size: int,
    mask: str | mx.array | None,
    sinks: mx.array | None,
    stream: Any,
) -> mx.array:
    """`attend` takes the arguments of `attention`."""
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
        if isinstance(k, tuple | list) or isinstance(v, tuple | list):
            k, v = _quantized(_array("q", q), k, v)
        elif not _array("q", q).dtype == _array("k", k).dtype == _array("v", v).dtype:
            dtype = mx.result_type(q, k, v)
            q, k, v = (x.astype(dtype) for x in (q, k, v))
        if _is_number_in_array(scale):
            q, scale = _with_scale(q, scale)
        return attend(q, k, v, scale=scale, sinks=sinks, backend=backend, **options)


def _quantized(q: mx.array, k: Any, v: Any) -> tuple[Any, Any]:
    """A triple does not name its bits. Those of the keys follow from the head dim of `q`."""
    if isinstance(k, Quantized) or isinstance(v, Quantized):
        return k, v
    for name, x in (("k", k), ("v", v)):
        if not (isinstance(x, tuple | list) and len(x) == 3 and all(getattr(part, "ndim", 0) for part in x)):
            raise TypeError(f"{name} must be the data, scales and biases of mx.quantize's affine mode, like the other")
    bits = 32 * k[0].shape[-1] / max(q.shape[-1] if q.ndim else 0, 1)
    if bits not in (4, 8):
        raise UnsupportedError(f"k must have 4 or 8 bits for each element of the head dim of q, got {bits:g}")
    if k[0].shape[-1] * v[1].shape[-1] != v[0].shape[-1] * k[1].shape[-1]:
        raise UnsupportedError("k and v must have the same bits and group size")
    return Quantized(f"int{bits:g}", *k), Quantized(f"int{bits:g}", *v)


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
    with _on(stream) as backend:
        angles = _angles(dims, base, scale, freqs)
        if isinstance(offset, mx.array) and offset.size == 1:
            offset = offset.reshape(())
        x = a if a.ndim == 4 else a.reshape(a.shape[0], math.prod(a.shape[1:-2]), *a.shape[-2:])
        turned = api.rope(x, interleaved=traditional, offset=offset, rotary_dim=dims, backend=backend, **angles)
        return turned if x is a else turned.reshape(a.shape)


def _angles(dims: int, base: Any, scale: Any, freqs: Any) -> dict[str, Any]:
    """A `base` or `scale` that is an array stays one, so that it keeps its derivative."""
    if type(base) is type(scale) is float and scale == 1:  # `rope` checks the base
        return {"base": base}
    scale = _float32(scale) if _is_number_in_array(scale) else scalars.real("scale", scale)
    if freqs is not None:
        return {"freqs": scale / _array("freqs", freqs).astype(mx.float32)}
    base = _float32(base) if _is_number_in_array(base) else scalars.positive("base", base)
    exponents = np.arange(0, dims, 2) / -dims
    if isinstance(base, mx.array) or isinstance(scale, mx.array):
        return {"freqs": scale * base ** mx.array(exponents, mx.float32)}
    return {"base": base} if scale == 1 else {"freqs": scale * base**exponents}


def _with_scale(q: mx.array, scale: Any) -> tuple[mx.array, float]:
    """Queries that carry the derivative of `scale`, and its value. They are multiplied by exactly 1."""
    scale = _float32(scale)
    try:
        value = float(MLX.to_numpy(scale)) or 1.0
    except UnsupportedError:
        raise UnsupportedError("inside mx.compile and mx.vmap, scale must be a number: or multiply q by it") from None
    return q * (scale / value).astype(q.dtype), value


def _is_number_in_array(x: Any) -> bool:
    """MLX reads an array of one element as a number."""
    return isinstance(x, mx.array) and x.size == 1


def _float32(x: mx.array) -> mx.array:
    return x.reshape(()).astype(mx.float32)


def _array(name: str, x: Any) -> mx.array:
    if not isinstance(x, mx.array):
        raise TypeError(f"{name} must be an MLX array, got {type(x).__name__}")
    return x


def _on(stream: Any) -> contextlib.AbstractContextManager[str | None]:
    """Makes a stream or device the default, and gives the backend that it calls for."""
    return _AS_IT_IS if stream is None else _on_stream(stream)


@contextlib.contextmanager
def _on_stream(stream: Any) -> Iterator[str | None]:
    with mx.stream(stream):
        yield "cpu" if mx.default_device() == mx.cpu else None
