"""The Metal backend: our shaders on Apple GPUs, launched through MLX or through PyTorch."""

import importlib
from typing import cast

from ...arrays import Library
from ...errors import UnsupportedError
from ...problems import AttentionProblem, MergeProblem, MseProblem, Problem, RopeProblem, SoftmaxProblem
from ..base import Launch
from . import device

_MODULES = {
    AttentionProblem: "attention",
    MergeProblem: "attention_merge",
    SoftmaxProblem: "softmax",
    RopeProblem: "rope",
    MseProblem: "mse",
}


def absence() -> str | None:
    if device.mlx_has_gpu() or device.torch_device() is not None:
        return None
    return device.explain_absence()


def works_on(library: Library) -> bool:
    if library.name == "torch":
        gpu = device.torch_device()
        return gpu is not None and library.device == gpu.type
    return library.name == "mlx" and device.mlx_has_gpu()


def home() -> Library:
    if device.mlx_has_gpu():
        from ...arrays.mlx import MLX

        return MLX
    from ...arrays.torch import on_device

    return on_device(device.torch_device())


def prepare(problem: Problem, library: Library) -> Launch:
    for name, spec in zip(problem.operands._fields, problem.operands, strict=True):
        if spec is not None and spec.dtype == "float64":
            raise UnsupportedError(
                f"{name} is float64, which Apple GPUs lack: use float32, float16 or bfloat16, or backend='cpu'"
            )
    module = importlib.import_module(f"{__name__}.{_MODULES[type(problem)]}")
    return cast(Launch, module.prepare(problem))
