"""MLX arrays. Nothing here evaluates one, except `to_numpy` and what builds masks."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..dtypes import numpy_dtype
from ..errors import UnsupportedError
from ..problems import Shape, Spec
from .base import Library

_Array = mx.array


def _mlx_dtype(name: str) -> Any:
    return mx.bool_ if name == "bool" else getattr(mx, name)


def device_for(*dtypes: Any) -> contextlib.AbstractContextManager[Any]:
    """MLX refuses even to reshape float64 on the GPU, its default on a Mac. Metal kernels go there all the same."""
    return mx.stream(mx.cpu) if mx.float64 in dtypes else contextlib.nullcontext()


def _is_on_nvidia() -> bool:
    return mx.cuda.is_available() and mx.default_device().type == mx.DeviceType.gpu


def current_gpu() -> Any:
    """Operations on this device go to its current stream."""
    device = mx.default_device()
    return device if device.type == mx.DeviceType.gpu else mx.Device(mx.gpu)


def gpu_index() -> int:
    return next(index for index in itertools.count() if current_gpu() == mx.Device(mx.gpu, index))


class MlxArrays(Library):
    name = "mlx"
    device = "unified"
    xp = mx
    has_warned = False

    @property
    def backends(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("cuda", "cpu") if _is_on_nvidia() else ("metal", "cpu")

    def signature(self, operands: Sequence[Any], signature_of: Callable[[Any], Hashable]) -> tuple[Any, ...]:
        own = [x if x is None else (x.shape, None, x.dtype) if type(x) is _Array else signature_of(x) for x in operands]
        return *own, _is_on_nvidia()

    def spec(self, x: Any) -> Spec:
        return Spec(tuple(x.shape), self.dtype(x))

    def dtype(self, x: Any) -> str:
        return str(x.dtype).removeprefix("mlx.core.")

    def warn_of_detour(self, backend: str) -> None:
        if backend == "cpu" and not self.has_warned and _is_on_nvidia():
            self.has_warned = True
            warnings.warn(
                "unified_attn's cuda backend is unavailable, and `python -m unified_attn info` says why. So it copies "
                "MLX arrays from the NVIDIA GPU and computes on the CPU, which can take hundreds of times as long. "
                "To accept this without the warning, pass backend='cpu' or set UNIFIED_ATTN_BACKEND=cpu",
                RuntimeWarning,
                stacklevel=1,
            )

    def to_numpy(self, x: Any) -> NDArray[Any]:
        try:
            mx.eval(x)
        except ValueError as error:
            if "function transformations" not in str(error):
                raise
            raise UnsupportedError(
                "inside mx.compile and mx.vmap arrays have no values to copy: only a GPU's backend runs there"
            ) from error
        if x.dtype == mx.bfloat16:
            return np.asarray(x.view(mx.uint16)).view(numpy_dtype("bfloat16"))
        return np.asarray(x)

    def from_numpy(self, x: NDArray[Any]) -> Any:
        x = np.asarray(x, order="C")
        if x.dtype.name == "bfloat16":
            return mx.array(x.view(np.uint16)).view(mx.bfloat16)
        return mx.array(x, _mlx_dtype(x.dtype.name))

    def full(self, shape: Shape, value: float, dtype: str) -> Any:
        with device_for(_mlx_dtype(dtype)):
            return mx.full(shape, value, _mlx_dtype(dtype))

    def arange(self, count: int) -> Any:
        return mx.arange(count, dtype=mx.int32)

    def draw_seed(self) -> Any:
        return mx.random.randint(0, 2**31 - 1, (2,), mx.int32).view(mx.int64)

    def stack(self, arrays: Sequence[Any]) -> Any:
        with device_for(*(x.dtype for x in arrays)):
            return mx.stack(list(arrays))

    def broadcast_to(self, x: Any, shape: Shape) -> Any:
        with device_for(x.dtype):
            return mx.broadcast_to(x, shape)

    def sums_at(self, index: Any, terms: Any, rows: int) -> Any:
        """MLX's own scatter has no forward mode."""
        add = mx.custom_function(
            lambda index, terms: mx.zeros((rows, *terms.shape[1:]), terms.dtype).at[index].add(terms)
        )
        add.jvp(lambda primals, tangents: self.sums_at(primals[0], tangents[1], rows))
        add.vjp(lambda primals, cotangent, _: (mx.zeros_like(primals[0]), cotangent[primals[0]]))
        return add(mx.stop_gradient(index), terms)

    def dense(self, x: Any) -> Any:
        with device_for(x.dtype):
            return mx.contiguous(x)

    def astype(self, x: Any, dtype: str) -> Any:
        with device_for(x.dtype, _mlx_dtype(dtype)):
            return x.astype(_mlx_dtype(dtype))

    def view(self, x: Any, dtype: str) -> Any:
        return x if self.dtype(x) == dtype else x.view(_mlx_dtype(dtype))

    def on_device_for(self, dtype: str) -> contextlib.AbstractContextManager[Any]:
        return device_for(_mlx_dtype(dtype))

    def clip(self, x: Any, low: float, high: float) -> Any:
        return mx.clip(x, low, high)

    def reshape(self, x: Any, shape: Shape) -> Any:
        with device_for(x.dtype):
            return x.reshape(shape)

    def swapaxes(self, x: Any, a: int, b: int) -> Any:
        with device_for(x.dtype):
            return x.swapaxes(a, b)

    def after(self, x: Any, earlier: Sequence[Any]) -> Any:
        return mx.depends(x, list(earlier)) if earlier else x

    def can_wait_for(self, arrays: Sequence[Any]) -> bool:
        try:
            mx.eval(arrays)
        except ValueError as error:
            if "function transformations" not in str(error):
                raise
            return False
        return True

    def finish(self, arrays: Sequence[Any]) -> None:
        mx.eval(arrays)

    def nonzero(self, x: Any) -> tuple[Any, ...]:
        return tuple(mx.array(indices.astype(np.int32)) for indices in np.nonzero(self.to_numpy(x)))

    def packed_bits(self, x: Any, weights: Any) -> Any:
        return (x * weights).sum(-1)

    def refuses_out(self, x: Any) -> str | None:
        return "MLX arrays are immutable"


MLX = MlxArrays()


def library_of(x: Any) -> MlxArrays:
    return MLX
