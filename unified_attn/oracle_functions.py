"""Mask and score functions for the oracle: the user's function runs on whole grids of indices, with NumPy's functions.

It shares with the tracer only `Symbol`, which passes an operator on by its name. Derivatives come from a step along the
imaginary axis, `f'(x) = Im f(x + ih) / h`, which is exact to rounding and needs no rule for any smooth function.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .functions.symbols import Captured, Symbol, interpreted

_Array = NDArray[Any]
_STEP = 1e-100


class _Grid(Symbol):
    def __init__(self, values: Any) -> None:
        self.values = np.asarray(values)


def _host(x: Any) -> _Array:
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        return np.asarray(x.double() if x.is_floating_point() else x)
    if hasattr(x, "get"):
        x = x.get()
    x = np.asarray(x.tolist() if "bfloat16" in str(x.dtype) else x)
    return x if x.dtype == bool else x.astype(np.int64 if x.dtype.kind in "iu" else np.float64)


def _cast(x: Any, *targets: Any, **options: Any) -> Any:
    for target in (*targets, options.get("dtype")):
        name = str(target.dtype if isinstance(target, np.ndarray) else target)
        if "bool" in name:
            return np.real(x) != 0
        if "int" in name:
            return np.nan_to_num(np.real(x)).clip(-(2**31), 2**31 - 1).astype(np.int64)
        if "float" in name or "complex" in name:
            return x * 1.0
    return x


def _clip(x: Any, min: Any = None, max: Any = None, a_min: Any = None, a_max: Any = None) -> Any:
    for bound, name in ((min, "maximum"), (a_min, "maximum"), (max, "minimum"), (a_max, "minimum")):
        x = x if bound is None else _FUNCTIONS[name](x, bound)
    return x


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return np.true_divide(x, y)
    return np.real(x) // np.real(y) if rounding_mode == "floor" else _cast(np.trunc(np.real(x / y)), np.asarray(x + y))


def _erf(x: Any) -> Any:
    value = np.vectorize(math.erf, otypes=[float])(np.real(x))
    return value + 2j / math.sqrt(math.pi) * np.exp(-(x.real**2)) * x.imag if np.iscomplexobj(x) else value


def _gelu(x: Any, approximate: str = "none") -> Any:
    inner = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if approximate == "tanh" else _erf(x / 2**0.5)
    return x * (1 + inner) / 2


def _power(x: Any, y: Any) -> Any:
    return np.power(x if np.ndim(y) == 0 and y in (1, 2, 3, 4) else x * 1.0, y)


def _rest(function: Any, quotient: Any) -> Callable[[Any, Any], Any]:
    return lambda x, y: x - quotient(np.real(x / y)) * y if np.iscomplexobj(x + y) else function(x, y)


def _numbers(function: Any) -> Callable[..., Any]:
    """As in Python, bools add up as integers."""
    return lambda *args: function(*(x * 1 if np.asarray(x).dtype == bool else x for x in args))


# What NumPy lacks, or means otherwise for complex numbers.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _numbers(getattr(np, name)) for name in ("add", "subtract", "negative")},
    "absolute": lambda x: x * np.sign(np.real(x) * 1),
    "minimum": lambda x, y: np.where(np.real(x) <= np.real(y), x, np.where(np.isnan(x), x, y)),
    "maximum": lambda x, y: np.where(np.real(x) >= np.real(y), x, np.where(np.isnan(x), x, y)),
    "clip": _clip,
    "clamp_min": _clip,
    "clamp_max": lambda x, max: _clip(x, None, max),
    "divide": _divide,
    "power": _power,
    "remainder": _rest(np.remainder, np.floor),
    "fmod": _rest(np.fmod, np.trunc),
    "where": lambda condition, input, other: np.where(np.real(condition), input, other),
    "masked_fill": lambda x, mask, value: np.where(mask, value, x),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "log1p": lambda x: np.log(1 + x),
    "sigmoid": lambda x: np.exp(-_FUNCTIONS["softplus"](-x)),
    "softplus": lambda x: np.where(np.real(x) > 0, x + np.log(1 + np.exp(-x)), np.log(1 + np.exp(x))),
    "log_sigmoid": lambda x: -_FUNCTIONS["softplus"](-x),
    "silu": lambda x, inplace=False: x * _FUNCTIONS["sigmoid"](x),
    "relu": lambda x, inplace=False: _FUNCTIONS["maximum"](0, x),
    "erf": _erf,
    "erfc": lambda x: 1 - _erf(x),
    "gelu": _gelu,
    "astype": _cast,
    "bool": lambda x: _cast(x, bool),
    "int": lambda x: _cast(x, int),
    "float": lambda x: _cast(x, float),
    "full_like": lambda x, fill_value, dtype=None, device=None: _cast(np.asarray(fill_value), dtype or np.asarray(x)),
    "zeros_like": lambda x, **options: _FUNCTIONS["full_like"](x, 0, **options),
    "ones_like": lambda x, **options: _FUNCTIONS["full_like"](x, 1, **options),
    "new_full": lambda x, size, fill_value, **options: _FUNCTIONS["full_like"](x, fill_value, **options),
    "new_zeros": lambda x, size, **options: _FUNCTIONS["full_like"](x, 0, **options),
    "new_ones": lambda x, size, **options: _FUNCTIONS["full_like"](x, 1, **options),
    "positive": lambda x: x,
}
_STEPWISE = (
    "less",
    "greater",
    "equal",
    "not_equal",
    "floor",
    "ceil",
    "trunc",
    "round",
    "rint",
    "sign",
    "is",
    "logical",
)
_NUMPY_NAMES = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "true_divide": "divide", "truediv": "divide"},
    **{"floordiv": "floor_divide", "mod": "remainder", "pow": "power", "neg": "negative", "clamp": "clip"},
    **{"abs": "absolute", "fabs": "absolute", "min": "minimum", "max": "maximum", "bitwise_not": "invert"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "lshift": "left_shift", "rshift": "right_shift"},
    **{"bitwise_left_shift": "left_shift", "bitwise_right_shift": "right_shift", "long": "int"},
    **dict.fromkeys(("to", "type", "type_as"), "astype"),
    **dict.fromkeys(("double", "half", "bfloat16"), "float"),
    **dict.fromkeys(("clone", "contiguous"), "positive"),
}


class _Run:
    """One call of a function. It notes each load, and adds the imaginary step to the one numbered `stepped`."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[_Array], stepped: int | None = None) -> None:
        self.loads: list[tuple[Any, tuple[_Array, ...]]] = []
        self._stepped = stepped
        with np.errstate(all="ignore"):
            self.result = np.asarray(self._values(interpreted(self, function, [_Grid(x) for x in inputs])))

    def _values(self, x: Any) -> Any:
        if isinstance(x, Captured):
            x = self.load(x.array, x.indices)
        elif not isinstance(x, Symbol | type | np.generic) and getattr(x, "ndim", None) == 0 and hasattr(x, "item"):
            x = self.load(x, ())
        return x.values if isinstance(x, _Grid) else x

    def call(self, name: str, args: Sequence[Any], options: dict[str, Any]) -> _Grid:
        name, args = _NUMPY_NAMES.get(name, name), [self._values(x) for x in args]
        if name.startswith(_STEPWISE):
            args = [np.real(x) for x in args]
            if name in ("floor", "ceil", "trunc", "round", "rint") and np.asarray(args[0]).dtype.kind != "f":
                return _Grid(args[0] * 1)
        function = _FUNCTIONS.get(name) or getattr(np, name)
        return _Grid(function(*args, **{key: self._values(x) for key, x in options.items()}))

    def load(self, array: Any, indices: tuple[Any, ...]) -> _Grid:
        pairs = zip([np.asarray(self._values(x)) for x in indices], array.shape, strict=True)
        within = tuple(np.where(x < 0, x + size, x).clip(0, size - 1) for x, size in pairs)
        values = _host(array)[within]
        self.loads.append((array, within))
        return _Grid(values + 1j * _STEP if len(self.loads) - 1 == self._stepped else values)

    def attribute(self, symbol: Any, name: str) -> Any:
        if isinstance(symbol, Captured):
            return getattr(symbol.array, name, "cpu")
        return "cpu" if name == "device" else np.real(symbol.values).dtype


def _indices(shape: tuple[int, ...], first_sequence: int) -> list[_Array]:
    """`b`, `h`, `i` and `j`, which broadcast against scores of `shape`."""
    b = first_sequence + np.arange(math.prod(shape[:-3])).reshape(*shape[:-3], 1, 1, 1)
    return [b, *np.indices(shape[-3:], sparse=True)]


def visible_under(mask: Any, shape: tuple[int, ...]) -> _Array:
    """For scores of `shape`. `mask` is an array, a function, or a `BlockMask` of ours or of PyTorch's."""
    if callable(mask):
        return _Run(mask, _indices(shape, 0)).result
    if hasattr(mask, "kv_num_blocks"):
        return _under_pytorchs(mask, shape)
    if hasattr(mask, "density"):
        dense = _host(mask.to_dense())
        return dense[0] if len(dense) == 1 else dense.reshape(*shape[:-3], *dense.shape[1:])
    return np.asarray(np.asarray(mask) != 0)


def _under_pytorchs(mask: Any, shape: tuple[int, ...]) -> _Array:
    b, h, i, j = _indices(shape, 0)

    def listed(lengths: Any, indices: Any) -> Any:
        indices = _host(indices).reshape((1,) * (4 - indices.ndim) + tuple(indices.shape))
        indices = np.where(np.arange(indices.shape[3]) < _host(lengths)[..., None], indices, -1)
        rows = indices[b % indices.shape[0], h % indices.shape[1], i // mask.BLOCK_SIZE[0]]
        return (rows == (j // mask.BLOCK_SIZE[1])[..., None]).any(-1)

    visible = listed(mask.kv_num_blocks, mask.kv_indices) & visible_under(mask.mask_mod, shape)
    return visible if mask.full_kv_indices is None else visible | listed(mask.full_kv_num_blocks, mask.full_kv_indices)


class ModifiedScores:
    """`logits = score_mod(scores, b, h, i, j)`, and the gradients that flow back through it."""

    def __init__(self, score_mod: Callable[..., Any], scores: _Array, first_sequence: int) -> None:
        self._function, self._scores, self._indices = score_mod, scores, _indices(scores.shape, first_sequence)
        run = _Run(score_mod, [scores, *self._indices])
        self.logits, self._loads = np.broadcast_to(run.result * 1.0, scores.shape), run.loads

    def dscores(self, dlogits: _Array) -> _Array:
        return self._chained(dlogits, _Run(self._function, [self._scores + 1j * _STEP, *self._indices]))

    def slopes(self) -> tuple[_Array, _Array]:
        """The first and second derivative by the score. The second is a difference, good to about 1e-10."""

        def slope(shift: float) -> _Array:
            return np.imag(_Run(self._function, [self._scores + shift + 1j * _STEP, *self._indices]).result) / _STEP

        with np.errstate(all="ignore"):
            return slope(0), (slope(2**-20) - slope(-(2**-20))) * 2**19

    def dcaptured(self, dlogits: _Array) -> tuple[_Array | None, ...]:
        """For each array, in the order of their first use."""
        gradients: dict[int, _Array | None] = {}
        for number, (array, within) in enumerate(self._loads):
            total = gradients.setdefault(id(array), np.zeros(array.shape) if _host(array).dtype == np.float64 else None)
            if total is not None:
                terms = self._chained(dlogits, _Run(self._function, [self._scores, *self._indices], number))
                places = tuple(np.broadcast_to(x, terms.shape) for x in within)
                np.add.at(total, places, terms if within else terms.sum())
        return tuple(gradients.values())

    @staticmethod
    def _chained(dlogits: _Array, run: _Run) -> _Array:
        with np.errstate(all="ignore"):
            return np.where(dlogits != 0, dlogits * (np.imag(run.result) / _STEP), 0)
