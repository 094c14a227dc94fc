"""From a call to its launch: pick the backend once, and remember everything that depends only on shapes."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, cast

from .arrays import Library, library_of, signature_of
from .backends import NAMES, backend_named
from .backends.base import Allocators, Backend, Launch, Run
from .errors import BackendUnavailableError, UnsupportedError
from .problems import SCALAR, Problem, Shape, Spec

Step = Callable[[Any], Any]
Results = tuple[Any, ...]
Layout = tuple[Shape, str, bool]  # the arguments of `Library.allocator`
Resize = Callable[[Sequence[Any], Any], tuple[Problem, Allocators] | None]  # from the operands and their signature
Resized = Callable[[Sequence[Any], Any], Run | None]  # likewise
Key = tuple[Any, tuple[Any, ...]]  # of a plan: all that is no operand, and the operands' signature

_VARIABLE = "UNIFIED_ATTN_BACKEND"
_MAX_PLANS = 1024  # a plan is a few kilobytes; a model has a few dozen
_MAX_RESIZED = 32  # of those. They are cheap to make again, and a growing cache must not push the others out
_MAX_FAMILY = 8  # plans that differ only in their arrays' shapes and strides, such as those of a U-Net's layers

# Changes whenever the variable does. `os.environ.get` takes a microsecond, in raising and catching a KeyError.
backend_setting = functools.partial(cast(Any, os.environ)._data.get, os.environ.encodekey(_VARIABLE))


class Form(NamedTuple):
    """How one spelling of a call maps to the canonical form and back. The facade makes it, validating as it goes."""

    operands: Any  # the NamedTuple type of the operands
    steps: Sequence[tuple[int, Step]]  # in order: the slot, and what turns its value into the canonical one
    problem: Callable[[Any], Problem]  # from the specs of the canonical operands
    finish: Callable[[Results, Sequence[Any], Any], Results]  # (canonical results, operands, canonical operands)
    trivial: Callable[[Any], Results] | None = None  # stands in for the launch when an array is empty
    check: Callable[[Sequence[Any]], None] | None = None  # what must be validated anew in each call
    only_views: bool = False  # `finish` makes nothing but views, so results may be allocated in the caller's form
    composed: Callable[[str, Any, Library], Launch] | None = None  # prepares it from a named backend's other kernels

    def canonical(self, operands: Sequence[Any]) -> Any:
        if self.check:
            self.check(operands)
        return self.operands(*_after(self.steps, operands))


def _after(steps: Sequence[tuple[int, Step]], operands: Sequence[Any]) -> list[Any]:
    values = list(operands)
    for slot, step in steps:
        values[slot] = step(values[slot])
    return values


class Resizing(NamedTuple):
    """How a call that differs from a planned one only in its lengths gets its problem without being analysed."""

    slots: tuple[int, ...]  # the operands whose shapes and strides may differ
    # (library, the planned call's operands, options, problem and layouts, the slots whose steps run in each call)
    resizer: Callable[[Library, Sequence[Any], Any, Any, Sequence[Layout | None], Collection[int]], Resize | None]
    # (library, the planned call's operands, options and launch) -> whether the very same `run` serves a signature
    stretcher: Callable[[Library, Sequence[Any], Any, Launch], Callable[[Any], bool] | None] | None = None


class Plannable(Protocol):
    """The part of an op's definition that planning reads."""

    @property
    def analyse(self) -> Callable[[Library, Sequence[Any], Any], Form]: ...

    @property
    def layouts(self) -> Callable[[Library, Sequence[Any], Any], Sequence[Layout | None]]: ...

    @property
    def resizing(self) -> Resizing | None: ...


class Prepared(NamedTuple):
    problem: Problem
    backend: str
    launch: Launch
    run: Run  # from the caller's operands to the caller's results
    follows_layouts: bool = False  # the results have exactly the strides of the op's `layouts`
    resized: Resized | None = None  # the `run` for operands of other lengths

    def within(self, wrap: Callable[[Run], Run]) -> "Prepared":
        """With `wrap` around its `run`, at any length."""
        inner = self.resized

        def resized(operands: Sequence[Any], signature: Any) -> Run | None:
            return wrap(run) if inner and (run := inner(operands, signature)) else None

        return self._replace(run=wrap(self.run), resized=inner and resized)


plans: dict[Key, Run] = {}
_families: dict[Hashable, tuple[Resized, ...]] = {}  # `resized` of plans, newest first
_resized: collections.deque[Key] = collections.deque()  # the keys of the plans that those made, oldest first


def clear_plans() -> None:
    """Forget every choice of backend and kernel. Compiled kernels stay."""
    plans.clear()
    _families.clear()


def _store(table: dict[Any, Any], key: Hashable, value: Any) -> None:
    if len(table) >= _MAX_PLANS:
        table.clear()  # unlike evicting the oldest, this is safe among threads without a lock
    table[key] = value


def _family(resizing: Resizing, key: Key) -> Hashable:
    """The key without the shapes and strides that follow the lengths."""
    family = [*key[1], key[0]]
    for slot in resizing.slots:
        if type(entry := family[slot]) is tuple:
            family[slot] = entry[2:]
    return tuple(family)


def remember(op: Plannable, key: Key | None, prepared: Prepared) -> Run:
    if key is not None:
        _store(plans, key, prepared.run)
        if prepared.resized and op.resizing:
            family = _family(op.resizing, key)
            _store(_families, family, (prepared.resized, *_families.get(family, ()))[:_MAX_FAMILY])
    return prepared.run


def resized(op: Plannable, key: Key | None, operands: Sequence[Any]) -> Run | None:
    """The plan of a call that differs from an earlier one only in its lengths, if it does."""
    if key is None or op.resizing is None:
        return None
    for candidate in _families.get(_family(op.resizing, key), ()):
        if run := candidate(operands, key[1]):
            plans[key] = run
            _resized.append(key)
            if len(_resized) > _MAX_RESIZED:
                plans.pop(_resized.popleft(), None)
            return run
    return None


def planned(backend: Backend, problem: Any, library: Library) -> Run:
    """For a problem that comes from no op, and whose arrays the backend reads where they are."""
    key = problem, (library,)
    if (run := plans.get(key)) is None:
        _store(plans, key, run := backend.prepare(problem, library).run)
    return run


def execute(op: Plannable, library: Library, operands: Sequence[Any], options: Any, backend: str | None) -> Results:
    """Run on the arrays as they are. A repeated call is a look-up and a launch."""
    key: Any
    try:
        # 1, 1.0 and True are equal, but not equally valid.
        settings = (op, library, backend or backend_setting(), options, *map(type, options))
        run = plans.get(key := (settings, library.signature(operands, signature_of)))
    except (TypeError, ValueError, RuntimeError):  # an unhashable option, a sparse tensor: the facade will name it
        key = run = None
    run = run or resized(op, key, operands) or remember(op, key, prepare(op, library, operands, options, backend))
    return run(operands)


def prepare(op: Plannable, library: Library, operands: Sequence[Any], options: Any, backend: str | None) -> Prepared:
    """Validate a call, and choose its backend and kernels."""
    form = op.analyse(library, operands, options)
    canonical = form.canonical(operands)
    specs = form.operands(*(x if x is None else SCALAR if type(x) is int else library.spec(x) for x in canonical))
    problem = form.problem(specs)
    *preferred, last = _candidates(library, backend)
    for name in preferred:
        with contextlib.suppress(UnsupportedError):
            launch = _launch(name, library, form, problem)
            break
    else:
        name, launch = last, _launch(last, library, form, problem)
    if launch.by_address:
        form = _without_views(form, library, operands, canonical)
        if form.only_views:  # results are allocated in the caller's form, and need no views
            layouts, steps = op.layouts(library, operands, options), form.steps
            direct = launch.by_address([x and library.allocator(*x) for x in layouts])
            resize = None
            if launch.resize and op.resizing:
                resize = op.resizing.resizer(library, operands, options, problem, layouts, [slot for slot, _ in steps])
            prepared = Prepared(problem, name, launch, direct, True, resize and _resized_by(resize, launch.resize))
            return prepared.within(lambda run: lambda x: run(_after(steps, x))) if steps else prepared

    run = _in_form(form, launch.run, canonical[len(operands) :])
    serves = op.resizing and op.resizing.stretcher and op.resizing.stretcher(library, operands, options, launch)
    stretched = (lambda operands, signature: run if serves(signature) else None) if serves else None
    return Prepared(problem, name, launch, run, resized=stretched)


def _in_form(form: Form, launch: Run, defaults: tuple[Any, ...]) -> Run:
    """`form.canonical` is spelled out: a long NamedTuple's constructor takes two microseconds to fill in `defaults`."""
    kind, steps, check, finish = form.operands, form.steps, form.check, form.finish

    def run(operands: Sequence[Any]) -> Results:
        if check:
            check(operands)
        canonical = tuple.__new__(kind, (*(_after(steps, operands) if steps else operands), *defaults))
        return finish(launch(canonical), operands, canonical)

    return run


def _resized_by(resize: Resize, resize_launch: Any) -> Resized:
    return lambda operands, signature: (found := resize(operands, signature)) and resize_launch(*found)


def _without_views(form: Form, library: Library, operands: Sequence[Any], canonical: Sequence[Any]) -> Form:
    """Drop the steps of operands that stay where they are: each view costs a microsecond or two in every call."""

    def stays(slot: int) -> bool:
        given, made = operands[slot], canonical[slot]
        return library_of(given) is library_of(made) is library and library.address(given) == library.address(made)

    return form._replace(steps=tuple(entry for entry in form.steps if not stays(entry[0])))


def _candidates(library: Library, asked: Any) -> list[str]:
    """The backends to try, in order. Only NumPy arrays ever get more than one."""
    argument = "backend"
    if asked is None:
        argument, asked = _VARIABLE, os.environ.get(_VARIABLE) or None
    if asked is not None and asked not in NAMES:
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, NAMES))}, got {asked!r}")
    if library.device == "meta":
        raise UnsupportedError("tensors on meta have no backend to plan for: use AttentionConfig.plan, or real tensors")
    names = library.backends if asked is None else (asked,)
    present = [name for name in names if backend_named(name).absence() is None]
    if not present:
        raise BackendUnavailableError(f"the {names[0]} backend is unavailable: {backend_named(names[0]).absence()}")
    if asked is None:
        library.warn_of_detour(present[0])
    return present if library.name == "numpy" else present[:1]


def _launch(name: str, library: Library, form: Form, problem: Problem) -> Launch:
    if form.trivial:
        return Launch(form.trivial, kernel="none", accumulator="none")
    backend = backend_named(name)
    prepare_on = functools.partial(form.composed, name) if form.composed else backend.prepare
    if backend.works_on(library):
        return prepare_on(problem, library)

    home = backend.home()
    specs: Any = problem.operands
    if specs._fields[-1] == "out" and not library.device == home.device == "cpu":  # else `copy_in` makes a view
        specs = specs._replace(out=None)  # the caller's own destination stays behind, and the facade fills it
    specs = form.operands(*(spec if spec in (None, SCALAR) else home.dense_spec(spec) for spec in specs))
    launch = prepare_on(form.problem(specs), home)

    def copy_in(x: Any, spec: Spec | None) -> Any:
        return None if spec is None else x if spec is SCALAR else home.from_numpy(library.to_numpy(x))

    def run(operands: Any) -> Results:
        if library.is_capturing():
            raise UnsupportedError(f"the {name} backend cannot run while a CUDA graph is captured: use backend='cuda'")
        copies = form.operands(*map(copy_in, operands, specs))
        results = launch.run(copies)
        if copies._fields[-1] == "out" and results[0] is copies.out:
            return (operands.out,)
        return tuple(x if x is None else library.from_numpy(home.to_numpy(x)) for x in results)

    return Launch(run, launch.kernel, launch.accumulator, launch.workspace_bytes, launch.deterministic)
