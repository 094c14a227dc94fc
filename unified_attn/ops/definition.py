"""What an op is. The bindings derive their autograd, batching, autocast and graph ops from an `Op` alone."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from ..arrays import Library
from ..dispatch import Form, Layout, Resizing, Results
from ..errors import UnsupportedError

# (op, operands, options, backend) -> results. A rule runs other ops through the `Apply` that its binding gives it, and
# does all else with its arrays' own operators. So a rule can itself be differentiated, mapped and traced.
Apply = Callable[["Op", tuple[Any, ...], Any, str | None], Results]

# What a public function's arguments come to: those of an `Apply`, and what makes the return value of its results.
Call = tuple["Op", tuple[Any, ...], Any, str | None, Callable[[Results], Any]]


def first(results: Results) -> Any:
    return results[0]


def replaced(record: Any, **changes: Any) -> Any:
    """A NamedTuple's `_replace`, for code that Dynamo traces. In PyTorch 2.6 it cannot follow the method."""
    kind = type(record)
    return kind(*[changes.get(name, value) for name, value in zip(kind._fields, record, strict=True)])


class Saved(NamedTuple):
    """What a call leaves for its derivatives."""

    operands: Sequence[Any]
    options: Any
    backend: str | None
    results: Sequence[Any]  # empty unless the derivative `keeps_results`


class Derivative(NamedTuple):
    """A slot is an index into the operands. A rule raises `UnsupportedError` for what it cannot compute."""

    slots: tuple[int, ...]  # operands that have a derivative
    # (apply, saved, a cotangent or None for each result, the slots that need a gradient) -> gradients by slot
    backward: Callable[[Apply, Saved, Sequence[Any], Collection[int]], Mapping[int, Any]]
    # (apply, saved, tangents by slot) -> the results' tangents
    forward: Callable[[Apply, Saved, Mapping[int, Any]], Results] | None = None
    seldom: tuple[int, ...] = ()  # of `slots`, those that are mostly constants, and whose gradient is extra work
    forgets: tuple[int, ...] = ()  # operands that `backward` reads for none but the `seldom` slots
    keeps_results: bool = False
    moves_with_results: bool = False  # `forward` reads them too, and under MLX the op runs again to give them
    options: Callable[[Any], Any] | None = None  # changes the call's options when a derivative may follow
    # (options, the slots that need a gradient) -> options with which the call also computes those gradients, as the
    # results after its first. Only an autograd that knows the slots in advance uses it, and saves them for `backward`.
    ahead: Callable[[Any, Collection[int]], Any] | None = None


class Autocast(NamedTuple):
    slots: tuple[int, ...]
    to_float32: bool  # or else to the 16-bit type that the user chose
    follows: int | None = None  # an operand that is too large to cast. If it holds plain floats, its dtype is taken


class Fold(NamedTuple):
    """How one call serves all the examples of a `vmap`."""

    operands: tuple[str, ...]  # those that take the mapped axis as a new first axis
    options: Any
    # Operands that broadcast, and against how many axes. They also take the mapped axis if they have it.
    broadcast: tuple[tuple[str, int], ...] = ()
    gradients: tuple[tuple[str, str], ...] = ()  # results that have the shape of such an operand, and its name


class Split(NamedTuple):
    """How a call falls into independent ones along an axis of its first operand."""

    operands: Mapping[str, int]  # the axis along which each is cut. All parts share the others
    results: tuple[int, ...]  # that along which each is joined


@dataclass(frozen=True, eq=False)
class Op:
    """An operation on a tuple of operands (arrays, ints, None) and a NamedTuple of hashable options."""

    name: str
    operands: tuple[str, ...]  # a last one named "out" is where the result goes, if it is given
    options: Any  # the NamedTuple's class. Its annotations are the types of the op's schema in a graph
    results: tuple[str, ...]
    analyse: Callable[[Library, Sequence[Any], Any], Form]
    # Of each result, or None for one that is not wanted. It validates nothing, and sizes may be symbolic.
    layouts: Callable[[Library, Sequence[Any], Any], Sequence[Layout | None]]
    derivative: Derivative | None = None
    fold: Callable[[Sequence[Any], Any], Fold | None] | None = None  # given one example. None makes `vmap` a loop
    autocast: Autocast | None = None
    flops: Callable[[Sequence[Any], Any], int] | None = None  # of its matrix products, from operands and options
    resizing: Resizing | None = None
    split: Callable[[Sequence[Any], Any, int, int], Split | None] | None = None  # also takes the axis and the parts
    no_derivative: str = ""  # the error's message, for an op that has none

    def refuse_gradient(self) -> NoReturn:
        raise UnsupportedError(self.no_derivative)

    def refuse_tangent(self) -> NoReturn:
        raise UnsupportedError(self.no_derivative or f"{self.name} has no forward-mode derivative: use reverse mode")
