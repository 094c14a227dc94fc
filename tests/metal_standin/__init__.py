"""Runs Metal shaders on x86-64 Linux, more strictly than a Mac does. docs/metal.md says how.

It replaces `mx.fast.metal_kernel`, `torch.mps.compile_shader` and the detection of the GPU, and nothing else.
"""

import contextlib
import sys
from collections.abc import Iterator
from unittest import mock

from unified_attn.backends.metal import device
from unified_attn.dispatch import clear_plans

from .errors import CompileError, KernelError

__all__ = ["ON_A_MAC", "CompileError", "KernelError", "installed"]

ON_A_MAC = sys.platform == "darwin"


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Within this block `backend="metal"` works on NumPy and MLX arrays, and on PyTorch tensors on the CPU.

    On a Mac it does nothing, and the real GPU is used.
    """
    if ON_A_MAC:
        yield
        return
    from . import mlx_front

    with (
        mock.patch.object(mlx_front.mx.fast, "metal_kernel", mlx_front.metal_kernel),
        mock.patch.object(device, "mlx_has_gpu", lambda: True),
        mock.patch.object(device, "torch_device", _torch_device),
        _torch_patches,
    ):
        clear_plans()
        try:
            yield
        finally:
            clear_plans()


_torch_patches = contextlib.ExitStack()


def _torch_device():
    """PyTorch takes seconds to import, so its part goes in only when the backend first asks for its device."""
    import torch

    from .torch_front import ShaderLibrary

    if torch.mps.compile_shader is not ShaderLibrary:
        _torch_patches.enter_context(mock.patch.object(torch.mps, "compile_shader", ShaderLibrary))
    return torch.device("cpu")
