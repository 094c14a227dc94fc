"""`plan`: what a call would do, without doing it."""

from collections.abc import Callable
from typing import Any

from .dispatch import Inspect, Prepared


class Plan:
    """A call whose kernels are chosen and compiled."""

    def __init__(self, op: Callable[..., Any], options: dict[str, Any], prepared: Prepared) -> None:
        self._op = op
        self._options = options
        self.backend = prepared.backend
        self.kernel = prepared.launch.kernel
        self.workspace_bytes = prepared.launch.workspace_bytes
        self.accumulator = prepared.launch.accumulator
        self.deterministic = prepared.launch.deterministic

    def __call__(self, *arrays: Any) -> Any:
        return self._op(*arrays, backend=self.backend, **self._options)


def plan(op: Callable[..., Any], *args: Any, **options: Any) -> Plan:
    """Prepare `op(*args, **options)` without running it."""
    inspect = Inspect(options.pop("backend", None))
    try:
        op(*args, backend=inspect, **options)
    except Inspect:
        return Plan(op, options, inspect.prepared)
    raise TypeError(f"op must be one of unified_attn's operations, got {op!r}")
