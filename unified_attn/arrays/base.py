"""What the rest of the package may ask of an array library."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dtypes import accumulator, itemsize, numpy_dtype
from ..problems import Shape, Spec, dense_strides


class Library(ABC):
    """One array library on one device. There is one object for each, so they compare by identity."""

    name: str  # "numpy", "cupy", "torch" or "mlx"
    device: str  # "cpu", "cuda", "mps", or "unified" for MLX
    index: int = 0  # among the devices of its kind
    backends: tuple[str, ...]  # where its arrays run unless told otherwise: the first that is present
    xp: Any  # its module, for the functions that all four spell alike
    word = "uint32"  # the dtype of the integers that `quantize` packs
    e4m3 = "uint8"  # that of its 8-bit floats

    def __str__(self) -> str:
        return f"a {self.name} array" + (f" on {self.device}:{self.index}" if self.device in ("cuda", "mps") else "")

    def signature(self, operands: Sequence[Any], signature_of: Callable[[Any], Hashable]) -> tuple[Any, ...]:
        """Equal for two calls exactly when one plan serves both. It starts with `signature_of` each operand."""
        return tuple([x if x is None else signature_of(x) for x in operands])

    @abstractmethod
    def spec(self, x: Any) -> Spec: ...

    def in_elements(self, operands: Sequence[Any], signature: Sequence[Any]) -> Sequence[Any]:
        """A signature whose entries for this library's arrays start with the shape, and the strides in elements."""
        return signature

    def dtype(self, x: Any) -> str:
        """Unlike `spec`, this is known of an array that a transform has wrapped."""
        return dtype_name(x.dtype)

    def is_capturing(self) -> bool:
        """Whether work on the current stream is being recorded as a CUDA graph."""
        return False

    def warn_of_detour(self, backend: str) -> None:  # noqa: B027
        """Called when a plan takes this library's arrays to `backend` unasked."""

    def plain(self, name: str, x: Any) -> Callable[[Any], Any] | None:
        """What makes `x` a strided array whose memory holds its values, unless it is one. Raises if nothing does."""
        return None

    def dense_spec(self, spec: Spec) -> Spec:
        """The spec of what `from_numpy` makes of an array of this shape and dtype."""
        return Spec(spec.shape, spec.dtype)

    @abstractmethod
    def to_numpy(self, x: Any) -> NDArray[Any]: ...

    @abstractmethod
    def from_numpy(self, x: NDArray[Any]) -> Any:
        """The same shape and dtype on this device, dense unless the device is the CPU."""

    @abstractmethod
    def full(self, shape: Shape, value: float, dtype: str) -> Any: ...

    @abstractmethod
    def arange(self, count: int) -> Any:
        """As int32."""

    @abstractmethod
    def draw_seed(self) -> Any:
        """64 bits from the library's own generator: an int, or an int64 `[1]` array that stays on the device."""

    @abstractmethod
    def stack(self, arrays: Sequence[Any]) -> Any: ...

    @abstractmethod
    def broadcast_to(self, x: Any, shape: Shape) -> Any: ...

    @abstractmethod
    def dense(self, x: Any) -> Any:
        """`x` in row-major order, copied only if it is not."""

    @abstractmethod
    def astype(self, x: Any, dtype: str) -> Any: ...

    def view(self, x: Any, dtype: str) -> Any:
        """The same bits as another type of their size."""
        return x.view(numpy_dtype(dtype))

    def on_device_for(self, dtype: str) -> contextlib.AbstractContextManager[Any]:
        """Within it, the arrays' operators work on this device with this dtype."""
        return contextlib.nullcontext()

    def clip(self, x: Any, low: float, high: float) -> Any:
        return x.clip(low, high)

    def reshape(self, x: Any, shape: Shape) -> Any:
        return x.reshape(shape)

    def swapaxes(self, x: Any, a: int, b: int) -> Any:
        return x.swapaxes(a, b)

    def unbroadcast(self, x: Any) -> Any:
        """`x` with each axis of stride 0 cut to one element."""
        strides = self.spec(x).strides or ()
        return x[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else x

    def sums_at(self, index: Any, terms: Any, rows: int) -> Any:
        """`rows` rows, each the sum of those of `terms` whose `index` names it. Only for a library with autograd."""
        raise NotImplementedError

    # What follows is for the matrix products of `linear_cross_entropy`.

    def product_dtype(self, dtype: str) -> str:
        """The type in which `matmul` is fast for arrays of this one."""
        return dtype

    def matmul(self, a: Any, b: Any) -> Any:
        """In the dtype of both."""
        return a @ b

    def linear(self, x: Any, weight: Any, bias: Any) -> Any:
        """`x @ weight.T`, plus the bias if there is one."""
        product = self.matmul(x, weight.T)
        if bias is not None:
            product += bias
        return product

    def add_product(self, total: Any, a: Any, b: Any) -> Any:
        """`total + a @ b` in the accumulator's dtype. `total` may be overwritten, and is None for the first term."""
        if total is None:
            return self.astype(self.matmul(a, b), accumulator(self.dtype(a)))
        total += self.matmul(a, b)
        return total

    def is_differentiating(self) -> bool:
        """Whether what is computed now may get a derivative."""
        return True

    def after(self, x: Any, earlier: Sequence[Any]) -> Any:
        """`x`, of which a lazy library computes nothing until it has computed `earlier`."""
        return x

    # What follows is for building masks.

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        """Within it, `xp` and the arrays' operators work on this device, and make arrays that any call can use."""
        return contextlib.nullcontext()

    def can_wait_for(self, arrays: Sequence[Any]) -> bool:
        """Whether the host can learn what is computed from these."""
        return not self.is_capturing()

    def finish(self, arrays: Sequence[Any]) -> None:  # noqa: B027
        """Makes a lazy library compute them, and let go of what they are computed from."""

    def nonzero(self, x: Any) -> tuple[Any, ...]:
        """The indices along each axis. It waits for the device."""
        return tuple(self.xp.nonzero(x))

    def packed_bits(self, x: Any, weights: Any) -> Any:
        """A last axis of 32 bools as an int32, lowest bit first. `weights` are the 32 single bits."""
        return (x * weights).sum(-1, dtype=self.xp.int32)

    # What follows is for `out=` and for backends that work on addresses. MLX has none of it.

    address: Callable[[Any], int]
    stream: Callable[[], int]  # the caller's current CUDA stream

    def refuses_out(self, x: Any) -> str | None:
        """Why `x` cannot be written to, if it cannot."""
        return None

    def assign(self, out: Any, values: Any) -> None:
        out[...] = values

    def mark_written(self, out: Any) -> None:  # noqa: B027
        """A kernel wrote to `out` behind the library's back."""

    def footprint(self, x: Any) -> NDArray[Any]:
        """A NumPy array at the addresses that `x` covers, for `numpy.shares_memory`. It must never be read."""
        spec = self.spec(x)
        size = itemsize(spec.dtype)
        strides = tuple(stride * size for stride in spec.strides or ())
        interface = {"shape": spec.shape, "typestr": f"<u{size}", "data": (self.address(x), True), "strides": strides}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def allocator(self, shape: Shape, dtype: str, token_major: bool = False) -> Callable[[], Any]:
        """A quick way to get uninitialised arrays with `dense_strides(shape, token_major)`, 16-byte aligned."""
        raise NotImplementedError


class StridedLibrary(Library):
    """A library whose strides are known before any value is."""

    def dense_spec(self, spec: Spec) -> Spec:
        return Spec(spec.shape, spec.dtype, dense_strides(spec.shape))


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy spends microseconds on spelling the name out each time."""
    return dtype.name
