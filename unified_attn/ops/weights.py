"""`attention_weights`: the probabilities that attention never stores."""

import dataclasses
from typing import Any

from ..arrays import library_of
from ..errors import UnsupportedArgumentError
from ..problems import AttentionOperands
from .arithmetic import brought
from .attention import KEYWORDS, describe_attention, has_cache
from .attention_form import Options, token_axis
from .attention_op import ATTENTION_BACKWARD, FLEX_ATTENTION, FLEX_ATTENTION_BACKWARD
from .definition import Apply, Op, replaced

# The backward pass without its derivative, whose rules would take the stand-in for `out` to be the real one.
_REFUSAL = "attention_weights has no derivative: detach its arguments"
WEIGHTS, FLEX_WEIGHTS = (
    dataclasses.replace(op, name=op.name.replace("backward", "weights"), derivative=None, no_derivative=_REFUSAL)
    for op in (ATTENTION_BACKWARD, FLEX_ATTENTION_BACKWARD)
)


def find_weights(apply: Apply, q: Any, k: Any, given: dict[str, Any]) -> Any:
    for name in given:
        if name == "return_lse" or name not in KEYWORDS:
            raise TypeError(f"attention_weights() got an unexpected keyword argument {name!r}")
    if has_cache(k, k, given):
        raise UnsupportedArgumentError("attention_weights takes no paged or quantized keys: pass them as a plain array")
    op, operands, options, backend, _ = describe_attention(q, k, k, return_lse=True, **given)
    out, lse = apply(op, operands, options, backend)
    library, shape = library_of(out), tuple(out.shape)
    dtype = library.dtype(out)  # autocast may have chosen another than that of q
    q, k = (brought(library, x, dtype) for x in (q, k))

    # A score's gradient is its weight times `dout·v - dout·out`. These stand-ins make the two products 1 and 0.
    first_of_head = library.arange(shape[-1]) % (shape[-1] // int(options.num_heads or 1)) == 0
    dout = library.broadcast_to(library.astype(first_of_head, dtype), shape)
    v, out = library.full(tuple(k.shape), 1, dtype), library.full(shape, 0, dtype)
    stand_ins = replaced(AttentionOperands(q, k, v, *operands[3:]), dout=dout, out=out, lse=lse)
    backward = WEIGHTS
    if op is FLEX_ATTENTION:
        backward, options = FLEX_WEIGHTS, replaced(options, unit_slope=True)
    return library.astype(_gradient_of_scores(apply, backward, stand_ins, options, backend), dtype)


def _gradient_of_scores(
    apply: Apply, backward: Op, given: AttentionOperands, options: Options, backend: str | None
) -> Any:
    """`[..., H, Tq, Tk]`: the gradient of a bias that has an element for each score."""
    library, rows = library_of(given.lse), tuple(given.lse.shape)
    wide = library.dtype(given.lse)
    bias = library.full((), 0, wide) if given.bias is None else brought(library, given.bias, wide)
    bias = library.reshape(bias, tuple(bias.shape)[-len(rows) - 1 :])
    bias = library.broadcast_to(bias, (*rows, given.k.shape[token_axis(options)]))
    operands = tuple(replaced(given, bias=bias))[: len(backward.operands)]
    return apply(backward, operands, replaced(options, bias_grad=True), backend)[3]
