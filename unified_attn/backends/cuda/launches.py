"""A problem's `Launch`. It plans again when it is run on another share of the GPU, such as a green context."""

import functools
from collections.abc import Sequence
from typing import Any

from ...arrays import Library
from ...problems import AttentionProblem, Problem
from ..base import Allocators, Launch, Run
from . import contexts
from .contexts import Share
from .device import Device, as_forced
from .executor import Executor, Sizes
from .plan import LaunchPlan, NewArray, Operand
from .planning import plan_for
from .resizing import Recordings


def prepare(problem: Problem, library: Library) -> Launch:
    guarded = functools.partial(contexts.guarded, library.index, library.stream)

    def device_of(share: Share) -> Device:
        return as_forced(share or contexts.primary_share(library.index))

    @functools.cache
    def loaded(share: Share) -> tuple[LaunchPlan, Executor, Sizes]:
        device = device_of(share)
        plan = plan_for(problem, device)
        return plan, *Executor.load(plan, library, device.arch)

    def by_address(allocators: Allocators) -> Run:
        def start_for(share: Share) -> Any:
            _, executor, sizes = loaded(share)
            return executor.start_for(sizes, allocators)

        return guarded(start_for)

    @functools.cache
    def recordings(share: Share) -> Recordings:
        assert isinstance(problem, AttentionProblem)
        return Recordings(problem, library, device_of(share))

    def resize(resized: Any, allocators: Allocators) -> Run:
        return guarded(lambda share: recordings(share).start_for(resized, allocators))

    plan = guarded(lambda share: lambda *_: loaded(share)[0])(())
    facts = plan.kernel, plan.accumulator, plan.workspace_bytes, plan.deterministic
    run = by_address([library.allocator(*x) if isinstance(x, NewArray) else None for x in plan.results])
    if isinstance(out := plan.results[0], Operand):
        return Launch(_in_place(run, out.index), *facts)
    return Launch(run, *facts, by_address, resize if isinstance(problem, AttentionProblem) else None)


def _in_place(run: Run, slot: int) -> Run:
    def in_place(operands: Sequence[Any]) -> tuple[Any]:
        run(operands)
        return (operands[slot],)

    return in_place
