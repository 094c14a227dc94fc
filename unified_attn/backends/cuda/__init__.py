"""NVIDIA GPUs from Turing on. Each op's module has `prepare(problem, library, gpu)`."""

import importlib
from dataclasses import replace
from typing import TYPE_CHECKING

from ...arrays import Library
from ...errors import UnsupportedError
from ...problems import Problem
from ..base import Launch
from . import detection
from .device import as_forced

if TYPE_CHECKING:
    from .driver import Gpu


def absence() -> str | None:
    return detection.absence()


def works_on(library: Library) -> bool:
    return library.device == "cuda"


def home() -> Library:
    from ...arrays import cupy

    return cupy.current()


def prepare(problem: Problem, library: Library) -> Launch:
    from . import driver

    gpu = driver.Gpu(library.index, as_forced(driver.describe(library.index)))

    def build(problem: Problem) -> Launch:
        launch = prepare_on(gpu, problem, library)
        gpu.load()
        return launch

    launch = gpu.exclusive(build)(problem)
    run, by_address = gpu.exclusive(launch.run), launch.by_address
    return replace(launch, run=run, by_address=by_address and (lambda given: gpu.exclusive(by_address(given))))


def prepare_on(gpu: "Gpu", problem: Problem, library: Library) -> Launch:
    if gpu.device.arch < detection.OLDEST_ARCH:
        raise UnsupportedError(f"{gpu.device.name} is older than Turing (sm_75): use backend='cpu'")
    op = type(problem).__name__.removesuffix("Problem").lower()
    return importlib.import_module(f"{__name__}.{op}").prepare(problem, library, gpu)
