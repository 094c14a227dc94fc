"""NVIDIA GPUs from Turing on. A pure function plans a call (`planning.py`), and an executor runs the plan."""

from ...arrays import Library
from ...problems import Problem
from ..base import Launch
from . import detection


def absence() -> str | None:
    return detection.absence()


def works_on(library: Library) -> bool:
    return library.device == "cuda"


def home() -> Library:
    from ...arrays import cupy

    return cupy.current()


def prepare(problem: Problem, library: Library) -> Launch:
    from . import launches  # which needs CuPy and the driver, as planning does not

    return launches.prepare(problem, library)
