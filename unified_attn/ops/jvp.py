"""`attention_jvp`: forward mode for the libraries that have no autograd."""

from collections.abc import Sequence
from typing import Any

from ..arrays import library_of
from ..dtypes import FLOATS
from .arithmetic import zeros_like
from .attention import KEYWORDS, describe_attention, with_scale
from .attention_op import ATTENTION_TANGENT, tangent_call
from .definition import Apply


def find_jvp(apply: Apply, primals: Sequence[Any], tangents: Sequence[Any], given: dict[str, Any]) -> tuple[Any, Any]:
    for name, arrays in (("primals", primals), ("tangents", tangents)):
        if not isinstance(arrays, (tuple, list)) or len(arrays) != 3:
            raise TypeError(f"{name} must be a tuple with an entry for each of q, k and v")
    for name in given:
        if name not in KEYWORDS:
            raise TypeError(f"attention_jvp() got an unexpected keyword argument {name!r}")
    if hasattr(scale := given.get("scale"), "ndim") and hasattr(tangents[0], "ndim"):
        tangents = with_scale(tangents[0], scale)[0], *tangents[1:]  # as `describe_attention` does to q
    op, operands, options, backend, deliver = describe_attention(*primals, **given)
    if op.derivative is None:
        op.refuse_tangent()
    out, lse = results = apply(op, operands, options, backend)
    if all(x is None for x in tangents):
        return deliver(results), deliver((zeros_like(out), None if lse is None else zeros_like(lse)))

    library = library_of(out)
    dtype = library.dtype(out)

    def cast(x: Any, primal: Any) -> Any:
        """As autocast did the primal."""
        was_cast = library.name == "torch" and library.dtype(primal) != dtype
        return library.astype(x, dtype) if was_cast and library_of(x) is library and library.dtype(x) in FLOATS else x

    moving = {slot: cast(x, primals[slot]) for slot, x in enumerate(tangents) if x is not None}
    operands = (*[cast(x, x) for x in operands[:3]], *operands[3:])
    return deliver(results), deliver(apply(ATTENTION_TANGENT, *tangent_call(operands, options, moving), backend))
