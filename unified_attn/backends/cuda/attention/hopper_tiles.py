"""The shapes of the Hopper kernels, and the shared memory that they take. Nothing here needs a GPU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ....problems import AttentionProblem
from ..device import Device
from .passes import ceil_div


@dataclass(frozen=True)
class Role:
    """What one kernel computes, in the terms of `backward.cu`."""

    name: str
    owns_keys: bool = False
    with_ds: bool = False
    with_p: bool = False


FORWARD = Role("out", with_p=True)
DQ = Role("dq", with_ds=True)
DK_DV = Role("dkdv", owns_keys=True, with_ds=True, with_p=True)
DK = Role("dk", owns_keys=True, with_ds=True)
DV = Role("dv", owns_keys=True, with_p=True)


@dataclass(frozen=True)
class Tiling:
    consumers: int  # warpgroups, which own 64 rows each
    step: int  # rows of the other side in one step
    own_stages: int = 1
    stages: int = 2
    value_stages: int = 2
    own_in_registers: bool = False  # forward: Q is read from shared memory once
    take_turns: bool = True

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)


def roles(problem: AttentionProblem) -> tuple[Role, ...]:
    if not problem.backward:
        return (FORWARD,)
    both_fit = problem.head_dim + problem.value_dim <= 256  # in a consumer's registers
    return (DK_DV, DQ) if both_fit else (DK, DQ, DV)


def stages_bias(problem: AttentionProblem) -> bool:
    """Whether the copy engine can fetch the bias."""
    bias = problem.operands.bias
    if not bias or bias.dtype != problem.dtype or not bias.aligned or bias.shape[3] == 1:
        return False
    *outer, (_, key_stride) = zip(bias.shape, bias.strides, strict=True)
    return key_stride == 1 and all(size == 1 or (stride > 0 and stride % 8 == 0) for size, stride in outer)


def _panel_bytes(rows: int, columns: int) -> int:
    return rows * 128 * ceil_div(columns, 64)


def shared_bytes(problem: AttentionProblem, role: Role, tiling: Tiling) -> int:
    """The size of the kernel's `Shared`, which it asserts."""
    own = _panel_bytes(64, problem.head_dim) + (_panel_bytes(64, problem.value_dim) if role.with_ds else 0)
    tiles = tiling.consumers * tiling.own_stages * own + tiling.stages * _panel_bytes(tiling.step, problem.head_dim)
    tiles += tiling.value_stages * _panel_bytes(tiling.step, problem.value_dim)
    if stages_bias(problem):
        tiles += tiling.consumers * (_panel_bytes(tiling.step, 64) if role.owns_keys else _panel_bytes(64, tiling.step))
    row_states = tiling.stages * (8 * tiling.step + 8) if role.owns_keys else 0
    return tiles + ceil_div(row_states + 512, 1024) * 1024  # barriers and the work queue take less than 512


def _fits_registers(problem: AttentionProblem, role: Role, tiling: Tiling) -> bool:
    """Counts a thread's sums and scores; the rest is what ptxas was seen to need for addresses and options."""
    operands = problem.operands
    sums = (problem.head_dim * role.with_ds + problem.value_dim * role.with_p) // 2
    per_score = 2 + bool(problem.softcap) if role.with_ds else 1.5
    if operands.bias:
        per_score += 0.25 if stages_bias(problem) else 0.5
    rest = 28 + 8 * sum(map(bool, (problem.dropout, operands.mask, operands.alibi_slopes)))
    own = problem.head_dim // 4 if tiling.own_in_registers else 0
    return sums + per_score * tiling.step / 2 + own + rest <= (160 if tiling.consumers == 3 else 232)


def _narrow_forward(problem: AttentionProblem, device: Device) -> Tiling:
    """Up to head dim 64 the softmax takes as long as the products, and a third consumer hides it a fifth better.
    That is lost if its taller tiles leave rows or SMs idle."""

    def time(consumers: int, speed: float) -> float:
        tiles = problem.heads * ceil_div(problem.q_len, 64 * consumers) * (1 if problem.packed else problem.batch)
        return ceil_div(tiles, device.sms) * consumers / speed

    three = Tiling(3, 128, own_stages=2)
    if time(3, 1.2) < time(2, 1) and _fits_registers(problem, FORWARD, three):
        return three
    return Tiling(2, 128, own_in_registers=True)


def _tuned(problem: AttentionProblem, role: Role, device: Device) -> Tiling:
    dim = max(problem.head_dim, problem.value_dim)
    if role == FORWARD:
        if dim <= 64:
            return _narrow_forward(problem, device)
        return Tiling(2, 128, own_in_registers=True) if dim <= 128 else Tiling(2, 96 if dim <= 192 else 80)
    if dim <= 64:
        return Tiling(2, 128, own_stages=2, stages=3, value_stages=3, take_turns=False)
    if role == DK_DV:
        return Tiling(2, 64, own_stages=2, stages=3, value_stages=3)
    if role == DV:
        return Tiling(2, 80)
    return Tiling(2, 128) if dim <= 128 else Tiling(2, 64)


def _ever_smaller(tiling: Tiling) -> Iterator[Tiling]:
    """What to give up when options need room, cheapest first."""
    for step in range(tiling.step, 0, -16):
        tiling = replace(tiling, step=step)
        single = replace(tiling, own_stages=1)
        lean = replace(single, stages=2, value_stages=2, own_in_registers=False)
        yield from (tiling, single, lean, replace(lean, value_stages=1))


def _requested(problem: AttentionProblem) -> Tiling | None:
    """The caller's tiles are for the forward pass."""
    return (
        None if problem.backward or not problem.tiles else Tiling(problem.tiles.block_q // 64, problem.tiles.block_kv)
    )


def can_build(problem: AttentionProblem) -> bool:
    if (tiling := _requested(problem)) is None:
        return True
    whole = problem.tiles is not None and problem.tiles.block_q in (64, 128, 192) and tiling.step % 16 == 0
    return whole and _fits_registers(problem, FORWARD, tiling)


def tiling_for(problem: AttentionProblem, role: Role, device: Device) -> Tiling:
    return _requested(problem) or next(
        tiling
        for tiling in _ever_smaller(_tuned(problem, role, device))
        if shared_bytes(problem, role, tiling) <= device.shared_bytes and _fits_registers(problem, role, tiling)
    )
