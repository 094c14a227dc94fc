"""What a backend is: a package with the four functions of `Backend`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ..arrays import Library
from ..problems import Problem


@dataclass(frozen=True)
class Launch:
    """One problem, ready to run on any operands that fit it."""

    run: Callable[[Any], tuple[Any, ...]]  # the problem's kind of operands -> its canonical results
    kernel: str
    accumulator: str
    workspace_bytes: int = 0
    deterministic: bool = True
    by_address: bool = False  # `run` takes nothing from an array but its address, and returns none of them


class Backend(Protocol):
    def absence(self) -> str | None:
        """Why the backend cannot run on this machine and what would fix that; None if it can."""

    def works_on(self, library: Library) -> bool:
        """Whether it reads this library's arrays where they are."""

    def home(self) -> Library:
        """The library that other arrays are copied into."""

    def prepare(self, problem: Problem, library: Library) -> Launch:
        """Choose and build the kernels, or raise `UnsupportedError`. Results are allocated through `library`."""
