"""The functions that can be traced, by their names in Python, NumPy and PyTorch, as operations of a graph.

Each takes the tape, and then `Traced`s or Python numbers. Dynamo traces this module.
"""

import math
from collections.abc import Callable
from typing import Any

from .tape import Tape, Traced, kind_of, kind_of_dtype

Function = Callable[..., Traced]


def _arithmetic(op: str, least: str = "int") -> Function:
    def function(tape: Tape, x: Any, y: Any) -> Traced:
        args = tape.alike(least, x, y)
        return tape.record(op, args[0].kind, args)

    return function


def _comparison(op: str, swapped: bool = False) -> Function:
    return lambda tape, x, y: tape.record(op, "bool", tape.alike("int", y, x) if swapped else tape.alike("int", x, y))


def _bitwise(op: str, least: str = "bool") -> Function:
    def function(tape: Tape, *operands: Any) -> Traced:
        args = tape.alike(least, *operands)
        if args[0].kind == "float":
            raise TypeError("&, |, ^, ~, << and >> take bools and integers, got a float: put comparisons in brackets")
        return tape.record(op, args[0].kind, args)

    return function


def _logical(op: str) -> Function:
    return lambda tape, *operands: tape.record(op, "bool", [tape.cast(x, "bool") for x in operands])


def _unary(op: str, least: str = "float") -> Function:
    def function(tape: Tape, x: Any) -> Traced:
        args = tape.alike(least, x)
        return tape.record(op, args[0].kind, args)

    return function


def _extreme(op: str, of_bools: str) -> Function:
    def function(tape: Tape, x: Any, y: Any) -> Traced:
        args = tape.alike("bool", x, y)
        return tape.record(of_bools if args[0].kind == "bool" else op, args[0].kind, args)

    return function


def _of_floats(function: Function) -> Function:
    return lambda tape, x, **options: function(tape, tape.cast(x, "float"), **options)


def _rounding(function: Function) -> Function:
    return lambda tape, x: function(tape, x) if kind_of(x) == "float" else tape.cast(x, "int")


_exp, _log, _log2, _sqrt, _tanh, _floor = map(_unary, ("exp", "log", "log2", "sqrt", "tanh", "floor"))
_sin, _cos, _sigmoid = map(_unary, ("sin", "cos", "sigmoid"))
_minimum, _maximum, _quotient = _extreme("min", "and"), _extreme("max", "or"), _arithmetic("div", "float")


def _where(tape: Tape, condition: Any, input: Any, other: Any) -> Traced:
    args = tape.alike("bool", tape.operand(input), tape.operand(other))
    return tape.record("where", args[0].kind, (tape.cast(tape.operand(condition), "bool"), *args))


def _floor_divide(tape: Tape, x: Any, y: Any) -> Traced:
    x, y = tape.alike("int", x, y)
    return tape.record("floordiv", "int", (x, y)) if x.kind == "int" else _floor(tape, x / y)


def _remainder(tape: Tape, x: Any, y: Any) -> Traced:
    x, y = tape.alike("int", x, y)
    return tape.record("mod", "int", (x, y)) if x.kind == "int" else x - _floor(tape, x / y) * y


def _trunc(tape: Tape, x: Any) -> Traced:
    return _where(tape, x < 0, -_floor(tape, -x), _floor(tape, x))


def _round(tape: Tape, x: Any) -> Traced:
    """A half goes to the even neighbour."""
    below = _floor(tape, x)
    rest = x - below
    return below + ((rest > 0.5) | ((rest == 0.5) & (below % 2 == 1)))


def _fmod(tape: Tape, x: Any, y: Any) -> Traced:
    x, y = tape.alike("int", x, y)
    if x.kind == "int":
        rest = x % y
        return _where(tape, (rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)
    return x - _trunc(tape, x / y) * y


def _divide(tape: Tape, x: Any, y: Any, rounding_mode: str | None = None) -> Traced:
    if rounding_mode is None:
        return _quotient(tape, x, y)
    if rounding_mode == "floor":
        return _floor_divide(tape, x, y)
    if rounding_mode != "trunc":
        raise TypeError(f"rounding_mode must be None, 'floor' or 'trunc', got {rounding_mode!r}")
    x, y = tape.alike("int", x, y)
    return (x - _fmod(tape, x, y)) // y if x.kind == "int" else _trunc(tape, x / y)


def _power(tape: Tape, x: Any, y: Any) -> Traced:
    """A small whole exponent is part of the structure, as products. Any other power is a float."""
    if isinstance(y, Traced) or y not in (1, 2, 3, 4):
        return tape.record("pow", "float", tape.alike("float", x, y))
    product = x = tape.alike("float" if isinstance(y, float) else "int", x)[0]
    for _ in range(int(y) - 1):
        product = product * x
    return product


def _clip(tape: Tape, x: Any, min: Any = None, max: Any = None, a_min: Any = None, a_max: Any = None) -> Traced:
    for bound, limit in ((min, _maximum), (a_min, _maximum), (max, _minimum), (a_max, _minimum)):
        if bound is not None:
            x = limit(tape, x, tape.operand(bound))
    return tape.cast(x, kind_of(x))


# Of log(erfc(z) / t) + z^2 in t = 1 / (1 + z / 2), highest power first: a least-squares fit for z in [0, 6].
_ERFC = (
    *(-0.1551022001, 1.0411499354, -2.9358685877, 4.3952499742, -3.6177134195, 1.6342936458),
    *(-0.6526580523, 0.1907549052, 0.3654677199, 0.9998738275, -1.2654477500),
)


def _erfc(tape: Tape, x: Any) -> Traced:
    z = _minimum(tape, _where(tape, x < 0, -x, x), 30.0)  # unlike `abs`, this has a slope at 0
    t = 1 / (1 + z / 2)
    total: Any = _ERFC[0]
    for coefficient in _ERFC[1:]:
        total = total * t + coefficient
    tail = t * _exp(tape, total - z * z)
    return _where(tape, x < 0, 2 - tail, tail)


def _gelu(tape: Tape, x: Any, approximate: str = "none") -> Traced:
    if approximate == "tanh":
        return x / 2 * (1 + _tanh(tape, math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x / 2 * _erfc(tape, x * -math.sqrt(0.5))


def _softplus(tape: Tape, x: Any) -> Traced:
    return _where(tape, x > 0, x + _log(tape, 1 + _exp(tape, -x)), _log(tape, 1 + _exp(tape, x)))


def _relu(tape: Tape, x: Any, inplace: bool = False) -> Traced:
    return _maximum(tape, 0, x)


def _silu(tape: Tape, x: Any, inplace: bool = False) -> Traced:
    return x * _sigmoid(tape, x)


def _kind_named(dtype: Any) -> str | None:
    """Of a dtype or of an array's. None for a device."""
    if isinstance(dtype, Traced):
        return dtype.kind
    if not isinstance(dtype, type) and hasattr(dtype, "shape") and hasattr(dtype, "dtype"):
        dtype = dtype.dtype
    return kind_of_dtype(dtype.__name__ if isinstance(dtype, type) else str(dtype).split(".")[-1])


def _astype(tape: Tape, x: Any, dtype: Any) -> Traced:
    kind = _kind_named(dtype)
    if kind is None:
        raise TypeError(f"a traced value can be cast to bool, an integer or a float, got {dtype!r}")
    return tape.cast(tape.operand(x), kind)


def _to(tape: Tape, x: Any, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False) -> Traced:
    for target in (*targets, dtype):
        if not (target is None or isinstance(target, (str, int)) or hasattr(target, "index")):  # as a device has
            return _astype(tape, x, target)
    x = tape.operand(x)
    return tape.cast(x, kind_of(x))


def _full_like(tape: Tape, x: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> Traced:
    return _astype(tape, fill_value, tape.operand(x) if dtype is None else dtype)


def _new_full(tape: Tape, x: Any, size: Any, fill_value: Any, **options: Any) -> Traced:
    if not isinstance(size, (tuple, list)) or len(size):
        raise TypeError(f"a traced function makes only arrays of shape (), got {size!r}")
    return _full_like(tape, x, fill_value, **options)


def _cast_to(kind: str) -> Function:
    return lambda tape, x: tape.cast(x, kind)


def _by_name(table: dict[str, Function]) -> dict[str, Function]:
    return {name: function for names, function in table.items() for name in names.split()}


# These get their arguments as the user gave them.
WITH_OPTIONS = _by_name(
    {
        "astype type type_as": _astype,
        "to": _to,
        "full_like": _full_like,
        "zeros_like": lambda tape, x, **options: _full_like(tape, x, 0, **options),
        "ones_like": lambda tape, x, **options: _full_like(tape, x, 1, **options),
        "new_full": _new_full,
        "new_zeros": lambda tape, x, size, **options: _new_full(tape, x, size, 0, **options),
        "new_ones": lambda tape, x, size, **options: _new_full(tape, x, size, 1, **options),
        "clip clamp": lambda tape, x, *bounds, **options: _clip(tape, tape.operand(x), *bounds, **options),
    }
)
# The positional arguments of these go through `Tape.operand`.
FUNCTIONS = _by_name(
    {
        "add": _arithmetic("add"),
        "subtract sub": _arithmetic("sub"),
        "multiply mul": _arithmetic("mul"),
        "divide div true_divide truediv": _divide,
        "floor_divide floordiv": _floor_divide,
        "remainder mod": _remainder,
        "fmod": _fmod,
        "power pow": _power,
        "negative neg": _unary("neg", "int"),
        "absolute abs fabs": _unary("abs", "int"),
        "positive clone contiguous": lambda tape, x: tape.cast(x, kind_of(x)),
        "square": lambda tape, x: _power(tape, x, 2),
        "sign": lambda tape, x: tape.cast((x > 0) - (x < 0), "float" if x.kind == "float" else "int"),
        "minimum": _minimum,
        "maximum": _maximum,
        "clamp_min": lambda tape, x, min: _clip(tape, x, min),
        "clamp_max": lambda tape, x, max: _clip(tape, x, None, max),
        "where": _where,
        "masked_fill": lambda tape, x, mask, value: _where(tape, mask, value, x),
        "less lt": _comparison("lt"),
        "less_equal le": _comparison("le"),
        "greater gt": _comparison("lt", swapped=True),
        "greater_equal ge": _comparison("le", swapped=True),
        "equal eq": _comparison("eq"),
        "not_equal ne": _comparison("ne"),
        "bitwise_and and": _bitwise("and"),
        "bitwise_or or": _bitwise("or"),
        "bitwise_xor xor": _bitwise("xor"),
        "invert bitwise_not": _bitwise("not"),
        "left_shift bitwise_left_shift lshift": _bitwise("shl", "int"),
        "right_shift bitwise_right_shift rshift": _bitwise("shr", "int"),
        "logical_and": _logical("and"),
        "logical_or": _logical("or"),
        "logical_xor": _logical("xor"),
        "logical_not": _logical("not"),
        "isnan": lambda tape, x: x != x,
        "isinf": lambda tape, x: abs(x) == math.inf,
        "isfinite": lambda tape, x: abs(x) < math.inf,
        "floor": _rounding(_floor),
        "ceil": _rounding(lambda tape, x: -_floor(tape, -x)),
        "trunc": _rounding(_trunc),
        "round rint": _rounding(_round),
        "exp": _exp,
        "exp2": _unary("exp2"),
        "expm1": lambda tape, x: _exp(tape, x) - 1,
        "log": _log,
        "log2": _log2,
        "log10": lambda tape, x: _log2(tape, x) * math.log10(2),
        "log1p": _of_floats(lambda tape, x: _log(tape, 1 + x)),
        "sqrt": _sqrt,
        "rsqrt": lambda tape, x: 1 / _sqrt(tape, x),
        "reciprocal": lambda tape, x: _quotient(tape, 1, x),
        "sin": _sin,
        "cos": _cos,
        "tan": lambda tape, x: _sin(tape, x) / _cos(tape, x),
        "sinh": _of_floats(lambda tape, x: (_exp(tape, x) - _exp(tape, -x)) / 2),
        "cosh": _of_floats(lambda tape, x: (_exp(tape, x) + _exp(tape, -x)) / 2),
        "tanh": _tanh,
        "sigmoid": _sigmoid,
        "erf": _of_floats(lambda tape, x: 1 - _erfc(tape, x)),
        "erfc": _of_floats(_erfc),
        "relu": _relu,
        "gelu": _of_floats(_gelu),
        "silu": _of_floats(_silu),
        "softplus": _of_floats(_softplus),
        "log_sigmoid": _of_floats(lambda tape, x: -_softplus(tape, -x)),
        "bool": _cast_to("bool"),
        "int long": _cast_to("int"),
        "float double half bfloat16": _cast_to("float"),
    }
)
