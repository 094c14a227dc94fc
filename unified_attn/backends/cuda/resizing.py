"""Attention at a length not seen before, without running the planner.

The planner runs once on traced lengths and strides (`tracing.py`). For others that take the same branches, a replay of
its arithmetic gives the new sizes, and the same executor runs them. Any that do not get a recording of their own.
"""

from collections.abc import Callable, Iterator
from typing import Any

from ...arrays import Library
from ...problems import AttentionOperands, AttentionProblem, Spec
from .device import Device
from .executor import Loaded, load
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
        self._replays: tuple[Callable[..., Loaded | None], ...] = ()

    def loaded(self, problem: AttentionProblem) -> Loaded:
        """As a plain tuple."""
        specs, integers = problem.operands, [problem.q_len, problem.kv_len]
        for slot in self._strided:
            integers += specs[slot].strides
        for slot in self._shaped:
            integers += specs[slot].shape
        replays = self._replays
        for replay in replays:
            if loaded := replay(*integers):
                break
        else:
            replay = self._record(problem, integers)
            loaded = replay(*integers)
        if not replays or replay is not replays[0]:
            self._replays = (replay, *[x for x in replays if x is not replay])[:_MOST_RECORDINGS]
        assert loaded
        return loaded

    def _record(self, problem: AttentionProblem, integers: list[int]) -> Callable[..., Loaded | None]:
        trace = Trace(integers)
        plan = plan_for(self._with(iter(trace.inputs), problem), self._device)
        return trace.replay_of(load(plan, self._library, self._device.arch))

    def _with(self, integers: Iterator[Any], problem: AttentionProblem) -> AttentionProblem:
        """`problem` with other `integers`, which are in the order of `loaded`."""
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
