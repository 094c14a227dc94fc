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
    cluster_blocks: int = 8  # the most that a cluster can have, from sm_90 on


# Smaller GPUs that a newer one can pose as, so that their kernels can be tested and timed on it.
_POSES = {"mma": {"arch": 86, "shared_bytes": 99 * 1024}, "plain": {"arch": 75, "shared_bytes": 64 * 1024}}


def as_forced(device: Device) -> Device:
    """`device`, cut down to what the variable UNIFIED_ATTN_CUDA_PATH asks for."""
    path = os.environ.get("UNIFIED_ATTN_CUDA_PATH")
    if not path:
        return device
    if path not in _POSES:
        raise ValueError(f"UNIFIED_ATTN_CUDA_PATH must be one of {', '.join(map(repr, _POSES))}, got {path!r}")
    pose = _POSES[path]
    return replace(
        device, arch=min(device.arch, pose["arch"]), shared_bytes=min(device.shared_bytes, pose["shared_bytes"])
    )
