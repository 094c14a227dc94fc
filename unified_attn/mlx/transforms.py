"""Which of MLX's transformations a call runs under. MLX does not tell, so a patch marks the functions that they get."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..switching.changes import Changes, Patch


class _Thread(threading.local):
    within: tuple[str, ...] = ()


_thread = _Thread()


def install(changes: Changes) -> None:
    changes.on_undo(_MARKING.hold())


def _mark_transforms(changes: Changes) -> None:
    for name in ("grad", "value_and_grad", "vjp", "jvp", "compile"):
        changes.swap(mx, name, _marking(name, getattr(mx, name)))


def is_training() -> bool:
    return bool(_thread.within)


def obstacle() -> str | None:
    """Under these our ops would raise later, when it is too late to call the original."""
    if "compile" in _thread.within:
        return "under mx.compile(shapeless=True)"
    return "in forward mode or a second derivative" if "jvp" in _thread.within or len(_thread.within) > 1 else None


def _marking(name: str, transform: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(transform, updated=())
    def marking(fun: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain_compile = name == "compile" and not (args[2] if len(args) > 2 else kwargs.get("shapeless"))
        return transform(fun if is_plain_compile or not callable(fun) else _marked(name, fun), *args, **kwargs)

    return marking


def _marked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def marked(*args: Any, **kwargs: Any) -> Any:
        outer = _thread.within
        _thread.within = (*outer, name)
        try:
            return function(*args, **kwargs)
        finally:
            _thread.within = outer

    return marked


_MARKING = Patch(_mark_transforms)  # shared by `patch` and `patch_mlx_lm`
