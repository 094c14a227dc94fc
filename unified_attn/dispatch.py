"""From a call to its launch: pick the backend once, and remember everything that depends only on shapes."""

import contextlib
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from .arrays import Library, library_of, signature_of
from .backends import NAMES, backend_named
from .backends.base import Launch, Run
from .errors import BackendUnavailableError, UnsupportedError
from .problems import SCALAR, Problem, Shape, Spec

Step = Callable[[Any], Any]
Results = tuple[Any, ...]
Layout = tuple[Shape, str, bool]  # the arguments of `Library.allocator`

_VARIABLE = "UNIFIED_ATTN_BACKEND"
_MAX_PLANS = 1024  # a plan is a few kilobytes; a model has a few dozen, and a decoding loop makes a new one each step


class Form(NamedTuple):
    """How one spelling of a call maps to the canonical form and back. The facade makes it, validating as it goes."""

    operands: Any  # the NamedTuple type of the operands
    steps: Sequence[tuple[int, Step]]  # in order: the slot, and what turns its value into the canonical one
    problem: Callable[[Any], Problem]  # from the specs of the canonical operands
    finish: Callable[[Results, Sequence[Any], Any], Results]  # (canonical results, operands, canonical operands)
    trivial: Callable[[Any], Results] | None = None  # stands in for the launch when an array is empty
    check: Callable[[Sequence[Any]], None] | None = None  # what must be validated anew in each call
    only_views: bool = False  # `finish` makes nothing but views, so results may be allocated in the caller's form

    def canonical(self, operands: Sequence[Any]) -> Any:
        if self.check:
            self.check(operands)
        return self.operands(*_after(self.steps, operands))


def _after(steps: Sequence[tuple[int, Step]], operands: Sequence[Any]) -> list[Any]:
    values = list(operands)
    for slot, step in steps:
        values[slot] = step(values[slot])
    return values


class Plannable(Protocol):
    """The part of an op's definition that planning reads."""

    @property
    def analyse(self) -> Callable[[Library, Sequence[Any], Any], Form]: ...

    @property
    def layouts(self) -> Callable[[Library, Sequence[Any], Any], Sequence[Layout | None]]: ...


class Prepared(NamedTuple):
    problem: Problem
    backend: str
    launch: Launch
    run: Run  # from the caller's operands to the caller's results
    follows_layouts: bool  # the results have exactly the strides of the op's `layouts`


plans: dict[Hashable, Run] = {}


def clear_plans() -> None:
    """Forget every choice of backend and kernel. Compiled kernels stay."""
    plans.clear()


def remember(key: Hashable | None, run: Run) -> None:
    if len(plans) >= _MAX_PLANS:
        plans.clear()  # unlike evicting the oldest, this is safe among threads without a lock
    if key is not None:
        plans[key] = run


def default_backend() -> str | None:
    return os.environ.get(_VARIABLE)


def execute(op: Plannable, library: Library, operands: Sequence[Any], options: Any, backend: str | None) -> Results:
    """Run on the arrays as they are. A repeated call is a look-up and a launch."""
    key: Any
    try:
        signature = library.signature(operands, signature_of)
        # 1, 1.0 and True are equal, but not equally valid.
        key = (op, library, backend or default_backend(), signature, options, *map(type, options))
        run = plans.get(key)
    except (TypeError, ValueError, RuntimeError):  # an unhashable option, a sparse tensor: the facade will name it
        key = run = None
    if run is None:
        run = prepare(op, library, operands, options, backend).run
        remember(key, run)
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
            allocators = [x and library.allocator(*x) for x in op.layouts(library, operands, options)]
            direct, steps = launch.by_address(allocators), form.steps
            return Prepared(problem, name, launch, (lambda x: direct(_after(steps, x))) if steps else direct, True)

    def run(operands: Sequence[Any]) -> Results:
        canonical = form.canonical(operands)
        return form.finish(launch.run(canonical), operands, canonical)

    return Prepared(problem, name, launch, run, False)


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
        argument, asked = _VARIABLE, default_backend() or None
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
    if backend.works_on(library):
        return backend.prepare(problem, library)

    home = backend.home()
    specs: Any = problem.operands
    if specs._fields[-1] == "out" and not library.device == home.device == "cpu":  # else `copy_in` makes a view
        specs = specs._replace(out=None)  # the caller's own destination stays behind, and the facade fills it
    specs = form.operands(*(spec if spec in (None, SCALAR) else home.dense_spec(spec) for spec in specs))
    launch = backend.prepare(form.problem(specs), home)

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
