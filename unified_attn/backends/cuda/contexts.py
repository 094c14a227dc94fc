"""The context that a call runs in, and the share of the GPU that it has there.

A call runs in the context of the caller's stream, which for the default stream is the current one. That may be a green
context, with only some of the SMs. If no context of the GPU is current, its primary context is made so for the call.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import cupy
from cuda.bindings import driver as cu

from . import driver
from .device import Device
from .driver import checked

_FIRST_DRIVER_WITH_GREEN_CONTEXTS = 12040


class _Context(NamedTuple):
    handle: int
    id: int = 0  # a handle can come back for another context, once its own is destroyed
    sms: int | None = None  # None for all


def guarded(
    index: int,
    current_stream: Callable[[], int],
    lock: threading.Lock,
    run_for: Callable[[Device], Callable[[Any], Any]],
) -> Callable[[Any], Any]:
    """Calls `run_for(device)` with GPU `index` current, under `lock`, as a launch fills in shared arguments."""
    primary, api = _primary(index), cupy.cuda.driver
    get_context, set_context, get_device = api.ctxGetCurrent, api.ctxSetCurrent, api.ctxGetDevice
    runs: dict[Device | None, Callable[[Any], Any]] = {}

    def run_in(context: int) -> Callable[[Any], Any]:
        if stream := current_stream():
            status, own = cu.cuStreamGetCtx(stream)
            context = context if status else int(own)  # some drivers for CUDA 12 do not name a green one
        key = None if context == primary else _share(index, _identified(context))
        if key not in runs:
            runs[key] = run_for(key or _share(index, _Context(primary)))
        return runs[key]

    def run(operands: Any) -> Any:
        with lock:
            previous = get_context()
            if previous == primary or (previous and get_device() == index):
                return run_in(previous)(operands)
            set_context(primary)
            try:
                return run_in(primary)(operands)
            finally:
                if previous or index:  # a thread without a context counts as being on GPU 0
                    set_context(previous)

    return run


@functools.cache
def _primary(index: int) -> int:
    """The context that PyTorch and CuPy use unless they are told otherwise."""
    checked(cu.cuInit(0))
    return int(checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(index)))))


def _identified(handle: int) -> _Context:
    context = _Context(handle, checked(cu.cuCtxGetId(handle)))
    if checked(cu.cuDriverGetVersion()) < _FIRST_DRIVER_WITH_GREEN_CONTEXTS:
        return context
    resource = checked(cu.cuCtxGetDevResource(handle, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    return context._replace(sms=resource.sm.smCount)


def _share(index: int, context: _Context) -> Device:
    whole = driver.describe(index)
    sms = context.sms or whole.sms
    blocks = _largest_cluster(index, context) if whole.arch >= 90 else 1
    return replace(whole, sms=sms, cluster_blocks=min(blocks, context.sms or blocks))


@functools.lru_cache(64)
def _largest_cluster(index: int, context: _Context) -> int:
    previous = cupy.cuda.driver.ctxGetCurrent()
    cupy.cuda.driver.ctxSetCurrent(context.handle)
    try:
        return driver.largest_cluster(index)
    finally:
        cupy.cuda.driver.ctxSetCurrent(previous)
