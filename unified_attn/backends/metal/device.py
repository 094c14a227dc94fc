"""Finds the Apple GPU. These are the only questions that the backend asks about the machine."""

import functools
import platform
import sys
import warnings
from importlib.util import find_spec
from typing import Any

_APPLE_SILICON = sys.platform == "darwin" and platform.machine() == "arm64"


@functools.cache
def mlx_has_gpu() -> bool:
    if not _APPLE_SILICON or find_spec("mlx") is None:
        return False
    import mlx.core as mx

    return mx.metal.is_available()


@functools.cache
def torch_device() -> Any:
    """The device whose tensors `torch.mps.compile_shader` takes, or None."""
    if not _APPLE_SILICON or find_spec("torch") is None:
        return None
    import torch

    usable = torch.backends.mps.is_available() and hasattr(torch.mps, "compile_shader")
    return torch.device("mps", 0) if usable else None


@functools.cache
def name() -> str:
    """Such as "Apple M2 Max". Both libraries give Metal's own name of the GPU."""
    if mlx_has_gpu():
        import mlx.core as mx

        return str(mx.device_info()["device_name"])
    import torch

    return str(torch.backends.mps.get_name())


@functools.cache
def explain_absence() -> str:
    """Why neither library reaches a GPU. If there is one and only MLX is missing, this also warns, once."""
    if not _APPLE_SILICON:
        return "it needs a Mac with Apple Silicon, an arm64 Python, and `pip install mlx`"
    if find_spec("mlx") is not None:
        return "MLX finds no Metal device on this Mac"
    reason = "this Mac has a GPU, but MLX is not installed: pip install mlx"
    warnings.warn(f"unified_attn runs on the CPU: {reason}", stacklevel=2)
    return reason
