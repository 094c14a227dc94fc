"""Replacing other libraries' functions, and putting them back."""

import functools
import sys
import threading
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from .imports import Watcher
from .report import add_note, calls_so_far, count_left

Serve = Callable[..., Any]  # takes the original's arguments. Returns its result, or as a string why it leaves the call


class Changes:
    """All that one patch has done to the process."""

    def __init__(self) -> None:
        self.is_active = True
        self._undo: list[Callable[[], None]] = []

    def on_undo(self, step: Callable[[], None]) -> None:
        self._undo.append(step)
        if not self.is_active:  # another thread was still importing a framework
            self.undo()

    def undo(self) -> None:
        self.is_active = False
        while self._undo:
            self._undo.pop()()

    def add_finder(self, finder: Any, first: bool) -> None:
        """The list is replaced, not changed, because another thread may be walking through it."""
        sys.meta_path = [finder, *sys.meta_path] if first else [*sys.meta_path, finder]
        self.on_undo(lambda: setattr(sys, "meta_path", [other for other in sys.meta_path if other is not finder]))

    def when_imported(self, name: str, install: Callable[["Changes", Any], None]) -> None:
        """Calls `install(self, module)`, now if it can. A release that we do not fit must still import."""
        done: list[ModuleType] = []

        def then(module: ModuleType) -> None:
            if self.is_active and module not in done:
                done.append(module)
                try:
                    install(self, module)
                except Exception as error:
                    add_note(f"{name} could not be patched: {type(error).__name__}: {error}")

        watcher = Watcher(name, then)
        self.add_finder(watcher, first=True)
        watcher.catch_up()

    def swap(self, owner: Any, name: str, new: Any) -> None:
        """Replaces an attribute of a class or a module, and the copies that `from module import name` has made."""
        old = vars(owner)[name]

        def rebind(before: Any, after: Any) -> None:
            for holder in [owner] if isinstance(owner, type) else [owner, *_importers()]:
                if _namespace(holder).get(name) is before:
                    setattr(holder, name, after)

        rebind(old, new)
        self.on_undo(lambda: rebind(new, old))

    def replace(self, owner: Any, name: str, serve: Serve) -> Callable[..., Any]:
        """Offers each call of the function to `serve` first. A reference that outlives the patch calls the original."""
        patched = self.in_front_of(owner, name, serve)
        self.swap(owner, name, patched)
        return patched

    def in_front_of(self, owner: Any, name: str, serve: Serve) -> Callable[..., Any]:
        original, route = getattr(owner, name), _route

        def call(*args: Any, **kwargs: Any) -> Any:
            return route(serve, original, args, kwargs) if self.is_active else original(*args, **kwargs)

        # TorchScript compiles the source of `__wrapped__` with the wrapper's globals, so `call` uses none of its own.
        # torch.compile counts recompilations by code object.
        code, namespace = call.__code__.replace(co_name=name), getattr(original, "__globals__", globals())
        patched = FunctionType(code, namespace, closure=call.__closure__)
        functools.update_wrapper(patched, original, updated=())
        if not isinstance(owner, type):  # where pickle looks it up
            patched.__module__, patched.__qualname__ = owner.__name__, name
        return patched


def _route(serve: Serve, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        answer = serve(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError) as error:  # if the mistake is the caller's, the original names it
        answer = "refused: " + str(error).partition("\n")[0]
    if not isinstance(answer, str):
        return answer
    before = calls_so_far()
    result = original(*args, **kwargs)
    count_left(answer, before)
    return result


def _importers() -> list[ModuleType]:
    """PyTorch's and MLX's compiled modules define the originals, and the frameworks identify them by those names."""
    modules = sys.modules.copy().items()
    return [x for name, x in modules if issubclass(type(x), ModuleType) and not name.startswith(("torch.", "mlx."))]


def _namespace(holder: Any) -> Any:
    """Without waking a module that loads itself lazily."""
    return vars(holder) if issubclass(type(holder), type) else object.__getattribute__(holder, "__dict__")


class Patch:
    """Changes that are in place while anything holds them, so patches may nest and end in any order."""

    def __init__(self, install: Callable[[Changes], None]) -> None:
        self._install = install
        self._lock = threading.RLock()
        self._holders = 0
        self._changes = Changes()

    def hold(self) -> Callable[[], None]:
        """Returns what lets go, to be called once."""
        with self._lock:
            if not self._holders:
                self._changes = Changes()
                try:
                    self._install(self._changes)
                except BaseException:
                    self._changes.undo()
                    raise
            self._holders += 1
        return self._release

    def _release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._changes.undo()
