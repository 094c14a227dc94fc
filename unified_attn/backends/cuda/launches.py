"""A problem's `Launch`. It plans again when it is run on another share of the GPU, such as a green context."""

import struct
from collections.abc import Sequence
from typing import Any

from ...arrays import Library
from ...errors import UnsupportedError
from ...problems import AttentionProblem, Problem
from ..base import Allocators, Launch, Run
from . import contexts
from .contexts import Share, is_primary
from .device import Device, as_forced
from .executor import Loaded, load
from .plan import LaunchPlan, NewArray, Operand
from .planning import plan_for
from .resizing import Recordings


class _Plans:
    """Of one problem and of its other lengths, for each share of the GPU that has run them."""

    def __init__(self, problem: Problem, library: Library) -> None:
        self.index, self.stream, self.primary = library.index, library.stream, contexts.primary_context(library.index)
        self._problem, self._library = problem, library
        self._own: dict[Share, tuple[LaunchPlan, Loaded]] = {}
        self._recordings: dict[Share, Recordings] = {}

    def _device(self, share: Share) -> Device:
        return as_forced(share or contexts.primary_share(self.index))

    def loaded(self, share: Share, problem: Any) -> Loaded:
        try:
            if problem is self._problem:
                if share not in self._own:
                    plan = plan_for(problem, device := self._device(share))
                    self._own[share] = plan, load(plan, self._library, device.arch)
                return self._own[share][1]
            if share not in self._recordings:
                self._recordings[share] = Recordings(problem, self._library, self._device(share))
            return self._recordings[share].loaded(problem)
        except struct.error as error:
            raise UnsupportedError(f"the arrays are too large for one CUDA launch ({error})") from None

    def plan(self, share: Share) -> LaunchPlan:
        self.loaded(share, self._problem)
        return self._own[share][0]

    def by_address(self, allocators: Allocators) -> Run:
        return self.resize(self._problem, allocators)

    def resize(self, problem: Problem, allocators: Allocators) -> Run:
        return _Call(self, problem, allocators).run


class _Call:
    """Each new length makes one, which dispatch keeps. As closures it would be a dozen objects for the collector."""

    __slots__ = ("_allocators", "_on_primary", "_plans", "_problem")

    def __init__(self, plans: _Plans, problem: Problem, allocators: Allocators) -> None:
        self._plans, self._problem, self._allocators = plans, problem, allocators
        self._on_primary: Loaded | None = None

    def run(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        plans = self._plans
        stream = plans.stream()
        if not is_primary(plans.primary, stream):
            return self._run_elsewhere(operands, stream)
        if (loaded := self._on_primary) is None:
            loaded = self._on_primary = plans.loaded(None, self._problem)
        return loaded[0].run(loaded, self._allocators, operands, stream)

    def _run_elsewhere(self, operands: Sequence[Any], stream: int) -> tuple[Any, ...]:
        def on_share(share: Share) -> tuple[Any, ...]:
            loaded = self._plans.loaded(share, self._problem)
            return loaded[0].run(loaded, self._allocators, operands, stream)

        return contexts.within(self._plans.index, stream, on_share)


def prepare(problem: Problem, library: Library) -> Launch:
    plans = _Plans(problem, library)
    plan = contexts.within(library.index, library.stream(), plans.plan)
    facts = plan.kernel, plan.accumulator, plan.workspace_bytes, plan.deterministic
    run = plans.by_address([library.allocator(*x) if isinstance(x, NewArray) else None for x in plan.results])
    if isinstance(out := plan.results[0], Operand):
        return Launch(_in_place(run, out.index), *facts)
    return Launch(run, *facts, plans.by_address, plans.resize if isinstance(problem, AttentionProblem) else None)


def _in_place(run: Run, slot: int) -> Run:
    def in_place(operands: Sequence[Any]) -> tuple[Any]:
        run(operands)
        return (operands[slot],)

    return in_place
