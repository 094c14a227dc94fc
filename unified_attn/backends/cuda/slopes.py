"""The gradient of ALiBi's slopes."""

from ...problems import SlopesProblem
from .attention.tangents.builder import TangentBuilder
from .attention.tangents.kernels import plan_of
from .device import Device
from .plan import LaunchPlan


def plan(problem: SlopesProblem, device: Device) -> LaunchPlan:
    return plan_of(TangentBuilder(problem, device), "slopes", ["statistics", "slopes"])
