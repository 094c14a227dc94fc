"""The shapes of the Hopper kernels, and the shared memory that they take. Nothing here needs a GPU."""

from typing import NamedTuple

from .....integers import ceil_div
from .....problems import AttentionProblem
from ..common.block_mask import blocks_are_cells
from ..common.score_mod import registers_per_score
from ..passes import captured_terms

_SHORTEST_EVEN_STEP = 80
_REGISTERS = {1: 232, 2: 232, 3: 160, 4: 116}  # of a consumer's thread. Four get 112, and need four fewer for the rest


class Role(NamedTuple):
    """What one kernel computes, in the terms of `backward.cu`."""

    name: str
    owns_keys: bool = False
    with_ds: bool = False
    with_p: bool = False
    shares_rows: bool = False  # its consumers own the same 64, as in `wide_backward.cu`

    def own_rows(self, consumers: int) -> int:
        return 64 if self.shares_rows else 64 * consumers


FORWARD = Role("out", with_p=True)
DQ = Role("dq", with_ds=True)
DK_DV = Role("dkdv", owns_keys=True, with_ds=True, with_p=True)
WIDE_DK_DV = DK_DV._replace(shares_rows=True)
DK = Role("dk", owns_keys=True, with_ds=True)
DV = Role("dv", owns_keys=True, with_p=True)


class Tiling(NamedTuple):
    consumers: int  # warpgroups, which own 64 rows each
    step: int  # rows of the other side in one step
    own_stages: int = 1
    stages: int = 2
    value_stages: int = 2
    take_turns: bool = True
    splits: int = 1  # parts of a tile's walk, which different blocks take
    paired: bool = False  # there are two, whose blocks merge their rows between them
    staged_out: bool = False  # the output passes through shared memory

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def parts(self) -> int:
        """Results for each row that the kernel leaves. More than one need merging."""
        return 1 if self.paired else self.splits


def roles(problem: AttentionProblem) -> tuple[Role, ...]:
    if not problem.backward:
        return (FORWARD,)
    if problem.head_dim + problem.value_dim <= 256:  # both fit in a consumer's registers
        return DK_DV, DQ
    can_share = not (problem.operands.bias or problem.mask_block or problem.score_mod)
    return (WIDE_DK_DV, DQ) if can_share else (DK, DQ, DV)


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
    """Room for the kernel's `Shared`, as it asserts."""
    own = _panel_bytes(64, problem.head_dim) + (_panel_bytes(64, problem.value_dim) if role.with_ds else 0)
    tiles = own + 4 * 64 * tiling.step if role.shares_rows else tiling.consumers * tiling.own_stages * own
    tiles += tiling.stages * _panel_bytes(tiling.step, problem.head_dim)
    tiles += tiling.value_stages * _panel_bytes(tiling.step, problem.value_dim)
    if stages_bias(problem):
        queries, keys = (tiling.step, 64) if role.owns_keys else (64, tiling.step)
        tiles += tiling.consumers * _panel_bytes(2 * 8 if problem.operands.bias.shape[2] == 1 else queries, keys)
    if tiling.staged_out:
        tiles += tiling.consumers * _panel_bytes(64, 64)
    if tiling.paired:
        tiles += tiling.consumers * 32 * 4 * (ceil_div(problem.value_dim, 16) * 16 + 16)
    if role == DQ:
        tiles += 4 * tiling.consumers * captured_terms.warp_bytes(problem)
    notes = tiling.stages * 4 * tiling.step * (2 * role.owns_keys + bool(problem.backward and problem.dropout))
    return tiles + ceil_div(notes + 512, 1024) * 1024  # barriers and the like take less than 512


def fits_registers(problem: AttentionProblem, role: Role, tiling: Tiling) -> bool:
    """Counts a thread's sums and scores; the rest is what ptxas was seen to need for addresses and options."""
    operands = problem.operands
    widths = problem.head_dim * role.with_ds, problem.value_dim * role.with_p
    sums = (max(widths) if role.shares_rows else sum(widths)) // 2
    per_score = 2 + bool(problem.softcap and not role.shares_rows) if role.with_ds else 1.5
    if operands.bias:
        per_score += 0.25 if stages_bias(problem) else 0.5
    per_score += registers_per_score(problem, role.with_ds)
    per_score += captured_terms.registers_per_score(problem) if role == DQ else 0
    rest = 28 + 4 * bool(problem.dropout) + 8 * bool(operands.mask) + 4 * bool(operands.alibi_slopes)
    rest += (4 if blocks_are_cells(problem) else 12) * bool(problem.mask_block) + 16 * bool(problem.score_mod)
    return sums + per_score * tiling.step / 2 + rest <= _REGISTERS[tiling.consumers]


def count_tiles(problem: AttentionProblem, role: Role, consumers: int) -> int:
    heads, tokens = (problem.kv_heads, problem.kv_len) if role.owns_keys else (problem.heads, problem.q_len)
    return heads * ceil_div(tokens, role.own_rows(consumers)) * (1 if problem.packed else problem.batch)


def evened(tiling: Tiling, rows: int) -> Tiling:
    """The shortest step with which the rows take no more steps. Each is a kernel to compile, so there are few."""
    step = max(16 * ceil_div(rows, 16 * ceil_div(rows, tiling.step)), _SHORTEST_EVEN_STEP)
    return tiling._replace(step=int(min(step, tiling.step)))


def rows_in_window(problem: AttentionProblem, rows: int) -> int:
    """Of so many on the other side, the most that a tile of 128 meets."""
    left, right = problem.window
    return rows if left is None or right is None else min(rows, left + right + 128)


def is_triangle(problem: AttentionProblem) -> bool:
    """Whether queries see all keys up to a diagonal, as under a causal mask."""
    return problem.window[0] is None and problem.window[1] is not None
