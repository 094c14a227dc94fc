"""The context that a call runs in, and the share of the GPU that it has there.

A call runs in the context of the caller's stream, which for the default stream is the current one. That may be a green
context, with only some of the SMs. If no context of the GPU is current, its primary context is made so for the call.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import cupy
from cuda.bindings import driver as cu

from . import driver
from .device import Device
from .driver import checked

_Result = TypeVar("_Result")
_FIRST_DRIVER_WITH_GREEN_CONTEXTS = 12040
_get_context, _set_context = cupy.cuda.driver.ctxGetCurrent, cupy.cuda.driver.ctxSetCurrent
_get_device = cupy.cuda.driver.ctxGetDevice


class _Context(NamedTuple):
    handle: int
    id: int = 0  # a handle can come back for another context, once its own is destroyed
    sms: int | None = None  # None for all


Share = Device | None  # None is that of the primary context


def is_primary(primary: int, stream: int) -> bool:
    """Whether that context is both the current one and the stream's, so that a call has no need of `within`."""
    return _get_context() == primary and (not stream or _context_of(stream, primary) == primary)


def within(index: int, stream: int, work: Callable[[Share], _Result]) -> _Result:
    """Calls `work` with GPU `index` current, and with the share that `stream` has of it."""
    primary = primary_context(index)
    context = previous = _get_context()
    if borrows := context != primary and not (context and _get_device() == index):
        _set_context(context := primary)
    try:
        context = _context_of(stream, context) if stream else context
        return work(None if context == primary else _share(index, _identified(context)))
    finally:
        if borrows and (previous or index):  # a thread without a context counts as being on GPU 0
            _set_context(previous)


def _context_of(stream: int, current: int) -> int:
    status, own = cu.cuStreamGetCtx(stream)
    return current if status else int(own)  # some drivers for CUDA 12 do not name a green one


def primary_share(index: int) -> Device:
    return _share(index, _Context(primary_context(index)))


@functools.cache
def primary_context(index: int) -> int:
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
    """A green context gets no clusters: its SMs may lie scattered over the GPU, where they cannot form one."""
    whole = driver.describe(index)
    sms = context.sms or whole.sms
    has_clusters = whole.arch >= 90 and sms >= whole.sms
    return replace(whole, sms=sms, cluster_blocks=_largest_cluster(index, context) if has_clusters else 1)


@functools.lru_cache(64)
def _largest_cluster(index: int, context: _Context) -> int:
    previous = _get_context()
    _set_context(context.handle)
    try:
        return driver.largest_cluster(index)
    finally:
        _set_context(previous)
