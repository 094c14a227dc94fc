"""Describing a GPU, and loading kernels on it."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from . import cache, compiler
from .compiler import Module
from .device import Device
from .plan import Kernel
from .threads import map_in_threads


def error(status: int) -> RuntimeError:
    names = {int(result): result.name for result in cu.CUresult}
    return RuntimeError(f"the CUDA driver reported {names.get(status, f'error {status}')}")


def checked(reply: tuple[Any, ...]) -> Any:
    if reply[0]:
        raise error(int(reply[0]))
    return reply[-1]


def load(index: int, arch: int, kernels: Sequence[Kernel]) -> list[int]:
    """The handle of each kernel. Their modules compile side by side. A context of the GPU must be current."""
    with _loading:
        missing = list({kernel.module for kernel in kernels if (index, arch, kernel.module) not in _modules})
        if missing:
            texts = [module.text(arch) for module in missing]
            cubins = map_in_threads(functools.partial(_cubin, describe(index).arch), texts)
            for module, cubin in zip(missing, cubins, strict=True):
                _modules[index, arch, module] = _loaded(cubin)
    return [int(_function(index, arch, kernel.module, kernel.name, kernel.shared_bytes > 0)) for kernel in kernels]


@functools.cache
def describe(index: int) -> Device:
    """The whole GPU. This needs no context."""
    checked(cu.cuInit(0))
    device = checked(cu.cuDeviceGet(index))

    def attribute(name: str) -> int:
        return checked(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))

    return Device(
        name=checked(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode(),
        arch=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        sms=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        memory_gbps=attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") // 4_000_000,  # kHz and bits
    )


def largest_cluster(index: int) -> int:
    """The most blocks that a cluster can have in the current context, if each of them takes a whole SM."""
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = 128, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 1024, 1, 1
    config.sharedMemBytes = describe(index).shared_bytes
    status, blocks = cu.cuOccupancyMaxPotentialClusterSize(_empty_kernel(index), config)
    return 1 if status else max(blocks, 1)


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
    if describe(index).arch == 90:  # whose clusters can have 16 blocks
        large_clusters = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        checked(cu.cuKernelSetAttribute(large_clusters, 1, kernel, checked(cu.cuDeviceGet(index))))
    return cu.CUfunction(int(kernel))  # the driver takes a kernel wherever it takes a function


@functools.cache
def _function(index: int, arch: int, module: Module, name: str, dynamic_shared: bool) -> Any:
    return _kernel(index, _modules[index, arch, module], name, dynamic_shared)


@functools.cache
def _empty_kernel(index: int) -> Any:
    cubin = _cubin(describe(index).arch, 'extern "C" __global__ void empty() {}')
    return _kernel(index, _loaded(cubin), "empty", dynamic_shared=True)
