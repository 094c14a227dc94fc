"""The calls that a patch leaves to the original, because ours is slower or not known to be faster."""

import os
from typing import NamedTuple

from ..dispatch import backend_setting

ON_THE_CPU = "on the CPU, where the original is faster"

_DECODED_QUERIES = 8
_WIDEST_ON_TENSOR_CORES = 512
_FUSED_ON_A_MAC = {  # head dims, for up to 8 queries and for more
    "mlx": ((64, 96, 128, 192, 256), (64, 72, 80, 96, 128, 192, 256)),
    "torch": ((64, 96, 128, 256), (32, 64, 72, 80, 96, 128, 256)),
}


class Call(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    value_dim: int
    is_training: bool
    itemsize: int = 2


def forced_backend() -> str:
    return os.fsdecode(backend_setting() or "")


def is_forced() -> bool:
    """With UNIFIED_ATTN_BACKEND set, speed is no reason to leave a call."""
    return bool(backend_setting())


def slower_on_cuda(call: Call, arch: int) -> str | None:
    """Lengths are compared last, because under `torch.compile` each comparison becomes a guard."""
    widest = max(call.head_dim, call.value_dim)
    if arch < 80 or call.itemsize == 8 or widest > _WIDEST_ON_TENSOR_CORES or (widest > 256 and arch != 90):
        return "not measured to be faster on Turing, in float64, or at such a head dim on this GPU"
    if 100 <= arch < 120:
        return "we have no kernels for the tensor cores of data-centre Blackwell"
    if call.head_dim % 8 or call.value_dim % 8:
        return "slower with a head dim that is no multiple of 8"
    if 128 < widest <= 256 and call.itemsize == 4 and call.is_training and arch != 90:
        return "slower at training in float32 with head dims from 129 to 256"
    if widest > 128 and call.q_len <= 512:
        return "slower above head dim 128 with up to 512 queries"
    if call.is_training and arch != 90 and call.heads >= 8 * call.kv_heads and call.batch * call.kv_heads <= 48:
        return "not known to be faster at training with 8 or more heads to a KV head, in a small batch"
    if call.is_training and call.kv_len >= 64 * call.q_len and call.kv_len >= 4096 and call.q_len > 32:
        return "slower at training with few queries and many keys"
    return None


def measured_faster(call: Call, framework: str, dtype: str) -> bool | None:
    """What `tune --save` found on this Mac for calls like this one, if anything."""
    from ..backends.metal import tuning

    return tuning.is_faster(framework, dtype, call.head_dim, call.q_len, call.kv_len, call.is_training)


def slower_on_a_mac(call: Call, framework: str, is_measured_faster: bool | None = None) -> str | None:
    """Without a measurement, we take the calls for which the framework would store every score."""
    if is_measured_faster is not None:
        return None if is_measured_faster else "measured to be slower on this Mac by tune --save"
    decoding, prefill = _FUSED_ON_A_MAC[framework]
    if call.is_training or (call.head_dim != call.value_dim and (call.head_dim, call.value_dim) != (192, 128)):
        return None
    if call.head_dim in (decoding if call.q_len <= _DECODED_QUERIES else prefill):
        return "inference that the framework has a fused kernel for, and ours is not measured to be faster"
    return None
