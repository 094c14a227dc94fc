"""Integers that record what is done with them, so that a function's arithmetic can be replayed without the function.

A planner that is given `Traced` lengths runs as it does on ints. Sums, products and the like are recorded. Whatever
needs a plain answer (a comparison, `min`, `int`, a hash, a string) gets today's, and leaves a guard. For any lengths
that pass all guards the planner would take the same branches, so the replay gives exactly what the planner would.

`Traced` is no subclass of `int`: nothing can read its value without leaving a guard.
"""

import collections
import functools
import numbers
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

_Found = TypeVar("_Found")
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "lshift": "<<"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_NEUTRAL = {"add": 0, "mul": 1}


class Traced:
    """`form` is Python source, with a `{}` for each of the `parts`."""

    __slots__ = ("form", "parts", "trace", "value")

    def __init__(self, trace: "Trace", value: Any, form: str, parts: tuple[Any, ...] = ()) -> None:
        self.trace, self.value, self.form, self.parts = trace, value, form, parts

    def __neg__(self) -> "Traced":
        return self.trace.derived(-self.value, "(-{})", self)

    def bit_length(self) -> "Traced":
        return self.trace.derived(self.value.bit_length(), "{}.bit_length()", self)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.trace.guard(True, "{} == {}", self, self.value)
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))


def value_of(x: Any) -> Any:
    """Today's, without a guard: what is made from it must not reach a replay."""
    return x.value if isinstance(x, Traced) else x


def _arithmetic(name: str, reflected: bool) -> Callable[[Traced, Any], Any]:
    function, form = getattr(operator, name), f"({{}} {_ARITHMETIC[name]} {{}})"

    def method(self: Traced, other: Any) -> Any:
        if not isinstance(other, Traced | numbers.Real):
            return NotImplemented
        if type(other) is int and other == _NEUTRAL.get(name):
            return self
        parts = (other, self) if reflected else (self, other)
        return self.trace.derived(function(*map(value_of, parts)), form, *parts)

    return method


def _comparison(name: str) -> Callable[[Traced, Any], Any]:
    function, form = getattr(operator, name), f"{{}} {_COMPARISONS[name]} {{}}"

    def method(self: Traced, other: Any) -> Any:
        if not isinstance(other, Traced | numbers.Real):
            return NotImplemented
        return self.trace.guard(bool(function(self.value, value_of(other))), form, self, other)

    return method


for _name in _ARITHMETIC:
    setattr(Traced, f"__{_name}__", _arithmetic(_name, reflected=False))
    setattr(Traced, f"__r{_name}__", _arithmetic(_name, reflected=True))
for _name in _COMPARISONS:
    setattr(Traced, f"__{_name}__", _comparison(_name))


class Trace:
    """One run of a function on `inputs`."""

    def __init__(self, values: Sequence[int]) -> None:
        self.inputs = [Traced(self, value, f"x{index}") for index, value in enumerate(values)]
        self._derived: dict[Hashable, Traced] = {}
        self._guards: dict[int, Traced] = {}

    def derived(self, value: Any, form: str, *parts: Any) -> Traced:
        """The same operation on the same parts is recorded once."""
        key = (form, *[(part,) if type(part) is int else id(part) for part in parts])
        if key not in self._derived:
            self._derived[key] = Traced(self, value, form, parts)
        return self._derived[key]

    def call(self, function: Callable[..., Any], value: Any, *arguments: Any) -> Traced:
        """`function(*arguments)`, which today is `value`. The replay calls it."""
        return self.derived(value, f"{{}}({'{}, ' * len(arguments)})", function, *arguments)

    def guard(self, outcome: bool, form: str, *parts: Any) -> bool:
        condition = self.derived(outcome, form, *parts)
        self._guards[id(condition)] = condition
        return outcome

    def replay_of(self, result: tuple[Any, ...]) -> Callable[..., Any]:
        """A function of the inputs that gives `result` for them, or None if a guard fails. Tuples may be nested."""
        guards, outcome = list(self._guards.values()), self._tuple(result)
        source = _Source([*guards, outcome])
        for condition in guards:
            source.lines.append(f"if {'not ' * condition.value}{source.text(condition)}: return None")
        source.lines.append(f"return {source.text(outcome)}")
        return source.function([x.form for x in self.inputs])

    def _tuple(self, items: tuple[Any, ...]) -> Traced:
        parts = tuple(self._tuple(item) if isinstance(item, tuple) else item for item in items)
        return Traced(self, None, f"({'{}, ' * len(parts)})", parts)


class _Source:
    """Straight-line Python. Its only literals are ints: any other constant is passed by name, and never as text."""

    def __init__(self, roots: list[Traced]) -> None:
        self.lines: list[str] = []
        self._names: dict[int, str] = {}
        self._constants: dict[str, Any] = {}
        self._uses: collections.Counter[int] = collections.Counter()
        while roots:
            node = roots.pop()
            self._uses[id(node)] += 1
            if self._uses[id(node)] == 1:
                roots += [part for part in node.parts if isinstance(part, Traced)]

    def text(self, node: Any) -> str:
        """An expression for it. What has several uses gets a line of its own, just before the first."""
        if type(node) is int:
            return f"({node})"
        if not isinstance(node, Traced):
            self._constants[name := f"c{len(self._constants)}"] = node
            return name
        if id(node) not in self._names:
            expression = node.form.format(*map(self.text, node.parts))
            if self._uses[id(node)] == 1 or not node.parts:
                return expression
            self._names[id(node)] = name = f"t{len(self._names)}"
            self.lines.append(f"{name} = {expression}")
        return self._names[id(node)]

    def function(self, parameters: list[str]) -> Callable[..., Any]:
        source = "\n    ".join([f"def replay({', '.join(parameters)}):", *self.lines])
        exec(compile(source, "<replay>", "exec"), self._constants)
        return self._constants.pop("replay")


def search(function: Callable[..., _Found]) -> Callable[..., _Found]:
    """For a pure `function(setting, *integers)` that weighs many candidates. Its answers are remembered.

    A trace notes only the answer, and not each comparison on the way, which few other lengths would repeat.
    """

    @functools.lru_cache(64)
    def answers(setting: Hashable) -> Callable[..., _Found]:
        return functools.lru_cache(1024)(functools.partial(function, setting))

    @functools.wraps(function)
    def remembered(setting: Hashable, *integers: Any) -> _Found:
        look_up = answers(setting)
        answer = look_up(*map(value_of, integers))
        if traced := [x for x in integers if isinstance(x, Traced)]:
            trace = traced[0].trace
            trace.guard(True, "{} == {}", trace.call(look_up, answer, *integers), answer)
        return answer

    return remembered
