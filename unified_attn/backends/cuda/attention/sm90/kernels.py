"""16-bit attention on Hopper's TMA and wgmma (`cuda/attention/sm90/`)."""

import math

from .....dtypes import HALVES
from .....integers import ceil_div
from .....problems import AttentionProblem
from .....tile_sizes import check_fit
from ...compiler import Module
from ...device import Device
from ...packets import strides_of
from ...plan import TensorMap
from ...structs import Argument
from ..common import kv_cache
from ..common.builder import AttentionBuilder, Summary
from ..common.gradient_parts import add_sum, gradient_parts
from ..common.small_calls import is_short_and_wide
from ..common.split_kv import add_merge, kv_splits
from ..passes import captured_terms
from ..passes.lse_residuals import add_lse_residuals
from ..passes.score_gradients import add_score_gradients
from ..passes.spans_and_delta import add_delta, add_walk_passes
from . import fused
from .choice import can_build, tiling_for
from .schedule import Schedule, add_long_works, rows_map, schedules_for
from .tiling import DQ, FORWARD, Role, Tiling, roles, shared_bytes, stages_bias


def serves(problem: AttentionProblem, device: Device) -> bool:
    fits = max(problem.head_dim, problem.value_dim) <= 256
    reads = not kv_cache.is_in(problem) or reads_pages(problem)
    is_served = device.arch == 90 and problem.dtype in HALVES and fits and reads
    return is_served and can_build(problem) and not is_short_and_wide(problem, device)


def reads_pages(problem: AttentionProblem) -> bool:
    """The copy engine converts nothing, and smaller parts of a tile would be too many for it."""
    k, v = problem.operands[1:3]
    return not problem.kv_format and k.shape[2] % 16 == 0 and min(*strides_of(k), *strides_of(v)) >= 0


def _page_rows(problem: AttentionProblem, tiling: Tiling) -> int:
    """Of one copy from a page: a power of two."""
    return math.gcd(problem.operands.k.shape[2], tiling.step, 128) if problem.paged else 0


def build(builder: AttentionBuilder) -> Summary:
    problem = builder.problem
    if fused.is_faster(problem, builder.device):
        return fused.build(builder)
    kernels = [(role, tiling_for(problem, role, builder.device)) for role in roles(problem)]
    schedules = schedules_for(builder, [(role.owns_keys, role.own_rows(x.consumers), x.splits) for role, x in kernels])
    modules = [_module(builder, *kernel) for kernel in kernels]
    exact_slots = captured_terms.exact_slots(problem)  # which the dQ kernel sums
    captured_terms.add_exact_sums(builder, exact_slots)
    add_walk_passes(builder)
    for module, schedule in zip(modules, schedules, strict=True):
        add_long_works(builder, module, schedule)
    if problem.backward:
        add_lse_residuals(builder)
        add_delta(builder)
    added = [_add_kernel(builder, *kernels[n], modules[n], schedule) for n, schedule in enumerate(schedules)]
    for (role, _), module, results in zip(kernels, modules, added, strict=True):  # last, so that those run side by side
        if role == FORWARD:
            add_merge(builder, module, results)
        else:
            add_sum(builder, module, results)
        if role == DQ:
            captured_terms.add_rounding(builder, module, exact_slots)
    add_score_gradients(builder, exact_slots)
    return Summary("hopper " + ", ".join(_name(*kernel) for kernel in kernels))


def _name(role: Role, tiling: Tiling) -> str:
    name, side = f"{role.name} {role.own_rows(tiling.consumers)}x{tiling.step}", "queries" if role.owns_keys else "keys"
    return name if tiling.splits == 1 else f"{name}, {side} split in {'a pair' if tiling.paired else tiling.splits}"


def _direction(role: Role) -> str:
    return "forward" if role == FORWARD else "backward"


def _module(builder: AttentionBuilder, role: Role, tiling: Tiling) -> Module:
    problem = builder.problem
    return builder.module(
        "sm90/wide_backward.cu" if role.shares_rows else f"sm90/{_direction(role)}.cu",
        HEAD_DIM=ceil_div(problem.head_dim, 16) * 16,
        VALUE_DIM=ceil_div(problem.value_dim, 16) * 16,
        PAGE_ROWS=_page_rows(problem, tiling),
        STAGED_BIAS=stages_bias(problem),
        SPLIT_KV=tiling.splits > 1,
        OWNS_KEYS=role.owns_keys,
        WITH_DS=role.with_ds,
        WITH_P=role.with_p,
        FIRST=role == roles(problem)[0],
        SHARED_BYTES=shared_bytes(problem, role, tiling),
        **(captured_terms.constants(problem, captured_terms.exact_loads(problem)) if role == DQ else {}),
        **{name.upper(): value for name, value in tiling._asdict().items() if name != "splits"},
    )


def _add_kernel(builder: AttentionBuilder, role: Role, tiling: Tiling, module: Module, schedule: Schedule) -> Argument:
    """Returns the argument that says where the results of splits go."""
    problem, device, step = builder.problem, builder.device, tiling.step
    nbytes = shared_bytes(problem, role, tiling)

    def map_of(name: str, box_rows: int) -> TensorMap:
        return rows_map(builder.params[name], getattr(problem.operands, name).shape, 2, box_rows)

    if role == FORWARD:
        if problem.tiles:
            check_fit(problem.tiles, tiling.threads, nbytes, device.name, device.shared_bytes)
        maps = [map_of("q", 64), *(map_of(name, _page_rows(problem, tiling) or step) for name in "kv")]
    else:
        names = ("k", "v", "q", "dout") if role.owns_keys else ("q", "dout", "k", "v")
        maps = list(map(map_of, names, (64, 64, step, step)))
    if stages_bias(problem):
        maps.append(map_of("bias", 1 if problem.operands.bias.shape[2] == 1 else step if role.owns_keys else 64))
    else:
        maps.append(maps[0])  # never used

    if role == FORWARD:
        results = kv_splits(builder, most=tiling.splits, per_block=1, blocks=tiling.parts)
    else:
        summed = {"of_ds": "k" if role.owns_keys else "q"} if role.with_ds else {}
        results = gradient_parts(builder, tiling.splits, **summed, **({"of_p": "v"} if role.with_p else {}))
    arguments: list[Argument | TensorMap] = [schedule.argument, *maps, results]
    name = f"attention_{_direction(role)}"
    builder.with_params(module, name, schedule.blocks, tiling.threads, arguments, nbytes, early=True)
    return results
