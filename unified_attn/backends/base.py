"""What a backend is: a package with the four functions of `Backend`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..arrays import Library
from ..problems import Problem

Run = Callable[[Any], tuple[Any, ...]]
Allocators = Sequence[Callable[[], Any] | None]  # for each result that is wanted, what makes a new array for it


@dataclass(frozen=True)
class Launch:
    """One problem, ready to run on any operands that fit it."""

    run: Run  # the problem's kind of operands -> its canonical results
    kernel: str
    accumulator: str
    workspace_bytes: int = 0
    deterministic: bool = True
    # Of a launch that takes nothing from an array but its address, and returns no operand. It makes a `run` whose
    # results come from the given allocators: in any shape, and dense unless the problem asks for token-major.
    by_address: Callable[[Allocators], Run] | None = None
    # A quick `prepare(problem, library).by_address(allocators)`, for a problem that differs from the launch's own only
    # in its lengths and in its arrays' shapes and strides. It may return None, and the problem is then planned in full.
    resize: Callable[[Problem, Allocators], Run | None] | None = None
    # Of attention: the numbers of keys that `run` serves as it is, with any strides of k and v but the last.
    kv_lens: range | None = None


class Backend(Protocol):
    def absence(self) -> str | None:
        """Why the backend cannot run on this machine and what would fix that; None if it can."""

    def works_on(self, library: Library) -> bool:
        """Whether it reads this library's arrays where they are."""

    def home(self) -> Library:
        """The library that other arrays are copied into."""

    def prepare(self, problem: Problem, library: Library) -> Launch:
        """Choose and build the kernels, or raise `UnsupportedError`. Results are allocated through `library`."""
