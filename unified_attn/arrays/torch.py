"""PyTorch tensors, on any device."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..dtypes import numpy_dtype
from ..errors import UnsupportedError
from ..problems import Shape, Spec, dense_strides
from . import torch_autocast, torch_autograd
from .base import Operation, StridedLibrary, signature_of

_BACKENDS = {"cuda": "cuda", "mps": "metal", "cpu": "cpu"}
_count_dispatch_modes, _is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_is_in_torch_func = torch._C._are_functorch_transforms_active


class TorchTensors(StridedLibrary):
    name = "torch"

    def __init__(self, device: torch.device) -> None:
        if device.type not in _BACKENDS:
            raise UnsupportedError(f"tensors on {device} are not supported: move them to cuda, mps or cpu")
        self.torch_device = device
        self.device = device.type
        self.index = device.index or 0
        self.backends = (_BACKENDS[device.type],)
        self.address = _address_on_mps if device.type == "mps" else torch.Tensor.data_ptr
        if device.type == "cuda":  # the public `current_stream` takes 5 µs
            self.stream = functools.partial(torch._C._cuda_getCurrentRawStream, self.index)

    def call(self, op: Operation, operands: tuple[Any, ...], options: tuple[Any, ...], backend: Any) -> tuple[Any, ...]:
        if torch.is_autocast_enabled(self.device):
            operands = torch_autocast.cast(op.name, operands, self.device)
        if _count_dispatch_modes() or _is_jit_tracing() or _is_in_torch_func():  # they see ops, not launches
            return _call_op(op, operands, options, backend)
        return torch_autograd.call(self, op, operands, options, backend)

    def autocast(self, op: Operation, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        is_on = self.device != "meta" and torch.is_autocast_enabled(self.device)
        return torch_autocast.cast(op.name, operands, self.device) if is_on else operands

    def signature(self, operands: Sequence[Any]) -> Hashable:
        return tuple(
            [
                x
                if x is None
                else int
                if type(x) is int
                else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.is_neg())
                if isinstance(x, torch.Tensor)
                else signature_of(x)
                for x in operands
            ]
        )

    def spec(self, x: Any) -> Spec:
        return Spec(tuple(x.shape), str(x.dtype).removeprefix("torch."), x.stride(), x.data_ptr() % 16 == 0)

    def plain(self, name: str, x: Any) -> Callable[[Any], Any] | None:
        if x.is_nested or x.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if x.is_nested else x.layout}")
        return torch.resolve_neg if x.is_neg() else None  # such as `z.conj().imag`, whose sign is only a flag

    def to_numpy(self, x: Any) -> NDArray[Any]:
        if x.dtype == torch.bfloat16:
            return x.detach().view(torch.int16).numpy(force=True).view(numpy_dtype("bfloat16"))
        return x.numpy(force=True)

    def from_numpy(self, x: NDArray[Any]) -> Any:
        if self.device != "cpu" or not x.flags.writeable or any(s < 0 or s % x.itemsize for s in x.strides):
            x = np.array(x, order="C")
        if x.dtype.name == "bfloat16":
            return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16).to(self.torch_device)
        return torch.from_numpy(x).to(self.torch_device)

    def full(self, shape: Shape, value: float, dtype: str) -> Any:
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=self.torch_device)

    def draw_seed(self) -> Any:
        high = 2**31 - 1 if self.device == "mps" else 2**63 - 1  # MPS draws 32-bit integers whatever the dtype
        return torch.randint(high, (1,), device=self.torch_device)

    def stack(self, arrays: Sequence[Any]) -> Any:
        return torch.stack(list(arrays))

    def broadcast_to(self, x: Any, shape: Shape) -> Any:
        return x.expand(shape)

    def dense(self, x: Any) -> Any:
        return x.contiguous()

    def astype(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(torch, dtype))

    def refuses_out(self, x: Any) -> str | None:
        if x.is_inference() and not torch.is_inference_mode_enabled():
            return "it is an inference tensor, outside inference mode"
        return "it requires a gradient" if x.requires_grad else "it is a negated view" if x.is_neg() else None

    def assign(self, out: Any, values: Any) -> None:
        out.copy_(values)

    def mark_written(self, out: Any) -> None:
        torch.autograd.graph.increment_version(out)

    def allocator(self, shape: Shape, dtype: str, token_major: bool = False) -> Callable[[], Any]:
        strides, kind, device = dense_strides(shape, token_major), getattr(torch, dtype), self.torch_device
        # Compiled graphs allocate with this, in half the time. It knows no GPU but the current one.
        on_current, current, index = torch._C._dynamo.guards._empty_strided_cuda, torch._C._cuda_getDevice, self.index

        def allocate() -> Any:
            if current() == index:
                return on_current(shape, strides, kind)
            return torch.empty_strided(shape, strides, dtype=kind, device=device)

        return allocate


def _address_on_mps(x: Any) -> int:
    """A pointer there names a buffer object: move the buffers far apart."""
    return (x.untyped_storage().data_ptr() % 2**32 << 30) + x.storage_offset() * x.element_size()


class TracedTensors(TorchTensors):
    """Tensors whose memory is out of reach: under Dynamo, on the meta device, or of a subclass that sees every op."""

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self.device = device.type
        self.index = device.index or 0
        self.backends = (_BACKENDS[device.type],) if device.type in _BACKENDS else ()

    def call(self, op: Operation, operands: tuple[Any, ...], options: tuple[Any, ...], backend: Any) -> tuple[Any, ...]:
        return _call_op(op, self.autocast(op, operands), options, backend)

    def spec(self, x: Any) -> Spec:
        return Spec(tuple(x.shape), str(x.dtype).removeprefix("torch."))


def _call_op(op: Operation, operands: tuple[Any, ...], options: tuple[Any, ...], backend: Any) -> tuple[Any, ...]:
    from .torch_ops import call

    return call(op, operands, options, backend)


_libraries: dict[torch.device, TorchTensors] = {}


def on_device(device: torch.device) -> TorchTensors:
    """`functools.cache` could hand two threads an object each."""
    return _libraries.get(device) or _libraries.setdefault(
        device, TracedTensors(device) if device.type == "meta" else TorchTensors(device)
    )


def library_of(x: Any) -> TorchTensors:
    return _libraries.get(x.device) or on_device(x.device)


def traced_library_of(x: Any) -> TracedTensors:
    return TracedTensors(x.device)


def finder(kind: Any) -> Callable[[Any], TorchTensors]:
    """`library_of` for the tensors of one class."""
    return library_of if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ else traced_library_of
