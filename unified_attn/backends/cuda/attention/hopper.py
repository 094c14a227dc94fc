"""16-bit attention on Hopper's TMA and wgmma (`cuda/attention/hopper/`)."""

import ctypes
from dataclasses import asdict
from typing import Any

from ....dtypes import HALVES
from ....problems import AttentionProblem
from ...base import Launch
from ..device import Device
from . import hopper_tiles
from .bias_gradient import add_bias_gradient
from .hopper_tiles import FORWARD, Role, Tiling, roles, shared_bytes, stages_bias, tiling_for
from .passes import add_delta, add_mask_spans, ceil_div, token_tiles
from .pipeline import Pipeline

_ELEMENT_BYTES = 2
_L2_SHARE = 0.5  # of L2 that the rows streamed by one section of heads may fill


class _Schedule(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_int32) for name in ("heads", "tiles", "section_heads")), ("tickets", ctypes.c_uint64))


def serves(problem: AttentionProblem, device: Device) -> bool:
    return device.arch == 90 and problem.dtype in HALVES and max(problem.head_dim, problem.value_dim) <= 256


def build(pipeline: Pipeline) -> Launch:
    problem, device = pipeline.problem, pipeline.gpu.device
    tilings = {role: tiling_for(problem, role, device) for role in roles(problem)}
    schedules = {role: _schedule(pipeline, role, tiling) for role, tiling in tilings.items()}
    add_mask_spans(pipeline)
    if problem.backward:
        add_delta(pipeline)
    for order, (role, tiling) in enumerate(tilings.items()):
        _add_kernel(pipeline, role, tiling, schedules[role], first=order == 0)
    add_bias_gradient(pipeline)
    shapes = ", ".join(f"{role.name} {64 * tiling.consumers}x{tiling.step}" for role, tiling in tilings.items())
    return pipeline.launch(f"hopper {shapes}")


def _is_ragged(problem: AttentionProblem) -> bool:
    return problem.packed or bool(problem.operands.q_lengths or problem.operands.kv_lengths)


def _schedule(pipeline: Pipeline, role: Role, tiling: Tiling) -> _Schedule:
    problem, device = pipeline.problem, pipeline.gpu.device
    own, other = (problem.kv_len, problem.q_len) if role.owns_keys else (problem.q_len, problem.kv_len)
    heads, tiles = problem.kv_heads if role.owns_keys else problem.heads, token_tiles(pipeline, own, 64 * tiling.consumers)
    if not problem.packed:
        heads, tiles = heads * problem.batch, tiles // problem.batch
    schedule = _Schedule(heads, tiles, section_heads=1)

    uneven = _is_ragged(problem) or problem.window != (None, None) or problem.operands.mask
    if uneven and heads * tiles > device.sms:
        streamed = other * (problem.head_dim + problem.value_dim) * _ELEMENT_BYTES
        streamed = streamed * problem.group if role.owns_keys else streamed // problem.group
        fitting = max(int(hopper_tiles.OVERRIDES.get("l2", _L2_SHARE) * device.l2_bytes) // streamed, 1)
        schedule.section_heads = ceil_div(heads, ceil_div(heads, fitting))  # a short last section would end ragged
        if not hopper_tiles.OVERRIDES.get("static"):
            pipeline.scratch((1,), "int32", schedule, "tickets", cleared=True)
    return schedule


def _add_kernel(pipeline: Pipeline, role: Role, tiling: Tiling, schedule: _Schedule, first: bool) -> None:
    problem, step = pipeline.problem, tiling.step
    if role == FORWARD:
        direction, boxes = "forward", {"q": 64, "k": step, "v": step}
    else:
        names = ("k", "v", "q", "dout") if role.owns_keys else ("q", "dout", "k", "v")
        direction, boxes = "backward", dict(zip(names, (64, 64, step, step), strict=True))
    maps = [_rows_map(pipeline, name, rows) for name, rows in boxes.items()]
    maps.append(_bias_map(pipeline, step if role.owns_keys else 64) if stages_bias(problem) else maps[0])

    nbytes = shared_bytes(problem, role, tiling)
    module = pipeline.module(
        f"hopper/{direction}.cu",
        HEAD_DIM=ceil_div(problem.head_dim, 16) * 16,
        VALUE_DIM=ceil_div(problem.value_dim, 16) * 16,
        STAGED_BIAS=stages_bias(problem),
        OWNS_KEYS=role.owns_keys,
        WITH_DS=role.with_ds,
        WITH_P=role.with_p,
        FIRST=first,
        SHARED_BYTES=nbytes,
        **{name.upper(): value for name, value in asdict(tiling).items()},
    )
    blocks = min(schedule.heads * schedule.tiles, pipeline.gpu.device.sms)
    threads = 128 * (tiling.consumers + 1)
    pipeline.kernel(module, f"attention_{direction}", blocks, threads, (schedule, *maps), nbytes, early=True)


def _rows_map(pipeline: Pipeline, name: str, box_rows: int) -> Any:
    """The map that `rows_of` in `schedule.cuh` describes."""
    batch, heads, tokens, dim = getattr(pipeline.problem.operands, name).shape
    batch_stride, head_stride, token_stride, _ = getattr(pipeline.params, name).strides
    ragged = _is_ragged(pipeline.problem)
    sizes = (dim, tokens, tokens + 1 if ragged else 1, heads, batch)
    strides = (token_stride, token_stride, head_stride, batch_stride)
    return _map(pipeline, name, sizes, strides, box_rows, tokens * token_stride if ragged else 0)


def _bias_map(pipeline: Pipeline, box_rows: int) -> Any:
    batch, heads, queries, keys = pipeline.problem.operands.bias.shape
    batch_stride, head_stride, query_stride, _ = pipeline.params.bias.strides
    return _map(pipeline, "bias", (keys, queries, 1, heads, batch), (query_stride, 0, head_stride, batch_stride), box_rows, 0)


def _map(
    pipeline: Pipeline, name: str, sizes: tuple[int, ...], strides: tuple[int, ...], box_rows: int, lead: int
) -> Any:
    """A map that begins `lead` elements before the operand `name`, and follows it from call to call."""
    byte_strides = [stride * _ELEMENT_BYTES for stride in strides]
    tensor_map = pipeline.gpu.tensor_map(pipeline.problem.dtype, sizes, byte_strides, (64, box_rows, 1, 1, 1))
    array, point_at, lead_bytes = getattr(pipeline.params, name), tensor_map.point_at, lead * _ELEMENT_BYTES
    pipeline.step(lambda stream: point_at(array.data - lead_bytes))
    return tensor_map
