"""Checks of a call's operands, which also record how each one becomes canonical."""

import math
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import NUMPY, Library, library_of
from ..dispatch import Form, Results, Step
from ..dtypes import FLOATS, is_integer, numpy_dtype
from ..errors import UnsupportedError
from ..problems import Problem, Shape, Spec


class Operands:
    """The operands of the call being analysed. Steps must serve every later call of the same signature too."""

    def __init__(self, library: Library, given: Any) -> None:
        self.library = library
        self.given = given
        self._steps: list[tuple[int, Step]] = []

    def form(
        self,
        problem: Callable[[Any], Problem],
        finish: Callable[[Results, Sequence[Any], Any], Results],
        trivial: Callable[[Any], Results] | None = None,
        check: Callable[[Sequence[Any]], None] | None = None,
        only_views: bool = False,
    ) -> Form:
        form = Form(type(self.given), tuple(self._steps), problem, finish, trivial, check, only_views)
        self.given = None  # steps may refer to this object, and a cached plan must keep no array alive
        return form

    def has(self, name: str) -> bool:
        return getattr(self.given, name) is not None

    def then(self, name: str, *steps: Step | None) -> None:
        slot = self.given._fields.index(name)
        self._steps += [(slot, step) for step in steps if step]

    def shape(self, name: str) -> Shape:
        value = getattr(self.given, name)
        source = library_of(value)
        source.plain(name, value)
        return host_array(name, value).shape if source is NUMPY else tuple(value.shape)

    def current(self, name: str) -> Any:
        """The operand after the steps recorded so far."""
        slot = self.given._fields.index(name)
        value = self.given[slot]
        for _, step in (entry for entry in self._steps if entry[0] == slot):
            value = step(value)
        return value

    def array(self, name: str, label: str | None = None) -> Spec:
        """A float array of the call's own library and device. `label` is its name in messages."""
        value, label = getattr(self.given, name), label or name
        if library_of(value) is not self.library:
            raise TypeError(f"{label} must be {self.library}, like the other arrays, got {_kind(value)}")
        if self.library is NUMPY and type(value) is not np.ndarray:
            dtype = None if isinstance(value, np.ndarray | np.generic) else np.float64
            value = np.asarray(host_array(label, value), dtype)
            self.then(name, lambda x: np.asarray(x, dtype))
        self.then(name, self.library.plain(label, value))
        spec = self.library.spec(value)
        if spec.dtype not in FLOATS:
            raise TypeError(f"{label} must have dtype float16, bfloat16, float32 or float64, got {spec.dtype}")
        return spec

    def stored(self, name: str, label: str) -> Spec:
        """An array of the call's own library and device, of any dtype."""
        value = getattr(self.given, name)
        if library_of(value) is not self.library or not hasattr(value, "dtype"):
            raise TypeError(f"{label} must be {self.library}, like the other arrays, got {_kind(value)}")
        self.then(name, self.library.plain(label, value))
        return self.library.spec(value)

    def array_like(self, name: str, shape: Shape, dtype: str, like: str) -> Spec:
        spec = self.array(name)
        if spec.dtype != dtype:
            raise TypeError(f"{name} must have the dtype of {like}, {dtype}, got {spec.dtype}")
        if spec.shape != shape:
            raise ValueError(f"{name} must have the shape of {like}, {shape}, got {spec.shape}")
        return spec

    def small(self, name: str) -> tuple[Spec, bool]:
        """An operand that may also be a list or an array on the host, and whether it is. If so it becomes NumPy's."""
        value = getattr(self.given, name)
        source = library_of(value)
        if source is NUMPY:
            self.then(name, np.asarray)
            return NUMPY.spec(host_array(name, value)), True
        self.then(name, source.plain(name, value))
        if source.device == "cpu" or (source is not self.library and source.device == "unified"):
            self.then(name, source.to_numpy)
            return source.spec(value), True
        if source is not self.library:
            raise TypeError(f"{name} must be a list, an array on the host or {self.library}, got {source}")
        return source.spec(value), False

    def numbers(self, name: str, shapes: Collection[Shape] | None = None) -> tuple[Spec, bool]:
        """`small`, for integers or floats in one of `shapes`."""
        spec, on_host = self.small(name)
        if spec.dtype not in FLOATS and not is_integer(spec.dtype):
            raise TypeError(f"{name} must hold integers or floats, got dtype {spec.dtype}")
        if shapes is not None and spec.shape not in shapes:
            expected = " or ".join(map(str, dict.fromkeys(shapes)))
            raise ValueError(f"{name} must have shape {expected}, got {spec.shape}")
        return spec, on_host

    def convert(self, name: str, spec: Spec, on_host: bool, dtype: str) -> None:
        """Bring what `small` described to the call's device, as `dtype`."""
        library = self.library
        if on_host:
            self.then(name, lambda x: uploaded(library, name, narrowed(x, dtype)))
        elif spec.dtype != dtype:
            self.then(name, lambda x: library.astype(x, dtype))

    def floats(self, name: str, shapes: Collection[Shape], canonical: Shape, dtype: str) -> Spec:
        """A dense array of `dtype`. Returns its spec as it came."""
        spec, on_host = self.numbers(name, shapes)
        self.convert(name, spec, on_host, dtype)
        self.then(name, reshaper(self.library, spec.shape, canonical), self.library.dense)
        return spec

    def integers(
        self,
        name: str,
        shapes: Collection[Shape],
        canonical: Shape,
        dtype: str,
        bounds: tuple[int, int],
        check: Callable[[NDArray[Any]], None] | None = None,
    ) -> None:
        """A dense array of `dtype`. Values on the host must be whole and within `bounds`; kernels see to others."""
        library = self.library
        spec, on_host = self.numbers(name, shapes)
        if on_host:
            self.then(name, lambda x: _whole(name, x, bounds, check))
        elif dtype == "int32" and spec.dtype != dtype:  # a wider value must not wrap around into range
            self.then(name, lambda x: library.clip(library.astype(x, "int64"), *bounds))
            spec = spec._replace(dtype="int64")
        self.convert(name, spec, on_host, dtype)
        if spec.shape:
            self.then(name, reshaper(library, spec.shape, canonical))
        else:
            self.then(name, lambda x: library.broadcast_to(x, canonical))
        self.then(name, library.dense)

    def offset(self, name: str, lead: Shape, dtype: str, limit: int) -> None:
        """An int, or one integer for each batch element."""
        if isinstance(given := getattr(self.given, name), int | np.integer) and not isinstance(given, bool):
            self.then(name, lambda value: _within(name, int(value), -limit, limit))
        else:
            self.integers(name, [*per_batch(lead), ()], (math.prod(lead),), dtype, (-limit, limit))


def uploaded(library: Library, name: str, x: NDArray[Any]) -> Any:
    """A graph would keep the address of the host's copy, which is gone when the graph is replayed."""
    if library.is_capturing():
        raise UnsupportedError(
            f"{name} is on the host, and cannot be uploaded while a CUDA graph is captured: "
            f"pass {library}, made before the capture"
        )
    return library.from_numpy(x)


def per_batch(lead: Shape, *rest: int) -> list[Shape]:
    """The shapes of an operand that has an entry per batch element: the leading axes as they are, or flattened."""
    return [(math.prod(lead), *rest), (*lead, *rest)]


def gradient_dtype(library: Library, dtype: str, wide: str) -> str:
    """A gradient has its operand's dtype, unless that is no float, or is float64 where Metal may be near."""
    return dtype if dtype in FLOATS and (dtype != "float64" or library.device not in ("mps", "unified")) else wide


def reshaper(library: Library, shape: Shape, target: Shape) -> Step | None:
    return None if shape == target else lambda x: library.reshape(x, target)


def chain(*steps: Step | None) -> Step:
    present = [step for step in steps if step]
    if len(present) == 1:
        return present[0]

    def run(x: Any) -> Any:
        for step in present:
            x = step(x)
        return x

    return run


def _kind(value: Any) -> str:
    library = library_of(value)
    return type(value).__name__ if library is NUMPY and not isinstance(value, np.ndarray) else str(library)


def host_array(name: str, value: Any) -> NDArray[Any]:
    if not isinstance(value, np.ndarray | np.generic | list | tuple | range | numbers.Real):
        raise TypeError(f"{name} must be a NumPy, CuPy, PyTorch or MLX array, or a list, got {type(value).__name__}")
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} must be a plain array, got a masked array, whose mask would be ignored")
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} must be rectangular, got lists of unequal lengths") from None
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} must be a list of numbers or one array, got a list of arrays: stack them") from error
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype.name}")
    return array


def narrowed(x: NDArray[Any], dtype: str) -> NDArray[Any]:
    """`x` as `dtype`; a finite float64 stays finite."""
    if x.dtype.type is np.float64 and dtype == "float32":
        largest = float(np.finfo(np.float32).max)
        x = np.where(np.isinf(x), x, x.clip(-largest, largest))
    return np.asarray(x, numpy_dtype(dtype))


def _within(name: str, value: int, low: int, high: int) -> int:
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low} and {high}, got {value}")
    return value


def _whole(
    name: str, x: NDArray[Any], bounds: tuple[int, int], check: Callable[[NDArray[Any]], None] | None
) -> NDArray[Any]:
    if not is_integer(x.dtype.name):
        x = x.astype(np.float64)
        broken = x[~np.isfinite(x) | (x != np.round(x))]
        if broken.size:
            raise ValueError(f"{name} must hold whole numbers, got {broken[0]}")
    if x.size:
        _within(name, int(x.min()), *bounds)
        _within(name, int(x.max()), *bounds)
    x = x.astype(np.int64)
    if check:
        check(x)
    return x
