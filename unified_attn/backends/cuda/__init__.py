"""NVIDIA GPUs from Turing on. Each op's module has `prepare(problem, library, gpu)`."""

import functools
import importlib
import threading
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...arrays import Library
from ...errors import UnsupportedError
from ...problems import Problem
from ..base import Allocators, Launch, Run
from . import detection
from .device import Device, as_forced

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
    """The launch plans again when it is run on another share of the GPU, such as a green context."""
    from . import contexts, driver

    @functools.cache
    def launch_on(device: Device) -> Any:
        gpu = driver.Gpu(library.index, as_forced(device))
        launch = prepare_on(gpu, problem, library)
        gpu.load()
        return launch

    guarded = functools.partial(contexts.guarded, library.index, library.stream, threading.Lock())
    launch = guarded(lambda device: lambda _: launch_on(device))(None)

    def by_address(allocators: Allocators) -> Run:
        return guarded(lambda device: launch_on(device).by_address(allocators))

    return replace(
        launch, run=guarded(lambda device: launch_on(device).run), by_address=launch.by_address and by_address
    )


def prepare_on(gpu: "Gpu", problem: Problem, library: Library) -> Launch:
    if gpu.device.arch < detection.OLDEST_ARCH:
        raise UnsupportedError(f"{gpu.device.name} is older than Turing (sm_75): use backend='cpu'")
    op = type(problem).__name__.removesuffix("Problem").lower()
    return importlib.import_module(f"{__name__}.{op}").prepare(problem, library, gpu)
