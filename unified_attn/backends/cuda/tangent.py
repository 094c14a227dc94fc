"""The tangents of attention and of its backward pass."""

from ...problems import TangentProblem
from .attention.tangents.builder import TangentBuilder
from .attention.tangents.kernels import plan_of
from .device import Device
from .plan import LaunchPlan


def plan(problem: TangentProblem, device: Device) -> LaunchPlan:
    backward = ["statistics", *["bias"] * problem.attention.wants_dbias, "keys", "queries"]
    return plan_of(TangentBuilder(problem, device), "tangent", backward if problem.backward else ["forward"])
