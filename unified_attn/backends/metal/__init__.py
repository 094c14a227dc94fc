"""The Metal backend: our shaders on Apple GPUs, launched through MLX or through PyTorch."""

import functools

from ...arrays import Library
from ...errors import UnsupportedError
from ...problems import (
    AttentionProblem,
    CrossEntropyProblem,
    LinearLossProblem,
    MergeProblem,
    MseProblem,
    NormedRopeProblem,
    Problem,
    QuantizeProblem,
    RopeProblem,
    SlopesProblem,
    SoftmaxProblem,
    TangentProblem,
)
from ..base import Launch
from . import cross_entropy, device, first_use, mse, quantize, rope, softmax, tuning
from .attention import backward, decode, forward, merge, tangents
from .attention.tiling import suits_tensors
from .executor import Launcher, runner
from .gpu import Gpu, TunedTile, named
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


def choose(problem: Problem, gpu: Gpu) -> LaunchPlan:
    """A pure function: it needs no GPU and no array library."""
    for name, spec in zip(problem.operands._fields, problem.operands, strict=True):
        if spec is not None and spec.dtype == "float64":
            raise UnsupportedError(
                f"{name} is float64, which Apple GPUs lack: use float32, float16 or bfloat16, or backend='cpu'"
            )
    assert not isinstance(problem, LinearLossProblem)
    match problem:
        case AttentionProblem():
            return backward.plan(problem, gpu) if problem.backward else forward.plan(problem, gpu)
        case TangentProblem():
            return tangents.plan(problem, gpu)
        case SlopesProblem():
            return tangents.plan_slopes(problem, gpu)
        case MergeProblem():
            return merge.plan(problem)
        case SoftmaxProblem():
            return softmax.plan(problem)
        case RopeProblem():
            return rope.plan(problem)
        case NormedRopeProblem():
            return rope.plan_normed(problem)
        case MseProblem():
            return mse.plan(problem)
        case CrossEntropyProblem():
            return cross_entropy.plan(problem)
        case QuantizeProblem():
            return quantize.plan(problem)


def prepare(problem: Problem, library: Library, tiles: tuple[TunedTile, ...] | None = None) -> Launch:
    """`tiles` take the place of those that `tune --save` kept."""
    launcher, gpu = _launcher(library), Gpu()
    if isinstance(problem, AttentionProblem):
        tiles = tuning.saved().tiles if tiles is None else tiles
        gpu = named(device.name())._replace(has_matrices=first_use.has_matrices(launcher), tiles=tiles)
        if gpu.has_matrices and gpu.has_accelerators and suits_tensors(problem, gpu):
            gpu = gpu._replace(has_tensors=first_use.has_tensors(launcher, problem.dtype))
        problem = decode.for_any_nearby_length(problem)
    elif isinstance(problem, TangentProblem | SlopesProblem):
        gpu = named(device.name())._replace(has_matrices=first_use.has_matrices(launcher))
    return _launch(problem, gpu, launcher)


@functools.lru_cache(maxsize=64)
def _launch(problem: Problem, gpu: Gpu, launcher: Launcher) -> Launch:
    plan = choose(problem, gpu)
    run = runner(plan, problem.operands._fields, launcher)
    kv_lens = decode.nearby_lengths(problem) if isinstance(problem, AttentionProblem) else None
    return Launch(run, plan.name, "float32", plan.workspace_bytes, kv_lens=kv_lens)


@functools.cache
def _launcher(library: Library) -> Launcher:
    """Each imports its library, which may be the only one installed."""
    if library.name == "mlx":
        from . import mlx_launcher

        return mlx_launcher
    from . import torch_launcher

    return torch_launcher
