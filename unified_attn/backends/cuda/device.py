"""What kernel choice may know about a GPU, or about the share of it that a call runs on."""

import os
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Device:
    name: str
    arch: int  # the compute capability whose instructions kernels may use: 90 for 9.0
    sms: int
    shared_bytes: int  # the most that one block can have
    l2_bytes: int
    cluster_blocks: int = 16  # the most that a cluster can have, from sm_90 on
    has_tensor_cores: bool = True
    memory_gbps: int = 3352  # nominal, in GB/s. The default is an H100's

    def multiplies(self, dtype: str) -> bool:
        """Whether its tensor cores take this dtype as it is, or float32 as tf32. Turing's have only float16."""
        return self.has_tensor_cores and dtype != "float64" and (self.arch >= 80 or dtype == "float16")


# Smaller GPUs that a newer one can pose as, so that their kernels can be tested and timed on it.
_POSES = {"mma": (86, 99 * 1024), "turing": (75, 64 * 1024), "plain": (75, 64 * 1024)}  # and their shared memory


def as_forced(device: Device) -> Device:
    """`device`, cut down to what the variable UNIFIED_ATTN_CUDA_PATH asks for."""
    path = os.environ.get("UNIFIED_ATTN_CUDA_PATH")
    if not path:
        return device
    if path not in _POSES:
        raise ValueError(f"UNIFIED_ATTN_CUDA_PATH must be one of {', '.join(map(repr, _POSES))}, got {path!r}")
    arch, shared_bytes = map(min, (device.arch, device.shared_bytes), _POSES[path])
    return replace(device, arch=arch, shared_bytes=shared_bytes, has_tensor_cores=path != "plain")
