"""`attention_weights`: the probabilities that attention never stores."""

from typing import Any

import numpy as np

from ..arrays import NUMPY, library_of
from ..dtypes import numpy_dtype
from .attention import KEYWORDS, attention, attention_backward
from .operands import narrowed


def attention_weights(q: Any, k: Any, **options: Any) -> Any:
    """The `[..., H, Tq, Tk]` weights by which `attention(q, k, v, **options)` multiplies `v`. They have no gradient."""
    for name in options:
        if name == "return_lse" or name not in KEYWORDS:
            raise TypeError(f"attention_weights() got an unexpected keyword argument {name!r}")
    if options.get("seed") is None and options.get("dropout"):
        options["seed"] = library_of(q).draw_seed()
    out, lse = attention(q, k, k, return_lse=True, **options)
    library, num_heads, k_shape = library_of(out), options.get("num_heads"), tuple(np.shape(k))
    shape, dtype, rows = tuple(out.shape), library.spec(out).dtype, library.spec(lse)
    keys = k_shape[-3 if options.get("layout") == "bthd" and num_heads is None else -2]

    if library is not NUMPY:  # autocast may have given the forward pass another dtype
        q, k = library.astype(q, dtype), library.astype(k, dtype)

    bias = options.get("bias")
    if bias is None:
        bias = library.full((), 0, dtype)
    elif (source := library_of(bias)) is NUMPY or source.name != library.name:
        bias = library.from_numpy(narrowed(np.asarray(bias) if source is NUMPY else source.to_numpy(bias), rows.dtype))
    bias = library.reshape(bias, tuple(bias.shape)[-len(rows.shape) - 1 :])
    options["bias"] = library.broadcast_to(bias, (*rows.shape, keys))

    # A score's gradient is its weight times `dout·v - dout·out`. These stand-ins make the two products 1 and 0.
    first_of_head = np.arange(shape[-1]) % (shape[-1] // (num_heads or 1)) == 0
    dout = library.broadcast_to(library.from_numpy(first_of_head.astype(numpy_dtype(dtype))), shape)
    v, out = library.full(k_shape, 1, dtype), library.full(shape, 0, dtype)
    return library.astype(attention_backward(dout, q, k, v, out, lse, bias_grad=True, **options).dbias, dtype)
