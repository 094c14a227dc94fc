"""What became of the calls that a patch saw."""

import collections
import os
import threading
from collections.abc import Callable

UNCOUNTED = "uncounted"  # as a reason: the call is a part or a wrapper of one that is counted

_NOTHING = (
    "unified_attn: no call reached us. The program computed no attention in this process, or spells it out itself, "
    "or calls a function that is not patched."
)


class Report:
    """Counts the calls of every thread until `undo`, which the end of a `with` block calls."""

    def __init__(self, hold: Callable[[], Callable[[], None]]) -> None:
        """`hold` puts a patch in place, and returns what undoes it."""
        self.kernels: collections.Counter[str] = collections.Counter()  # calls that we served
        self.reasons: collections.Counter[str] = collections.Counter()  # calls left to the original
        self._notes: list[str] = []
        self._release: Callable[[], None] = lambda: None
        with _lock:
            _open.append(self)
        try:
            self._release = hold()
        except BaseException:
            self.undo()
            raise

    @property
    def served(self) -> int:
        with _lock:
            return self.kernels.total()

    @property
    def left(self) -> int:
        with _lock:
            return self.reasons.total()

    def undo(self) -> None:
        """Stop counting, and restore what was replaced, unless another patch still needs it."""
        with _lock:
            if self not in _open:
                return
            _open.remove(self)
        self._release()

    def __enter__(self) -> "Report":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        with _lock:
            served, left = self.served, self.left
            lines = [f"unified_attn served {served:,} of {served + left:,} calls." if served or left else _NOTHING]
            width = len(f"{max(served, left):,}") + 2
            for title, counts in (("Served, by kernel:", self.kernels), ("Left to the original:", self.reasons)):
                if counts:
                    lines += [title, *(f"{count:{width},}  {name}" for name, count in counts.most_common())]
            return "\n".join(lines + self._notes)


class _Thread(threading.local):
    calls = 0


_lock = threading.RLock()
_open: list[Report] = []
_thread = _Thread()


def _renew_lock() -> None:
    """A forked worker may inherit it from a thread that was counting, and that the worker does not have."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def is_counting() -> bool:
    return bool(_open)


def calls_so_far() -> int:
    """Those that this thread has counted."""
    return _thread.calls


def count_served(kernel: str) -> None:
    _thread.calls += 1
    with _lock:
        for report in _open:
            report.kernels[kernel] += 1


def count_left(reason: str, calls_before: int) -> None:
    """For an original that has returned. If it called another patched function, the call is counted already."""
    if _thread.calls == calls_before and reason != UNCOUNTED:
        _thread.calls += 1
        with _lock:
            for report in _open:
                report.reasons[reason] += 1


def add_note(note: str) -> None:
    with _lock:
        for report in _open:
            report._notes.append(note)
