"""CuPy arrays."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from ..dtypes import numpy_dtype
from ..problems import Shape, Spec
from .base import StridedLibrary, dtype_name


class CupyArrays(StridedLibrary):
    """CuPy allocates and computes on the current GPU, wherever the operands are, so each such method sets it."""

    name = "cupy"
    device = "cuda"
    backends = ("cuda",)
    xp = cupy

    def __init__(self, index: int) -> None:
        self.index = index
        self.address, self.stream = operator.attrgetter("data.ptr"), lambda: cupy.cuda.get_current_stream().ptr

    def signature(self, operands: Sequence[Any], signature_of: Callable[[Any], Hashable]) -> tuple[Any, ...]:
        return tuple(
            [
                (x.shape, x.strides, x.dtype, x.data.device_id, x.data.ptr & 15)
                if type(x) is cupy.ndarray
                else x
                if x is None
                else signature_of(x)
                for x in operands
            ]
        )

    def spec(self, x: Any) -> Spec:
        size, address, strides = x.itemsize, x.data.ptr, x.strides
        if math.gcd(size, address, *strides) != size:  # a GPU faults on an element that straddles its own size
            raise ValueError(f"a CuPy array must have its address and strides at multiples of {size}, got {strides}")
        return Spec(x.shape, dtype_name(x.dtype), tuple([stride // size for stride in strides]), address % 16 == 0)

    def in_elements(self, operands: Sequence[Any], signature: Sequence[Any]) -> Sequence[Any]:
        specs = [self.spec(x) if isinstance(x, cupy.ndarray) else None for x in operands]
        return [spec and (spec.shape, spec.strides) for spec in specs]

    def is_capturing(self) -> bool:
        stream = cupy.cuda.get_current_stream(self.index)
        return bool(stream.ptr) and stream.is_capturing()  # the null stream cannot be captured

    def to_numpy(self, x: Any) -> NDArray[Any]:
        return cupy.asnumpy(x)

    def from_numpy(self, x: NDArray[Any]) -> Any:
        with cupy.cuda.Device(self.index):
            return cupy.asarray(np.asarray(x, order="C"))

    def full(self, shape: Shape, value: float, dtype: str) -> Any:
        with cupy.cuda.Device(self.index):
            return cupy.full(shape, value, numpy_dtype(dtype))

    def arange(self, count: int) -> Any:
        with cupy.cuda.Device(self.index):
            return cupy.arange(count, dtype=np.int32)

    def draw_seed(self) -> Any:
        with cupy.cuda.Device(self.index):
            return cupy.random.random_sample(1).view(np.int64)  # `randint` waits for the GPU to learn what it rejected

    def stack(self, arrays: Sequence[Any]) -> Any:
        with cupy.cuda.Device(self.index):
            return cupy.stack(arrays)

    def broadcast_to(self, x: Any, shape: Shape) -> Any:
        return cupy.broadcast_to(x, shape)

    def dense(self, x: Any) -> Any:
        return x if x.flags.c_contiguous else x.copy(order="C")

    def product_dtype(self, dtype: str) -> str:
        return "float32" if dtype == "bfloat16" else dtype

    def astype(self, x: Any, dtype: str) -> Any:
        with cupy.cuda.Device(self.index):
            return x.astype(numpy_dtype(dtype), copy=False)

    def on_device_for(self, dtype: str) -> contextlib.AbstractContextManager[Any]:
        return cupy.cuda.Device(self.index)

    def clip(self, x: Any, low: float, high: float) -> Any:
        with cupy.cuda.Device(self.index):
            return x.clip(low, high)

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        return cupy.cuda.Device(self.index)

    def allocator(self, shape: Shape, dtype: str, token_major: bool = False) -> Callable[[], Any]:
        if not token_major:
            return functools.partial(cupy.empty, shape, numpy_dtype(dtype))
        *lead, heads, tokens, dim = shape
        allocate = self.allocator((*lead, tokens, heads, dim), dtype)
        return lambda: allocate().swapaxes(-3, -2)


_libraries: dict[int, CupyArrays] = {}


def on_device(index: int) -> CupyArrays:
    """`functools.cache` could hand two threads an object each."""
    return _libraries.get(index) or _libraries.setdefault(index, CupyArrays(index))


def library_of(x: Any) -> CupyArrays:
    return on_device(x.data.device_id)


def current() -> CupyArrays:
    return on_device(cupy.cuda.runtime.getDevice())
