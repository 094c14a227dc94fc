"""The name of a call's kernel, for the report."""

from collections.abc import Callable, Sequence
from typing import Any

from ..arrays import library_of
from ..dispatch import backend_setting
from ..ops.quantized import Quantized
from ..plans import prepared

TRACED = "in a traced or compiled graph, whose runs are not counted"

_names: dict[tuple[Any, ...], str] = {}


def kernel_of(op: Callable[..., Any], arrays: Sequence[Any], options: dict[str, Any]) -> str:
    """Sizes between two powers of two share the first one's answer, so that a growing cache is not planned twice."""
    q, k, v = arrays[:3]
    shape = q.shape
    sizes = [(size - 1).bit_length() for size in (*shape, *k.shape)]
    used = [name for name, x in options.items() if x is not None and x is not False]
    if type(k) is Quantized:
        used.append(k.format)
    key = (op, type(q), getattr(q, "device", None), backend_setting(), q.dtype, shape[-1], v.shape[-1], *sizes, *used)
    if (name := _names.get(key)) is None:
        if options.get("dropout") and options.get("seed") is None:  # drawing one would move the caller's generator
            options = {**options, "seed": library_of(q).full((1,), 0, "int64")}
        found = prepared(op, *arrays, **options)
        name = _names[key] = f"{found.backend}: {found.launch.kernel}"
    return name
