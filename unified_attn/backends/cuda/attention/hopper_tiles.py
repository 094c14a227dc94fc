"""The shapes of the Hopper kernels: a pure function of the problem, apart from the kernels and from their launch."""

from dataclasses import dataclass, replace

from ....errors import UnsupportedError
from ....problems import AttentionProblem
from ..device import Device
from .passes import ceil_div

_BOOKKEEPING_BYTES = 1024  # barriers and the work queue
OVERRIDES: dict = {}


@dataclass(frozen=True)
class Tiling:
    """The constants of one kernel, which its source explains."""

    consumers: int
    step: int
    own_stages: int = 1
    stages: int = 2
    value_stages: int = 2
    own_in_registers: bool = False
    take_turns: bool = True
    headroom: int = 8
    early_pass: bool = False
    keep_order: bool = True


@dataclass(frozen=True)
class Role:
    """What one kernel computes."""

    name: str
    owns_keys: bool = False
    with_ds: bool = False
    with_p: bool = False


FORWARD = Role("out", with_p=True)
DQ = Role("dq", with_ds=True)
DK_DV = Role("dkdv", owns_keys=True, with_ds=True, with_p=True)
DK = Role("dk", owns_keys=True, with_ds=True)
DV = Role("dv", owns_keys=True, with_p=True)


def roles(problem: AttentionProblem) -> tuple[Role, ...]:
    if not problem.backward:
        return (FORWARD,)
    both_fit = problem.head_dim + problem.value_dim <= 256  # in a consumer's registers
    return (DK_DV, DQ) if both_fit else (DK, DQ, DV)


def stages_bias(problem: AttentionProblem) -> bool:
    """Whether the copy engine can fetch the bias."""
    bias = problem.operands.bias
    if not bias or bias.dtype != problem.dtype or not bias.aligned or not bias.strides or 1 in bias.shape[2:]:
        return False
    outer = zip(bias.shape[:3], bias.strides, strict=False)
    return bias.strides[3] == 1 and all(size == 1 or (stride > 0 and stride % 8 == 0) for size, stride in outer)


def _panel_bytes(rows: int, columns: int) -> int:
    return rows * 128 * ceil_div(columns, 64)


def shared_bytes(problem: AttentionProblem, role: Role, tiling: Tiling) -> int:
    own = _panel_bytes(64, problem.head_dim) + (_panel_bytes(64, problem.value_dim) if role != FORWARD else 0)
    total = tiling.consumers * tiling.own_stages * own + tiling.stages * _panel_bytes(tiling.step, problem.head_dim)
    total += tiling.value_stages * _panel_bytes(tiling.step, problem.value_dim)
    if stages_bias(problem):
        total += tiling.consumers * (_panel_bytes(tiling.step, 64) if role.owns_keys else _panel_bytes(64, tiling.step))
    states = tiling.stages * (8 * tiling.step + 8) if role.owns_keys else 0
    return total + ceil_div(states + 512, 1024) * 1024


def _tuned(problem: AttentionProblem, role: Role) -> Tiling:
    dim = max(problem.head_dim, problem.value_dim)
    if role == FORWARD:
        if dim <= 64:
            return Tiling(3, 128, own_stages=2)
        return Tiling(2, 128, own_stages=2) if dim <= 128 else Tiling(2, 96) if dim <= 192 else Tiling(2, 80)
    if dim <= 64:
        return Tiling(2, 128, own_stages=2, stages=3, value_stages=3)
    if dim <= 128:
        return Tiling(2, 64, own_stages=2, stages=3, value_stages=3) if role.owns_keys else Tiling(2, 128, stages=3)
    return Tiling(2, 48)


def tiling_for(problem: AttentionProblem, role: Role, device: Device) -> Tiling:
    tiling = _tuned(problem, role)
    tiling = replace(tiling, **OVERRIDES.get(role.name, {}))
    while shared_bytes(problem, role, tiling) > device.shared_bytes:
        if OVERRIDES.get(role.name):
            raise UnsupportedError("too much shared memory")
        if tiling.own_stages > 1:
            tiling = replace(tiling, own_stages=1)
        elif tiling.stages > 2:
            tiling = replace(tiling, stages=2, value_stages=2)
        else:
            tiling = replace(tiling, step=tiling.step - 16)
    return tiling
