"""16-bit attention on Hopper's TMA and wgmma (`cuda/attention/sm90/`)."""

from .....dtypes import HALVES
from .....integers import ceil_div
from .....problems import AttentionProblem
from .....tile_sizes import check_fit
from ...device import Device
from ...plan import TensorMap
from ...structs import Argument
from ..common.builder import AttentionBuilder, Summary
from ..common.split_kv import add_merge, kv_splits
from ..passes.lse_residuals import add_lse_residuals
from ..passes.score_gradients import add_score_gradients
from ..passes.spans_and_delta import add_delta, add_walk_passes
from .schedule import Schedule, rows_map, schedules_for
from .tiling import FORWARD, Role, Tiling, can_build, roles, shared_bytes, stages_bias, tiling_for


def serves(problem: AttentionProblem, device: Device) -> bool:
    fits = max(problem.head_dim, problem.value_dim) <= 256
    return device.arch == 90 and problem.dtype in HALVES and fits and can_build(problem)


def build(builder: AttentionBuilder) -> Summary:
    problem = builder.problem
    kernels = [(role, tiling_for(problem, role, builder.device)) for role in roles(problem)]
    first = kernels[0][1]  # the forward pass, which alone splits keys, has no other
    owned = [(role.owns_keys, 64 * tiling.consumers) for role, tiling in kernels]
    schedules = schedules_for(builder, owned, first.splits)
    add_walk_passes(builder)
    if problem.backward:
        add_lse_residuals(builder)
        add_delta(builder)
    for (role, tiling), schedule in zip(kernels, schedules, strict=True):
        _add_kernel(builder, role, tiling, schedule)
    add_score_gradients(builder)
    shapes = ", ".join(f"{role.name} {64 * tiling.consumers}x{tiling.step}" for role, tiling in kernels)
    how = ", keys split in a pair" if first.paired else f", keys split in {first.splits}" if first.splits > 1 else ""
    return Summary(f"hopper {shapes}{how}")


def _add_kernel(builder: AttentionBuilder, role: Role, tiling: Tiling, schedule: Schedule) -> None:
    problem, device, step = builder.problem, builder.device, tiling.step
    nbytes = shared_bytes(problem, role, tiling)

    def map_of(name: str, box_rows: int) -> TensorMap:
        return rows_map(builder.params[name], getattr(problem.operands, name).shape, 2, box_rows)

    if role == FORWARD:
        if problem.tiles:
            check_fit(problem.tiles, tiling.threads, nbytes, device.name, device.shared_bytes)
        direction, maps = "forward", [map_of("q", 64), map_of("k", step), map_of("v", step)]
    else:
        names = ("k", "v", "q", "dout") if role.owns_keys else ("q", "dout", "k", "v")
        direction, maps = "backward", list(map(map_of, names, (64, 64, step, step)))
    if stages_bias(problem):
        shape = (*problem.operands.bias.shape[:2], problem.q_len, problem.kv_len)
        maps.append(rows_map(builder.params["bias"], shape, 2, step if role.owns_keys else 64))
    else:
        maps.append(maps[0])  # never used

    module = builder.module(
        f"sm90/{direction}.cu",
        HEAD_DIM=ceil_div(problem.head_dim, 16) * 16,
        VALUE_DIM=ceil_div(problem.value_dim, 16) * 16,
        STAGED_BIAS=stages_bias(problem),
        SPLIT_KV=tiling.splits > 1,
        OWNS_KEYS=role.owns_keys,
        WITH_DS=role.with_ds,
        WITH_P=role.with_p,
        FIRST=role == roles(problem)[0],
        SHARED_BYTES=nbytes,
        **{name.upper(): value for name, value in tiling._asdict().items() if name != "splits"},
    )
    splits = kv_splits(builder, most=tiling.splits, per_block=1, blocks=tiling.parts)
    arguments: list[Argument | TensorMap] = [schedule.argument, *maps, *([] if problem.backward else [splits])]
    name = f"attention_{direction}"
    builder.with_params(module, name, schedule.blocks, tiling.threads, arguments, nbytes, early=True)
    add_merge(builder, module, splits)
