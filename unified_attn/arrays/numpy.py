"""NumPy arrays, and the lists that stand in for them."""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dtypes import accumulator, numpy_dtype
from ..problems import Shape, Spec
from .base import Library, dtype_name


class NumpyArrays(Library):
    name = "numpy"
    device = "cpu"
    backends = ("cuda", "metal", "cpu")
    xp = np
    e4m3 = "float8_e4m3fn"

    def signature(self, operands: Sequence[Any], signature_of: Callable[[Any], Hashable]) -> tuple[Any, ...]:
        # A forked process cannot follow its parent to the GPU.
        return *super().signature(operands, signature_of), os.getpid()

    def spec(self, x: Any) -> Spec:
        return Spec(x.shape, dtype_name(x.dtype))

    def to_numpy(self, x: Any) -> NDArray[Any]:
        return np.asarray(x, numpy_dtype(dtype_name(x.dtype)))  # in this machine's byte order

    def from_numpy(self, x: NDArray[Any]) -> Any:
        return x

    def full(self, shape: Shape, value: float, dtype: str) -> Any:
        return np.full(shape, value, numpy_dtype(dtype))

    def arange(self, count: int) -> Any:
        return np.arange(count, dtype=np.int32)

    def draw_seed(self) -> Any:
        return int(np.random.randint(2**64, dtype=np.uint64))

    def stack(self, arrays: Sequence[Any]) -> Any:
        return np.stack(arrays)

    def broadcast_to(self, x: Any, shape: Shape) -> Any:
        return np.broadcast_to(x, shape)

    def dense(self, x: Any) -> Any:
        return np.asarray(x, order="C")

    def astype(self, x: Any, dtype: str) -> Any:
        return x.astype(numpy_dtype(dtype), copy=False)

    def unbroadcast(self, x: Any) -> Any:
        return x[tuple(slice(None if stride else 1) for stride in x.strides)] if 0 in x.strides else x

    def product_dtype(self, dtype: str) -> str:
        return accumulator(dtype)

    def packed_bits(self, x: Any, weights: Any) -> Any:
        return np.packbits(x, bitorder="little").view(np.int32).reshape(x.shape[:-1])

    def refuses_out(self, x: Any) -> str | None:
        return None if x.flags.writeable else "it is read-only"

    def footprint(self, x: Any) -> NDArray[Any]:
        return np.asarray(x)


NUMPY = NumpyArrays()
