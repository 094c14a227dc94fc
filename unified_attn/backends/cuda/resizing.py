"""Attention at a length not seen before, without running the planner.

The planner runs once on traced lengths and strides (`tracing.py`). For others that take the same branches, a replay of
its arithmetic gives the new sizes, and the same executor runs them. Any that do not get a recording of their own.
"""

from collections.abc import Callable, Iterator
from typing import Any

from ...arrays import Library
from ...problems import AttentionOperands, AttentionProblem, Spec
from ..base import Allocators
from .device import Device
from .executor import Executor, Sizes, Start
from .planning import plan_for
from .tracing import Trace

_MOST_RECORDINGS = 128  # of some 20 KB each
_BY_QUERY, _BY_KEY = ("q", "dout", "out", "lse", "dlse"), ("k", "v")
_BY_SCORE = ("mask", "bias")  # which may be broadcast along any axis
_DENSE = ("lse", "dlse")


class Recordings:
    """For problems that differ from `first` only in their lengths, and the shapes and strides that go with those."""

    def __init__(self, first: AttentionProblem, library: Library, device: Device) -> None:
        self._library, self._device = library, device
        present = [(slot, name) for slot, name in enumerate(AttentionOperands._fields) if first.operands[slot]]
        self._strided = [
            slot for slot, name in present if name in _BY_QUERY + _BY_KEY + _BY_SCORE if name not in _DENSE
        ]
        self._shaped = [slot for slot, name in present if name in _BY_SCORE]
        # The latest to be used comes first. The tuple is replaced whole, so threads need no lock.
        self._recordings: tuple[tuple[Callable[..., Sizes | None], Executor], ...] = ()

    def start_for(self, problem: AttentionProblem, allocators: Allocators) -> Start:
        specs, integers = problem.operands, [problem.q_len, problem.kv_len]
        for slot in self._strided:
            integers += specs[slot].strides
        for slot in self._shaped:
            integers += specs[slot].shape
        recordings = self._recordings
        for recording in recordings:
            if sizes := recording[0](*integers):
                break
        else:
            recording = self._record(problem, integers)
            sizes = recording[0](*integers)
        if not recordings or recording is not recordings[0]:
            self._recordings = (recording, *[x for x in recordings if x is not recording])[:_MOST_RECORDINGS]
        assert sizes
        return recording[1].start_for(sizes, allocators)

    def _record(self, problem: AttentionProblem, integers: list[int]) -> tuple[Callable[..., Sizes | None], Executor]:
        trace = Trace(integers)
        plan = plan_for(self._with(iter(trace.inputs), problem), self._device)
        executor, sizes = Executor.load(plan, self._library, self._device.arch)
        return trace.replay_of(sizes), executor

    def _with(self, integers: Iterator[Any], problem: AttentionProblem) -> AttentionProblem:
        """`problem` with other `integers`, which are in the order of `start_for`."""
        q_len, kv_len = next(integers), next(integers)
        specs: list[Any] = list(problem.operands)
        for slot, name in enumerate(AttentionOperands._fields):
            if (spec := specs[slot]) and name in _BY_QUERY + _BY_KEY:
                shape = (*spec.shape[:2], kv_len if name in _BY_KEY else q_len, *spec.shape[3:])
                specs[slot] = Spec(shape, spec.dtype, None, spec.aligned)
        for field, slots in (("strides", self._strided), ("shape", self._shaped)):
            for slot in slots:
                specs[slot] = specs[slot]._replace(**{field: tuple(next(integers) for _ in specs[slot].shape)})
        return problem.with_lengths(AttentionOperands(*specs), q_len, kv_len)
