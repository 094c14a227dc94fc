"""The public functions. Each is the function of its name in `ops/`, which describes a call, and then that call run."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

from .bindings import apply
from .ops import attention as _attention
from .ops import merge as _merge
from .ops import mse as _mse
from .ops import rope as _rope
from .ops import softmax as _softmax
from .ops import weights as _weights
from .ops.definition import Call

_Arguments = ParamSpec("_Arguments")

DESCRIPTIONS: dict[Callable[..., Any], Callable[..., Call]] = {}  # by public function


def _public(describe: Callable[_Arguments, Call]) -> Callable[_Arguments, Any]:
    @functools.wraps(describe, assigned=("__name__", "__qualname__", "__doc__"))
    def function(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        op, operands, options, backend, deliver = describe(*args, **kwargs)
        return deliver(apply(op, operands, options, backend))

    made: Any = function
    made.__signature__ = inspect.signature(describe).replace(return_annotation=Any)
    made.__code__ = made.__code__.replace(co_name=describe.__name__)  # torch.compile counts recompilations by code
    DESCRIPTIONS[function] = describe
    return function


attention = _public(_attention.attention)
attention_backward = _public(_attention.attention_backward)
varlen_attention = _public(_attention.varlen_attention)
varlen_attention_backward = _public(_attention.varlen_attention_backward)
merge_attention = _public(_merge.merge_attention)
mse_loss = _public(_mse.mse_loss)
mse_loss_backward = _public(_mse.mse_loss_backward)
rope = _public(_rope.rope)
rope_backward = _public(_rope.rope_backward)
softmax = _public(_softmax.softmax)
softmax_backward = _public(_softmax.softmax_backward)


def attention_weights(q: Any, k: Any, **options: Any) -> Any:
    """The `[..., H, Tq, Tk]` weights by which `attention(q, k, v, **options)` multiplies `v`. They have no gradient."""
    return _weights.attention_weights(apply, q, k, options)
