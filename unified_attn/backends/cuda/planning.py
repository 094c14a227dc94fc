"""From a problem and a device to a launch plan. Each op's module has a pure function `plan(problem, device)`."""

import importlib
import re

from ...errors import UnsupportedError
from ...problems import MaskBuildingProblem, Problem
from .detection import OLDEST_ARCH
from .device import Device
from .plan import LaunchPlan


def plan_for(problem: Problem | MaskBuildingProblem, device: Device) -> LaunchPlan:
    if device.arch < OLDEST_ARCH:
        raise UnsupportedError(f"{device.name} is older than Turing (sm_75): use backend='cpu'")
    op = re.sub(r"(?<=.)(?=[A-Z])", "_", type(problem).__name__.removesuffix("Problem")).lower()
    return importlib.import_module(f"{__package__}.{op}").plan(problem, device)
