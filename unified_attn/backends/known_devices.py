"""GPUs by name, and what attention's forward kernel takes on one of them. Nothing here needs the GPU."""

import re
from typing import Any, NamedTuple

from ..problems import AttentionOperands, AttentionProblem, Spec, dense_strides
from ..tile_sizes import TileSizes
from . import available_backends
from .cuda.device import Device, as_forced
from .cuda.planning import plan_for

_KB = 1024
_SMS = 64  # any count gives the same kernel
_APPLE = "Apple GPU"


class Known(NamedTuple):
    name: str
    pattern: str  # finds it in the name that a driver or a person gives it
    tiles: tuple[int, int]
    arch: int = 0
    shared_bytes: int = 0


_KNOWN = (
    Known("RTX 3090 Ti", r"rtx ?3090", (64, 64), 86, 99 * _KB),
    Known("RTX 5080", r"rtx ?5080", (64, 64), 120, 99 * _KB),
    Known("A100", r"\ba100\b", (128, 64), 80, 163 * _KB),
    Known("H100", r"\bh[12]00\b", (128, 128), 90, 227 * _KB),
    Known(_APPLE, r"\b(apple|m[1-9])\b", (32, 16)),
)


def named(name: str) -> Known:
    if not isinstance(name, str):
        raise TypeError(f"the name of a device must be a string, got {name!r}")
    for known in _KNOWN:
        if re.search(known.pattern, re.sub("[-_]", " ", name.lower())):
            return known
    raise ValueError(f"there is no preset for {name!r}: choose from {', '.join(known.name for known in _KNOWN)}")


def _problem(tiles: TileSizes, head_dim: int, dtype: str) -> AttentionProblem:
    """Plain attention over enough tokens for any tile."""
    tokens = 1024
    spec = Spec((1, 1, tokens, head_dim), dtype, dense_strides((1, 1, tokens, head_dim)))
    sizes: dict[str, Any] = dict.fromkeys(("batch", "heads", "kv_heads"), 1) | dict.fromkeys(
        ("q_len", "kv_len"), tokens
    )
    off: dict[str, Any] = dict.fromkeys(("backward", "wants_lse", "wants_dbias", "token_major"), False)
    return AttentionProblem(
        AttentionOperands(spec, spec, spec),
        **sizes,
        **off,
        dtype=dtype,
        head_dim=head_dim,
        value_dim=head_dim,
        scale=1.0,
        window=(None, None),
        softcap=None,
        dropout=0.0,
        deterministic=True,
        tiles=tiles,
    )


def shared_bytes(tiles: TileSizes, device_name: str | None, head_dim: int, dtype: str) -> int:
    problem = _problem(tiles, head_dim, dtype)
    name = device_name or {"cuda": None, "metal": _APPLE, "cpu": "A100"}[available_backends()[0]]
    if name is None:
        from .cuda import driver, home

        device = as_forced(driver.describe(home().index))
    elif (known := named(name)).name != _APPLE:
        device = Device(known.name, known.arch, _SMS, known.shared_bytes, _KB * _KB)
    else:
        from .metal.attention.tiling import Footprint, tiling_of
        from .metal.gpu import Gpu

        footprint = Footprint.of("forward", problem.dtype, head_dim, head_dim)
        return footprint.shared_bytes(tiling_of("forward", problem, Gpu()))
    return max(kernel.shared_bytes for kernel in plan_for(problem, device).kernels)
