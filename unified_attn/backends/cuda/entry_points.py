"""The driver's functions that each call needs, bound once to arguments that lie in a block of host memory.

They are called through ctypes, which reads the block anew each time. Setting the fields of `cuda.bindings`' objects
would take several times as long. Each returns the driver's status.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from .argument_block import STREAM, WORD, new_words
from .detection import open_driver
from .plan import Kernel, TensorMap, Workspace
from .structs import Argument, Array, Struct, aligned

Call = Callable[[], int]

_LAUNCH = Struct(
    "CUlaunchConfig",
    grid=Array("u32", 3),
    block=Array("u32", 3),
    shared_bytes="u32",
    stream="CUstream_st*",
    attributes="CUlaunchAttribute*",
    attribute_count="u32",
)
_CLEAR = Struct("Clear", address="void*", bytes="u64", stream="CUstream_st*")
_MAP = Struct("Map", address="void*", sizes=Array("u64", 4), strides=Array("u64", 3), box=Array("u32", 4))

# A CUlaunchAttribute: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, padding, and its value.
_EARLY_START = (ctypes.c_uint32 * 18)(6, 0, 1)
_MAP_BYTES = 128  # of a CUtensorMap, and its alignment
_UINT16, _NO_INTERLEAVE, _SWIZZLE_128B, _L2_PROMOTION_128B, _FILL_WITH_ZEROS = 1, 0, 3, 2, 0
_EVERY_ELEMENT = (ctypes.c_uint32 * 4)(1, 1, 1, 1)


@functools.cache
def _driver() -> Any:
    return open_driver()


def _pointer_to(memory: Any, offset: int = 0) -> Any:
    """It keeps `memory` alive, and ctypes passes it without converting it again in each call."""
    return ctypes.byref(memory, offset)


def _word_at(memory: Any, offset: int) -> ctypes.c_void_p:
    """As an argument it passes whatever the block then holds there."""
    return ctypes.c_void_p.from_buffer(memory, offset)


def launch_config(kernel: Kernel) -> Argument:
    return _LAUNCH(
        grid=(*kernel.grid, 1, 1)[:3],
        block=(kernel.threads, 1, 1),
        shared_bytes=kernel.shared_bytes,
        stream=STREAM,
        attributes=ctypes.addressof(_EARLY_START) if kernel.early else None,
        attribute_count=int(kernel.early),
    )


def launch(memory: Any, config: int, function: int, arguments: Sequence[int]) -> Call:
    """`config` is the offset of a `launch_config`, and `arguments` are addresses on the host."""
    pointers = new_words(len(arguments), *arguments)
    config_at, handle = _pointer_to(memory, config), ctypes.c_void_p(function)
    return functools.partial(_driver().cuLaunchKernelEx, config_at, handle, _pointer_to(pointers), None)


def clear_config(workspace: Workspace, nbytes: int) -> Argument:
    return _CLEAR(address=workspace, bytes=nbytes, stream=STREAM)


def clear(memory: Any, config: int) -> Call:
    address, nbytes, stream = (_word_at(memory, config + offset) for offset in _CLEAR.offsets.values())
    return functools.partial(_driver().cuMemsetD8Async, address, 0, nbytes, stream)


def map_config(tensor_map: TensorMap) -> Argument:
    return Argument(_MAP, tensor_map)


class EncodedMap:
    """A `CUtensorMap` at `host_address`. `encode` follows all of its `map_config`, and `move` the address alone."""

    def __init__(self, memory: Any, config: int) -> None:
        storage = new_words(2 * _MAP_BYTES // WORD)
        self.host_address = aligned(ctypes.addressof(storage), _MAP_BYTES)
        self.wanted = _word_at(memory, config + _MAP.offsets["address"])
        self.address: int | None = None  # the one that it holds
        own = _pointer_to(storage, self.host_address - ctypes.addressof(storage))
        shape = (_pointer_to(memory, config + _MAP.offsets[name]) for name in ("sizes", "strides", "box"))
        modes = _NO_INTERLEAVE, _SWIZZLE_128B, _L2_PROMOTION_128B, _FILL_WITH_ZEROS
        self.encode: Call = functools.partial(
            _driver().cuTensorMapEncodeTiled, own, _UINT16, 4, self.wanted, *shape, _pointer_to(_EVERY_ELEMENT), *modes
        )
        self.move: Call = functools.partial(_driver().cuTensorMapReplaceAddress, own, self.wanted)
