"""mlx-lm's models on our attention."""

from typing import Any

from ..switching.changes import Changes, Patch
from ..switching.report import Report
from . import patches, transforms


def patch_mlx_lm() -> Report:
    """`ua.patch()` for mlx-lm's models alone, whether they are loaded already or later. The report can undo it.

    It misses the models that spell their attention out, such as Gemma 2, or that call `mx.fast` themselves.
    """
    return Report(_PATCH.hold)


def _install(changes: Changes) -> None:
    from mlx_lm.models import base

    transforms.install(changes)
    changes.replace(base, "scaled_dot_product_attention", _serve)


def _serve(queries: Any, keys: Any, values: Any, cache: Any, scale: float, mask: Any, sinks: Any = None) -> Any:
    if not hasattr(cache, "bits"):
        return patches.serve(queries, keys, values, scale=scale, mask=mask, sinks=sinks)
    return patches.serve_triples(queries, keys, values, scale, mask, sinks, cache.bits)


_PATCH = Patch(_install)
