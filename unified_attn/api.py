"""The public functions. Each runs the call that its `describe_` function in `ops/` makes of its arguments."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from .bindings import apply
from .ops import attention as _attention
from .ops import cross_entropy as _cross_entropy
from .ops import jvp as _jvp
from .ops import linear_loss as _linear_loss
from .ops import merge as _merge
from .ops import mse as _mse
from .ops import quantize as _quantize
from .ops import rope as _rope
from .ops import softmax as _softmax
from .ops import weights as _weights
from .ops.definition import Call

_Arguments = ParamSpec("_Arguments")

DESCRIPTIONS: dict[Callable[..., Any], Callable[..., Call]] = {}  # by public function


def _also_in(module: str, function: Callable[..., Any]) -> None:
    """Pickles refer to a function by its module, and stored ones name that of its op."""
    setattr(sys.modules[module], function.__name__, function)


def _public(describe: Callable[_Arguments, Call]) -> Callable[_Arguments, Any]:
    describe.__name__ = describe.__qualname__ = describe.__name__.removeprefix("describe_")  # as in its TypeErrors

    @functools.wraps(describe, assigned=("__name__", "__qualname__", "__doc__"))
    def function(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        op, operands, options, backend, deliver = describe(*args, **kwargs)
        return deliver(apply(op, operands, options, backend))

    made: Any = function
    made.__signature__ = inspect.signature(describe).replace(return_annotation=Any)
    made.__code__ = made.__code__.replace(co_name=describe.__name__)  # torch.compile counts recompilations by code
    DESCRIPTIONS[function] = describe
    _also_in(describe.__module__, function)
    return function


attention = _public(_attention.describe_attention)
attention_backward = _public(_attention.describe_attention_backward)
varlen_attention = _public(_attention.describe_varlen_attention)
varlen_attention_backward = _public(_attention.describe_varlen_attention_backward)
cross_entropy = _public(_cross_entropy.describe_cross_entropy)
cross_entropy_backward = _public(_cross_entropy.describe_cross_entropy_backward)
linear_cross_entropy = _public(_linear_loss.describe_linear_cross_entropy)
linear_cross_entropy_backward = _public(_linear_loss.describe_linear_cross_entropy_backward)
merge_attention = _public(_merge.describe_merge_attention)
mse_loss = _public(_mse.describe_mse_loss)
mse_loss_backward = _public(_mse.describe_mse_loss_backward)
quantize = _public(_quantize.describe_quantize)
rope = _public(_rope.describe_rope)
rope_backward = _public(_rope.describe_rope_backward)
softmax = _public(_softmax.describe_softmax)
softmax_backward = _public(_softmax.describe_softmax_backward)


def attention_weights(q: Any, k: Any, **options: Any) -> Any:
    """The `[..., H, Tq, Tk]` weights by which `attention(q, k, v, **options)` multiplies `v`. They have no gradient."""
    return _weights.find_weights(apply, q, k, options)


def attention_jvp(primals: Sequence[Any], tangents: Sequence[Any], **options: Any) -> tuple[Any, Any]:
    """`attention(*primals, **options)`, and its tangent along those of `q`, `k` and `v`, which may each be None."""
    return _jvp.find_jvp(apply, primals, tangents, options)


_also_in(_weights.__name__, attention_weights)
