"""PyTorch tensors, on any device."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import torch_private
from ..dtypes import numpy_dtype
from ..errors import UnsupportedArgumentError, UnsupportedError
from ..problems import Shape, Spec, dense_strides
from .base import StridedLibrary

_BACKENDS = {"cuda": "cuda", "mps": "metal", "cpu": "cpu"}
_DTYPE_NAMES = {x: str(x).removeprefix("torch.") for x in vars(torch).values() if isinstance(x, torch.dtype)}


def signature_of_tensor(x: Any) -> Hashable:
    """All that a plan may depend on. A tensor without memory of its own has no address, or raises RuntimeError."""
    # A build of PyTorch has one kind of GPU, so the index tells the device, and is quicker to make, hash and compare.
    # Meta tensors share theirs with the CPU, but have no address.
    alignment = address & 15 if (address := x.data_ptr()) else x.device
    return x.shape, x.stride(), x.dtype, x.get_device(), alignment, x.is_neg(), x.requires_grad


class TorchTensors(StridedLibrary):
    name = "torch"
    xp = torch
    word = "int32"  # few of its functions take uint32

    def __init__(self, device: torch.device) -> None:
        if device.type not in _BACKENDS:
            raise UnsupportedError(f"tensors on {device} are not supported: move them to cuda, mps or cpu")
        self.torch_device = device
        self.device = device.type
        self.index = device.index or 0
        self.backends = (_BACKENDS[device.type],)
        self.e4m3 = _e4m3_on(device)
        self.address = _address_on_mps if device.type == "mps" else torch.Tensor.data_ptr
        self._empty_strided = torch_private.empty_strided_on(device)
        if device.type == "cuda":
            self.stream = torch_private.stream_getter(self.index)

    def spec(self, x: Any) -> Spec:
        return tuple.__new__(Spec, (tuple(x.shape), _DTYPE_NAMES[x.dtype], x.stride(), x.data_ptr() % 16 == 0))

    def dtype(self, x: Any) -> str:
        return _DTYPE_NAMES[x.dtype]

    def is_capturing(self) -> bool:
        return self.device == "cuda" and torch.cuda.is_current_stream_capturing()

    def plain(self, name: str, x: Any) -> Callable[[Any], Any] | None:
        if x.is_nested or x.layout != torch.strided:
            kind = "a nested one" if x.is_nested else x.layout
            raise UnsupportedArgumentError(f"{name} must be a dense tensor, got {kind}")
        return torch.resolve_neg if x.is_neg() else None  # such as `z.conj().imag`, whose sign is only a flag

    def to_numpy(self, x: Any) -> NDArray[Any]:
        if x.is_cpu and x.requires_grad and x.is_leaf and x.numel() and not x.is_neg():
            x = torch.from_dlpack(x.detach())  # `numpy` would forbid FSDP to free a parameter's memory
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

    def arange(self, count: int) -> Any:
        return torch.arange(count, dtype=torch.int32, device=self.torch_device)

    def draw_seed(self) -> Any:
        high = 2**31 - 1 if self.device == "mps" else 2**63 - 1  # MPS draws 32-bit integers whatever the dtype
        return torch.randint(high, (1,), device=self.torch_device)

    def stack(self, arrays: Sequence[Any]) -> Any:
        return torch.stack(list(arrays))

    def broadcast_to(self, x: Any, shape: Shape) -> Any:
        return x.expand(shape)

    def swapaxes(self, x: Any, a: int, b: int) -> Any:
        return x.transpose(a, b)  # `is_grads_batched` has no rule for `swapaxes`

    def dense(self, x: Any) -> Any:
        return x.contiguous()

    def astype(self, x: Any, dtype: str) -> Any:
        return x.to(self.torch_device, getattr(torch, dtype))

    def view(self, x: Any, dtype: str) -> Any:
        return x.view(getattr(torch, dtype))

    def sums_at(self, index: Any, terms: Any, rows: int) -> Any:
        return terms.new_zeros((rows, *terms.shape[1:])).index_put((index,), terms, accumulate=True)

    def is_differentiating(self) -> bool:
        return torch.is_grad_enabled()

    def matmul(self, a: Any, b: Any) -> Any:
        with torch.autocast(self.device, enabled=False):
            return a @ b

    def linear(self, x: Any, weight: Any, bias: Any) -> Any:
        with torch.autocast(self.device, enabled=False):
            return torch.nn.functional.linear(x, weight, bias)

    def add_product(self, total: Any, a: Any, b: Any) -> Any:
        """The product adds itself to `total`, which saves two passes over an array of that size."""
        with torch.autocast(self.device, enabled=False):
            if a.element_size() > 2:
                return a @ b if total is None else total.addmm_(a, b)
            if self.device == "cuda" and len(a) > 1:  # a single row could be taken for a bias of the inputs' dtype
                # Older releases, older GPUs and TunableOp refuse it, before anything is written.
                with contextlib.suppress(TypeError, RuntimeError):
                    if total is None:
                        return torch.mm(a, b, out_dtype=torch.float32)
                    return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
        return super().add_product(total, a, b)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad():  # autograd cannot save an inference tensor
            yield

    def nonzero(self, x: Any) -> tuple[Any, ...]:
        return x.nonzero(as_tuple=True)

    def refuses_out(self, x: Any) -> str | None:
        if x.is_inference() and not torch.is_inference_mode_enabled():
            return "it is an inference tensor, outside inference mode"
        return "it requires a gradient" if x.requires_grad else "it is a negated view" if x.is_neg() else None

    def assign(self, out: Any, values: Any) -> None:
        out.copy_(values)

    def mark_written(self, out: Any) -> None:
        torch.autograd.graph.increment_version(out)

    def allocator(self, shape: Shape, dtype: str, token_major: bool = False) -> Callable[[], Any]:
        return functools.partial(self._empty_strided, shape, dense_strides(shape, token_major), getattr(torch, dtype))


def _e4m3_on(device: torch.device) -> str:
    return "uint8" if device.type == "mps" else "float8_e4m3fn"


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
        self.e4m3 = _e4m3_on(device)

    def spec(self, x: Any) -> Spec:
        return Spec(tuple(x.shape), self.dtype(x), x.stride())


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
    return traced_library_of if torch_private.has_own_dispatch(kind) else library_of
