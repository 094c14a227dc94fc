"""The Metal backend: our shaders on Apple GPUs, launched through MLX or through PyTorch."""

import functools

from ...arrays import Library
from ...errors import UnsupportedError
from ...problems import AttentionProblem, MergeProblem, MseProblem, Problem, RopeProblem, SoftmaxProblem
from ..base import Launch
from . import device, mse, rope, softmax
from .attention import backward, forward, merge
from .executor import Launcher, execute
from .plan import LaunchPlan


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


def choose(problem: Problem) -> LaunchPlan:
    """A pure function: it needs no GPU and no array library."""
    for name, spec in zip(problem.operands._fields, problem.operands, strict=True):
        if spec is not None and spec.dtype == "float64":
            raise UnsupportedError(
                f"{name} is float64, which Apple GPUs lack: use float32, float16 or bfloat16, or backend='cpu'"
            )
    match problem:
        case AttentionProblem():
            if problem.mask_block or problem.score_mod:
                raise UnsupportedError("the metal backend has no kernels for block masks and score functions")
            return backward.plan(problem) if problem.backward else forward.plan(problem)
        case MergeProblem():
            return merge.plan(problem)
        case SoftmaxProblem():
            return softmax.plan(problem)
        case RopeProblem():
            return rope.plan(problem)
        case MseProblem():
            return mse.plan(problem)


def prepare(problem: Problem, library: Library) -> Launch:
    plan = choose(problem)
    return Launch(functools.partial(execute, plan, _launcher(library)), plan.name, "float32", plan.workspace_bytes)


def _launcher(library: Library) -> Launcher:
    """Each imports its library, which may be the only one installed."""
    if library.name == "mlx":
        from . import mlx_launcher

        return mlx_launcher
    from . import torch_launcher

    return torch_launcher
