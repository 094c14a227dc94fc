"""`plan`: what a call would do, without doing it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .arrays import NUMPY, Library, library_of
from .dispatch import Inspect
from .ops.weights import attention_weights
from .problems import Shape


class _Outline(NamedTuple):
    """What an argument must keep for a plan to describe the call. Strides and values are free."""

    library: Library
    dtype: str
    shape: Shape

    @classmethod
    def of(cls, x: Any) -> "_Outline":
        if isinstance(x, list | tuple) and x and hasattr(x[0], "dtype"):  # the parts of `merge_attention`
            part = cls.of(x[0])
            return part._replace(shape=(len(x), *part.shape))
        library = library_of(x)
        spec = library.spec(np.asarray(x) if library is NUMPY else x)
        return cls(library, spec.dtype, spec.shape)


class Plan:
    """A call whose kernels are chosen and compiled. Calling it runs the op on other arrays like the planned ones."""

    def __init__(
        self, op: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], any_library: bool = False
    ) -> None:
        inspect = Inspect(options.pop("backend", None))
        if not getattr(op, "__module__", "").startswith(f"{__package__}.ops.") or op is attention_weights:
            raise TypeError(f"op must be one of unified_attn's ops or backward passes, got {op!r}")
        try:
            op(*args, backend=inspect, **options)
        except Inspect:
            inspect.__traceback__ = None  # its frames hold the arrays
        launch = inspect.prepared.launch
        self.backend = inspect.prepared.backend
        self.kernel = launch.kernel
        self.workspace_bytes = launch.workspace_bytes
        self.accumulator = launch.accumulator
        self.deterministic = launch.deterministic
        self._op, self._options, self._any_library = op, options, any_library
        # A trailing number, such as softmax's axis, is an option that happened to be given by position.
        arrays = len(args) - any(type(x) is int or x is None for x in args[-1:])
        self._outlines, self._trailing = [_Outline.of(x) for x in args[:arrays]], args[arrays:]

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"Plan({self._op.__name__}, {shown})"

    def __call__(self, *arrays: Any) -> Any:
        if self._trailing and arrays and arrays[-1] is self._trailing[0]:
            arrays = arrays[:-1]
        if len(arrays) != len(self._outlines):
            raise TypeError(f"the plan takes {len(self._outlines)} arrays, got {len(arrays)}")
        for position, (planned, x) in enumerate(zip(self._outlines, arrays, strict=True)):
            if (given := _Outline.of(x)) != planned:
                self._check(self._op.__code__.co_varnames[position], planned, given)
        return self._op(*arrays, *self._trailing, backend=self.backend, **self._options)

    def _check(self, name: str, planned: _Outline, given: _Outline) -> None:
        if self._any_library and self.backend not in given.library.backends:
            raise TypeError(f"{name} must be an array for the plan's backend, {self.backend}, got {given.library}")
        if not self._any_library and given.library is not planned.library:
            raise TypeError(f"{name} must be {planned.library}, as planned, got {given.library}")
        if given.dtype != planned.dtype:
            raise TypeError(f"{name} must have the planned dtype, {planned.dtype}, got {given.dtype}")
        if given.shape != planned.shape:
            raise ValueError(f"{name} must have the planned shape, {planned.shape}, got {given.shape}")


def plan(op: Callable[..., Any], *args: Any, **options: Any) -> Plan:
    """Prepare `op(*args, **options)` without running it. A call that cannot be served raises here what it would."""
    return Plan(op, args, options)
