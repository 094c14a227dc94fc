"""The only code that talks to a GPU: loading kernels, launching them, and describing arrays to the copy engine."""

import ctypes
import functools
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cupy
from cuda.bindings import driver as cu

from . import cache, compiler
from .compiler import Module
from .device import Device


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0]:
        raise RuntimeError(f"the CUDA driver reported {reply[0].name}")
    return reply[-1]


class TensorMap:
    """A tiled view of 16-bit elements for the copy engine (TMA), with 128-byte swizzle. Innermost axis first.

    `strides` are in bytes, for all axes but the first. Elements outside `sizes` read as zero.
    """

    def __init__(self, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> None:
        self._address = 1 << 20  # any aligned address will do until `point_at`
        self._map = _checked(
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
            _checked(cu.cuTensorMapReplaceAddress(self._map, address))
            self._address = address


class Gpu:
    """One GPU, as the host code of one plan sees it."""

    def __init__(self, index: int, device: Device) -> None:
        self.index = index
        self.device = device
        self._lock = threading.Lock()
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
            _checked(cu.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))

        return launch

    def load(self) -> None:
        """Get the kernels that were asked for. The modules of one call compile side by side."""
        index, arch = self.index, self.device.arch
        with _loading:
            missing = list({module for module, _ in self._wanted if (index, arch, module) not in _modules})
            if missing:
                with ThreadPoolExecutor(len(missing)) as pool:
                    cubins = list(pool.map(functools.partial(_cubin, arch, describe(index).arch), missing))
                for module, cubin in zip(missing, cubins, strict=True):
                    _modules[index, arch, module] = _loaded(cubin)
        while self._wanted:
            self._wanted.pop()[1]()

    def tensor_map(self, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> TensorMap:
        return TensorMap(sizes, strides, box)

    def clear(self, address: int, nbytes: int, stream: int) -> None:
        _checked(cu.cuMemsetD8Async(address, 0, nbytes, stream))

    def exclusive(self, run: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`run` with this GPU current, in one thread at a time: a launch fills in the arguments that its plan owns."""
        index, context, lock = self.index, _context(self.index), self._lock
        get_context, set_context = cupy.cuda.driver.ctxGetCurrent, cupy.cuda.driver.ctxSetCurrent

        def guarded(operands: Any) -> Any:
            with lock:
                previous = get_context()
                if previous == context:
                    return run(operands)
                set_context(context)
                try:
                    return run(operands)
                finally:
                    if previous or index:  # a thread without a context counts as being on GPU 0
                        set_context(previous)

        return guarded


@functools.cache
def describe(index: int) -> Device:
    properties = cupy.cuda.runtime.getDeviceProperties(index)
    return Device(
        name=properties["name"].decode(),
        arch=10 * properties["major"] + properties["minor"],
        sms=properties["multiProcessorCount"],
        shared_bytes=properties["sharedMemPerBlockOptin"],
        l2_bytes=properties["l2CacheSize"],
    )


@functools.cache
def _context(index: int) -> int:
    """The primary context, which PyTorch and CuPy use too."""
    _checked(cu.cuInit(0))
    return int(_checked(cu.cuDevicePrimaryCtxRetain(_checked(cu.cuDeviceGet(index)))))


_modules: dict[tuple[int, int, Module], Any] = {}  # by GPU, the architecture that it poses as, and source
_loading = threading.Lock()  # threads that make the same first call compile once between them


def _cubin(arch: int, target: int, module: Module) -> bytes:
    text = module.text(arch)
    return cache.cached(compiler.fingerprint(text, target), lambda: compiler.compile_text(text, target).cubin)


def _loaded(cubin: bytes) -> Any:
    with tempfile.TemporaryDirectory() as scratch:  # RawModule takes a cubin only as a file
        path = Path(scratch, "module.cubin")
        path.write_bytes(cubin)
        loaded = cupy.RawModule(path=str(path))
        return loaded.module  # reading this loads it


@functools.cache
def _function(index: int, arch: int, module: Module, name: str, dynamic_shared: bool) -> Any:
    function = cu.CUfunction(_modules[index, arch, module].get_function(name).ptr)
    if dynamic_shared:
        attributes = cu.CUfunction_attribute
        static = _checked(cu.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        most = describe(index).shared_bytes - static
        _checked(cu.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most))
    return function
