"""What a benchmark's case hands to the runner."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from .machines import Machine

OURS = "ours"  # our contenders' names start with this
FORWARD, BACKWARD, BOTH = "forward", "backward", "forward+backward"

Entry = Callable[[], Callable[..., Any]]  # sets a contender up, which may raise, and returns its call


class Contest(NamedTuple):
    """One pass over one set of inputs, for all contenders."""

    direction: str
    entries: dict[str, Entry]
    arguments: tuple[Any, ...]  # of each call
    error: Callable[[str, Callable[..., Any]], float | None]  # of a contender's call; None if it cannot be known
    kernel: Callable[[], str]
    flops: float = 0
    bytes: float = 0  # the least that must cross the memory bus, where that is the limit
    calls: int = 1  # of the op, in one call of a contender. Host time is for one of them
    tolerances: int = 1  # that our results may take. Tangents and second derivatives are promised within two


class Case(Protocol):
    @property
    def dtype(self) -> str: ...

    def contests(self, machine: Machine) -> Iterator[Contest]: ...
