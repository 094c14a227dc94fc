"""Runs a user's function once on symbols, and returns what it did. Dynamo traces this module."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import library_of
from ..expressions import MAX_AXES, MAX_CAPTURED, MAX_NUMBERS
from .symbols import Captured, Symbol, interpreted
from .tape import OWN_BACKWARD, Tape, kind_of
from .vocabulary import FUNCTIONS, WITH_OPTIONS

_DTYPES = {"bool": "bool", "int": "int32", "float": "float32"}
_MLX_REFUSALS = ("Cannot index mlx array", "Cannot perform")  # how its ValueErrors about a symbol start


class Trace(NamedTuple):
    structure: str  # for `structures.parse`
    integers: tuple[int, ...]
    reals: tuple[float, ...]
    arrays: tuple[Any, ...]  # in the order of their first use


class _Tracer(Tape):
    def __init__(self, like: Any) -> None:
        super().__init__()
        self._like = like
        self._follows_derivatives: Callable[[], bool] | None = None

    def call(self, name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if self._follows_derivatives is not None and not self._follows_derivatives():
            raise TypeError(OWN_BACKWARD)
        function = FUNCTIONS.get(name)
        if function is not None:
            args = [self.operand(x) for x in args]
        elif name in ("min", "max") and len(args) == 2 and not isinstance(args[1], int):  # `torch.max(x, y)`
            return self.call(f"{name}imum", args, options)
        elif name in WITH_OPTIONS:
            function = WITH_OPTIONS[name]
        else:
            raise TypeError(f"{name} cannot be traced: it is not among the element-wise functions that we know")
        try:
            return function(self, *args, **options)
        except TypeError as error:
            if "argument" not in str(error):
                raise
            raise TypeError(f"{name} cannot be traced with {len(args)} arguments and {sorted(options)}") from error

    def attribute(self, symbol: Symbol, name: str) -> Any:
        """PyTorch's, if the call or the array is, so that PyTorch's own functions take them."""
        if isinstance(symbol, Captured):
            return getattr(symbol.array, name, "cpu")
        is_torch = self._like is not None and library_of(self._like).name == "torch"
        if name == "device":
            return self._like.device if is_torch else "cpu"
        if not is_torch:
            return np.dtype(_DTYPES[kind_of(symbol)])
        import torch

        return getattr(torch, _DTYPES[kind_of(symbol)])

    def run(self, name: str, function: Callable[..., Any], first_input: int) -> Any:
        inputs = self.inputs()[first_input:]
        try:
            # Dynamo cannot resume within a `try`: it traces all of this, or runs this frame and tries each one below.
            torch = sys.modules.get("torch")
            if torch is None:
                result = interpreted(self, function, inputs)
            elif torch.compiler.is_dynamo_compiling():
                from .dynamo import interpreted_on_tensors

                result = interpreted_on_tensors(self, function, inputs, self.attribute(inputs[0], "device"))
            else:
                from ..torch_private import call_unseen_by_dynamo, is_forward_mode_enabled

                if inputs[0].kind == "float" and is_forward_mode_enabled():  # it is off within a Function's forward
                    self._follows_derivatives = is_forward_mode_enabled
                result = call_unseen_by_dynamo(interpreted, self, function, inputs)
        except ValueError as error:
            if str(error).startswith(_MLX_REFUSALS):
                raise TypeError(f"{name} uses an MLX array, which cannot be traced: use ua.capture(array)") from error
            raise
        if result is None or isinstance(result, (tuple, list)):
            raise TypeError(f"{name} must return one value, got {type(result).__name__}")
        return self.operand(result)

    def trace(self, result: Any, kind: str) -> Trace:
        node = self.cast(result, kind).node
        structure = ";".join([*self.lines, f"{node}"])
        return Trace(structure, tuple(self.integers), tuple(self.reals), tuple(self.arrays))


def trace_mask(keep: Callable[..., Any], like: Any = None) -> Trace:
    """Of `keep(b, h, i, j)`. `like` is an array of the call, if there is one."""
    tracer = _Tracer(like)
    result = tracer.run("the mask function", keep, 1)
    if kind_of(result) != "bool":
        raise TypeError(f"the mask function must return a bool, got {kind_of(result)}: compare it, or use score_mod")
    return tracer.trace(result, "bool")


def trace_score_mod(score_mod: Any, like: Any = None) -> Trace:
    if not callable(score_mod):
        raise TypeError(f"score_mod must be a function of (score, b, h, i, j), got {type(score_mod).__name__}")
    tracer = _Tracer(like)
    result = tracer.run("score_mod", score_mod, 0)
    if kind_of(result) == "bool":
        raise TypeError("score_mod must return a number, got a bool: pass what hides keys as mask")
    trace = tracer.trace(result, "float")
    if len(trace.arrays) > MAX_CAPTURED:
        raise TypeError(f"score_mod may read at most {MAX_CAPTURED} arrays, got {len(trace.arrays)}: stack some")
    if len(trace.integers) + len(trace.reals) > MAX_NUMBERS:
        raise TypeError(f"score_mod may hold at most {MAX_NUMBERS} Python numbers, got more: capture them in an array")
    for array in trace.arrays:
        if array.ndim > MAX_AXES:
            raise TypeError(f"an array that score_mod reads may have at most {MAX_AXES} axes, got {array.ndim}")
    return trace
