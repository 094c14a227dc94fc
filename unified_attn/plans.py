"""`plan`: what a call would do, without doing it."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from . import api, bindings
from .arrays import NUMPY, library_of
from .backends import NAMES
from .dispatch import Prepared
from .dtypes import numpy_dtype
from .ops.operands import host_array
from .ops.quantized import Quantized
from .problems import Shape

# Of these only the shape is planned: any kind of list, number or array becomes the same operand.
_ANY_KIND = ("positions", "cu_seqlens_q", "cu_seqlens_k", "dloss")
_BY_POSITION = ("axis", "format", "group_size")


class _Outline(NamedTuple):
    """What an argument must keep for a plan to describe the call. Strides and values are free."""

    library: str  # not the adapter itself, which a copy of the plan would not share
    backends: tuple[str, ...]
    dtype: str
    shape: Shape

    @classmethod
    def of(cls, name: str, x: Any) -> "_Outline":
        if name in ("outs", "lses") and isinstance(x, list | tuple) and x:
            part = cls.of(name, x[0])
            return part._replace(shape=(len(x), *part.shape))
        if isinstance(x, Quantized):
            return cls.of(name, x.data)._replace(dtype=x.format, shape=x.shape)
        library = library_of(x)
        if library is NUMPY and getattr(x, "dtype", None) != numpy_dtype("float8_e4m3fn"):
            x = np.asarray(host_array(name, x), None if hasattr(x, "dtype") else np.float64)
        library.plain(name, x)
        spec = library.spec(x)
        if name in _ANY_KIND:
            return cls("", NAMES, "", spec.shape)
        return cls(str(library), library.backends, spec.dtype, spec.shape)


def prepared(op: Callable[..., Any], /, *args: Any, **options: Any) -> Prepared:
    """The problem and the launch of `op(*args, **options)`."""
    if not isinstance(op, FunctionType) or op not in api.DESCRIPTIONS:
        raise TypeError(f"op must be one of unified_attn's ops or backward passes, got {op!r}")
    return bindings.prepare(*api.DESCRIPTIONS[op](*args, **options)[:4])


class Plan:
    """A call whose kernels are chosen and compiled. Calling it runs the op on other arrays like the planned ones."""

    def __init__(
        self, op: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], any_library: bool = False
    ) -> None:
        found = prepared(op, *args, **options)
        options.pop("backend", None)
        describe, launch = api.DESCRIPTIONS[op], found.launch
        self.backend = found.backend
        self.kernel = launch.kernel
        self.workspace_bytes = launch.workspace_bytes
        self.accumulator = launch.accumulator
        self.deterministic = launch.deterministic
        self._op, self._options, self._any_library = op, options, any_library
        names = describe.__code__.co_varnames[: describe.__code__.co_argcount]
        required = names[: len(names) - len(describe.__defaults__ or ())]
        args += tuple(options.pop(name) for name in required[len(args) :])
        # These, and a last argument that is absent, are options that happened to be given by position.
        arrays = len([name for name in names[: len(args)] if name not in _BY_POSITION])
        arrays -= args[arrays - 1] is None
        self._outlines = {name: _Outline.of(name, x) for name, x in zip(names, args[:arrays], strict=False)}
        self._trailing = args[arrays:]

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"Plan({self._op.__name__}, {shown})"

    def __call__(self, *arrays: Any) -> Any:
        if self._trailing and arrays and arrays[-1] is self._trailing[0]:
            arrays = arrays[:-1]
        if len(arrays) != len(self._outlines):
            raise TypeError(f"the plan takes {len(self._outlines)} arrays, got {len(arrays)}")
        for (name, planned), x in zip(self._outlines.items(), arrays, strict=True):
            if (given := _Outline.of(name, x)) != planned:
                self._check(name, planned, given)
        op, operands, options, _, deliver = api.DESCRIPTIONS[self._op](*arrays, *self._trailing, **self._options)
        return deliver(bindings.apply(op, operands, options, self.backend))

    def _check(self, name: str, planned: _Outline, given: _Outline) -> None:
        if self._any_library and self.backend not in given.backends:
            raise TypeError(f"{name} must be an array for the plan's backend, {self.backend}, got {given.library}")
        if not self._any_library and given.library != planned.library:
            raise TypeError(f"{name} must be {planned.library}, as planned, got {given.library}")
        if given.dtype != planned.dtype:
            raise TypeError(f"{name} must have the planned dtype, {planned.dtype}, got {given.dtype}")
        if given.shape != planned.shape:
            raise ValueError(f"{name} must have the planned shape, {planned.shape}, got {given.shape}")


def plan(op: Callable[..., Any], *args: Any, **options: Any) -> Plan:
    """Prepare `op(*args, **options)` without running it. A call that cannot be served raises here what it would."""
    return Plan(op, args, options)
