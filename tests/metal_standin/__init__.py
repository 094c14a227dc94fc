"""Runs Metal shaders on x86-64 Linux, more strictly than a Mac does. docs/metal.md says how.

It replaces `mx.fast.metal_kernel`, `torch.mps.compile_shader`, `torch.mps.Event` and the detection of the GPU.
"""

import contextlib
import platform
import shutil
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from unittest import SkipTest, mock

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
    with contextlib.ExitStack() as stack:
        if not ON_A_MAC:
            for owner, name, replacement in _replacements():
                stack.enter_context(mock.patch.object(owner, name, replacement))
            clear_plans()
            stack.callback(clear_plans)
        yield


def _replacements() -> Iterator[tuple[object, str, object]]:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise SkipTest("the Metal stand-in runs only on x86-64 Linux")
    if not shutil.which("c++"):
        raise SkipTest("the Metal stand-in needs a C++ compiler: apt install g++")
    from . import mlx_front

    yield mlx_front.mx.fast, "metal_kernel", mlx_front.metal_kernel
    yield device, "mlx_has_gpu", lambda: True
    yield device, "name", lambda: "Metal stand-in"
    if find_spec("torch"):
        from . import torch_front

        yield torch_front.torch.mps, "compile_shader", torch_front.ShaderLibrary
        yield torch_front.torch.mps, "Event", torch_front.Event
        yield device, "torch_device", lambda: torch_front.torch.device("cpu")
