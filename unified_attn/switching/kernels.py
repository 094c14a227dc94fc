"""The name of a call's kernel, for the report."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..arrays import library_of
from ..dispatch import backend_setting
from ..plans import prepared

TRACED = "in a traced or compiled graph, whose runs are not counted"

_names: dict[Hashable, str] = {}


def kernel_of(op: Callable[..., Any], arrays: Sequence[Any], options: dict[str, Any]) -> str:
    """Sizes between two powers of two share the first one's answer, so that a growing cache is not planned twice."""
    q, k, v = arrays[:3]
    library = library_of(q)
    sizes = [(size - 1).bit_length() for size in (*q.shape, *k.shape)]
    used = [name for name, x in options.items() if x is not None and x is not False]
    key = (op, library, backend_setting(), library.dtype(q), q.shape[-1], v.shape[-1], *sizes, *used)
    if key not in _names:
        if options.get("dropout") and options.get("seed") is None:  # drawing one would move the caller's generator
            options = {**options, "seed": library.full((1,), 0, "int64")}
        found = prepared(op, *arrays, **options)
        _names[key] = f"{found.backend}: {found.launch.kernel}"
    return _names[key]
