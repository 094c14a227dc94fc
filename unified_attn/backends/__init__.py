"""The backends by name. Each is imported when it is first needed."""

import importlib
from typing import cast

from .base import Backend

NAMES = ("cuda", "metal", "cpu")  # best first


def backend_named(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


def available_backends() -> tuple[str, ...]:
    """The backends that can run on this machine, best first."""
    return tuple(name for name in NAMES if backend_named(name).absence() is None)
