"""Loading kernels, launching them, and describing arrays to the copy engine. A context of the GPU must be current."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import cupy
from cuda.bindings import driver as cu

from . import cache, compiler
from .compiler import Module
from .device import Device
from .threads import map_in_threads


def checked(reply: tuple[Any, ...]) -> Any:
    if reply[0]:
        raise RuntimeError(f"the CUDA driver reported {reply[0].name}")
    return reply[-1]


class TensorMap:
    """A tiled view of 16-bit elements for the copy engine (TMA), with 128-byte swizzle. Innermost axis first.

    `strides` are in bytes, for all axes but the first. Elements outside `sizes` read as zero.
    """

    def __init__(self, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> None:
        self._address = 1 << 20  # any aligned address will do until `point_at`
        self._map = checked(
            cu.cuTensorMapEncodeTiled(
                cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                len(sizes),
                self._address,
                [cu.cuuint64_t(size) for size in sizes],
                [cu.cuuint64_t(stride) for stride in strides],
                [cu.cuuint32_t(size) for size in box],
                [cu.cuuint32_t(1) for _ in sizes],
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        self.host_address: int = self._map.getPtr()

    def point_at(self, address: int) -> None:
        if address != self._address:
            checked(cu.cuTensorMapReplaceAddress(self._map, address))
            self._address = address


class Gpu:
    """One GPU, as the host code of one plan sees it."""

    def __init__(self, index: int, device: Device) -> None:
        self.index = index
        self.device = device
        self._wanted: list[tuple[Module, Callable[[], None]]] = []

    def kernel(
        self,
        module: Module,
        name: str,
        grid: int | tuple[int, ...],
        threads: int,
        arguments: Sequence[Any],
        shared_bytes: int = 0,
        early: bool = False,
    ) -> Callable[[int], None]:
        """Returns `launch(stream)`, usable after `load`. It passes what `arguments` (ctypes, tensor maps) then hold.

        On Hopper an `early` kernel may start while the one before it drains: it must call `wait_for_earlier_grid`.
        """
        function = None

        def look_up() -> None:
            nonlocal function
            function = _function(self.index, self.device.arch, module, name, shared_bytes > 0)

        self._wanted.append((module, look_up))
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*((grid,) if isinstance(grid, int) else grid), 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        if early and self.device.arch >= 90:
            attribute = cu.CUlaunchAttribute()
            attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        addresses = [ctypes.addressof(x) if not hasattr(x, "host_address") else x.host_address for x in arguments]
        pointers = (ctypes.c_void_p * len(arguments))(*addresses)
        current_stream = 0

        def launch(stream: int, _keep_alive: Any = tuple(arguments)) -> None:
            nonlocal current_stream
            if stream != current_stream:
                config.hStream = current_stream = stream
            checked(cu.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))

        return launch

    def load(self) -> None:
        """Get the kernels that were asked for. The modules of one call compile side by side."""
        index, arch = self.index, self.device.arch
        with _loading:
            missing = list({module for module, _ in self._wanted if (index, arch, module) not in _modules})
            if missing:
                texts = [module.text(arch) for module in missing]
                cubins = map_in_threads(functools.partial(_cubin, describe(index).arch), texts)
                for module, cubin in zip(missing, cubins, strict=True):
                    _modules[index, arch, module] = _loaded(cubin)
        while self._wanted:
            self._wanted.pop()[1]()

    def tensor_map(self, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> TensorMap:
        return TensorMap(sizes, strides, box)

    def clear(self, address: int, nbytes: int, stream: int) -> None:
        checked(cu.cuMemsetD8Async(address, 0, nbytes, stream))


@functools.cache
def describe(index: int) -> Device:
    """The whole GPU. This needs no context."""
    properties = cupy.cuda.runtime.getDeviceProperties(index)
    return Device(
        name=properties["name"].decode(),
        arch=10 * properties["major"] + properties["minor"],
        sms=properties["multiProcessorCount"],
        shared_bytes=properties["sharedMemPerBlockOptin"],
        l2_bytes=properties["l2CacheSize"],
    )


def largest_cluster(index: int) -> int:
    """The most blocks that a cluster can have in the current context, if each of them takes a whole SM."""
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = 128, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 1024, 1, 1
    config.sharedMemBytes = describe(index).shared_bytes
    return max(checked(cu.cuOccupancyMaxPotentialClusterSize(_empty_kernel(index), config)), 1)


_modules: dict[tuple[int, int, Module], Any] = {}  # by GPU, the architecture that it poses as, and source
_loading = threading.Lock()  # threads that make the same first call compile once between them


def _cubin(target: int, text: str) -> bytes:
    return cache.cached(compiler.fingerprint(text, target), lambda: compiler.compile_text(text, target).cubin)


def _loaded(cubin: bytes) -> Any:
    """A library, unlike a `CUmodule`, belongs to no context: its kernels run in that of the stream that they get."""
    return checked(cu.cuLibraryLoadData(cubin, [], [], 0, [], [], 0))


def _kernel(index: int, library: Any, name: str, dynamic_shared: bool) -> Any:
    kernel = checked(cu.cuLibraryGetKernel(library, name.encode()))
    checked(cu.cuKernelGetFunction(kernel))  # puts the code on the GPU now, which may wait for it, and not in a launch
    if dynamic_shared:
        attributes, device = cu.CUfunction_attribute, checked(cu.cuDeviceGet(index))
        static = checked(cu.cuKernelGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel, device))
        limit, most = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, describe(index).shared_bytes - static
        checked(cu.cuKernelSetAttribute(limit, most, kernel, device))
    return cu.CUfunction(int(kernel))  # the driver takes a kernel wherever it takes a function


@functools.cache
def _function(index: int, arch: int, module: Module, name: str, dynamic_shared: bool) -> Any:
    return _kernel(index, _modules[index, arch, module], name, dynamic_shared)


@functools.cache
def _empty_kernel(index: int) -> Any:
    cubin = _cubin(describe(index).arch, 'extern "C" __global__ void empty() {}')
    return _kernel(index, _loaded(cubin), "empty", dynamic_shared=True)
