"""NVIDIA GPUs from Turing on. A pure function plans a call (`planning.py`), and an executor runs the plan."""

from ...arrays import Library
from ...errors import BackendUnavailableError
from ...problems import Problem
from ..base import Launch
from . import detection


def absence() -> str | None:
    return detection.absence()


def works_on(library: Library) -> bool:
    if library.name == "mlx":
        return bool(library.xp.cuda.is_available())
    return library.device == "cuda"


def home() -> Library:
    if detection.has_only_mlx():
        from ...arrays.mlx import MLX

        return MLX
    from ...arrays import cupy

    return cupy.current()


def prepare(problem: Problem, library: Library) -> Launch:
    """Each executor needs the driver and an array library, as planning does not."""
    if library.name == "mlx":
        from . import mlx_executor

        return mlx_executor.prepare(problem)
    if detection.has_only_mlx():
        raise BackendUnavailableError(f"the cuda backend needs CuPy for {library}: {detection.pip_line()}")
    from . import launches

    return launches.prepare(problem, library)
