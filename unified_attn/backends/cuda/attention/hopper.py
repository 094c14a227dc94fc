"""16-bit attention on Hopper's TMA and wgmma (`cuda/attention/sm90/`)."""

from dataclasses import asdict
from typing import Any

from ....dtypes import HALVES
from ....integers import ceil_div
from ....problems import AttentionProblem
from ....tile_sizes import check_fit
from ...base import Launch
from ..device import Device
from .bias_gradient import add_bias_gradient
from .hopper_schedule import Schedule, rows_map, schedules_for
from .hopper_tiles import FORWARD, Role, Tiling, can_build, roles, shared_bytes, stages_bias, tiling_for
from .parts import KvSplits, add_merge
from .passes import add_delta, add_mask_spans
from .pipeline import Pipeline
from .residuals import add_lse_residuals


def serves(problem: AttentionProblem, device: Device) -> bool:
    fits = max(problem.head_dim, problem.value_dim) <= 256
    return device.arch == 90 and problem.dtype in HALVES and fits and can_build(problem)


def build(pipeline: Pipeline) -> Launch:
    problem = pipeline.problem
    kernels = [(role, tiling_for(problem, role, pipeline.gpu.device)) for role in roles(problem)]
    first = kernels[0][1]  # the forward pass, which alone splits keys, has no other
    owned = [(role.owns_keys, 64 * tiling.consumers) for role, tiling in kernels]
    schedules = schedules_for(pipeline, owned, first.splits)
    add_mask_spans(pipeline)
    if problem.backward:
        add_lse_residuals(pipeline)
        add_delta(pipeline)
    for (role, tiling), schedule in zip(kernels, schedules, strict=True):
        _add_kernel(pipeline, role, tiling, schedule)
    add_bias_gradient(pipeline)
    shapes = ", ".join(f"{role.name} {64 * tiling.consumers}x{tiling.step}" for role, tiling in kernels)
    how = ", keys split in a pair" if first.paired else f", keys split in {first.splits}" if first.splits > 1 else ""
    return pipeline.launch(f"hopper {shapes}{how}")


def _add_kernel(pipeline: Pipeline, role: Role, tiling: Tiling, schedule: Schedule) -> None:
    problem, device, step = pipeline.problem, pipeline.gpu.device, tiling.step
    nbytes = shared_bytes(problem, role, tiling)

    def map_of(name: str, box_rows: int) -> Any:
        return rows_map(pipeline, getattr(pipeline.params, name), getattr(problem.operands, name).shape, 2, box_rows)

    if role == FORWARD:
        if problem.tiles:
            check_fit(problem.tiles, tiling.threads, nbytes, device.name, device.shared_bytes)
        direction, maps = "forward", [map_of("q", 64), map_of("k", step), map_of("v", step)]
    else:
        names = ("k", "v", "q", "dout") if role.owns_keys else ("q", "dout", "k", "v")
        direction, maps = "backward", list(map(map_of, names, (64, 64, step, step)))
    if stages_bias(problem):
        shape = (*problem.operands.bias.shape[:2], problem.q_len, problem.kv_len)
        maps.append(rows_map(pipeline, pipeline.params.bias, shape, 2, step if role.owns_keys else 64))
    else:
        maps.append(maps[0])  # never used

    module = pipeline.module(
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
        **{name.upper(): value for name, value in asdict(tiling).items() if name != "splits"},
    )
    blocks = min(schedule.works, device.sms)
    splits = KvSplits(most=tiling.splits, per_block=1, blocks=tiling.parts)
    arguments = (schedule, *maps) if problem.backward else (schedule, *maps, splits)
    pipeline.kernel(module, f"attention_{direction}", blocks, tiling.threads, arguments, nbytes, early=True)
    add_merge(pipeline, module, splits)
