"""Hopper's 16-bit backward pass in one kernel (`cuda/attention/sm90/fused_backward.cu`), and where it is chosen."""

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ..common.arguments import DQ_SUMS
from ..common.blocks import BlockOrder, heads_and_tiles
from ..common.builder import AttentionBuilder, Summary
from ..passes.spans_and_delta import add_delta
from .schedule import rows_map

_KEYS = 128  # of a block
_THREADS = 384
_X = dict(STAGES=3, VALUE_STAGES=2, TURNS=1, LAZY=1, SYNC=0, AHEAD=6, MODE=1, STORE=8, WAIT=1, PF=0)
_Y = {}
_WAVES = 2.0
_FORCE = True


def _serves(problem: AttentionProblem) -> bool:
    operands = problem.operands
    if not problem.backward or operands.mask or operands.bias or problem.mask_block or problem.score_mod:
        return False
    return problem.value_dim <= (64 if problem.head_dim <= 64 else 128) and problem.head_dim <= 128


def _pays(problem: AttentionProblem, device: Device) -> bool:
    return _FORCE


def is_faster(problem: AttentionProblem, device: Device) -> bool:
    return _serves(problem) and _pays(problem, device)


def _order(problem: AttentionProblem, device: Device) -> BlockOrder:
    heads, tiles = heads_and_tiles(problem, True, _KEYS)
    together = ceil_div(int(_WAVES * 128 or 1) * (problem.batch if problem.packed else 1), tiles)
    return BlockOrder(tiles, heads, ceil_div(heads, ceil_div(heads, together)))


def build(builder: AttentionBuilder) -> Summary:
    problem, device = builder.problem, builder.device
    head_dim, value_dim = (ceil_div(dim, 16) * 16 for dim in (problem.head_dim, problem.value_dim))
    step = 128 if head_dim <= 64 else 64
    module = builder.module(
        "sm90/fused_backward.cu",
        HEAD_DIM=head_dim,
        VALUE_DIM=value_dim,
        STEP=step,
        CONSUMERS=2,
        OWNS_KEYS=True,
        PAGE_ROWS=0,
        STAGED_BIAS=False,
        SPLIT_KV=False,
        SHARED_BYTES=device.shared_bytes,
        **_X | dict(ORDERED=problem.deterministic, COPY=step == 64, DQ_SLOTS=3 if step == 64 else 2) | _Y,
    )
    heads, tiles = heads_and_tiles(problem, False, step)
    sums = DQ_SUMS(
        parts=builder.workspace((heads, tiles, 2, 64, min(head_dim, 64)), "float32"),
        counts=builder.workspace((heads, tiles, 2), "int32", cleared=True),
        tiles=tiles,
    )
    builder.params["tile_counters"] = builder.workspace((3,), "int32")
    add_delta(builder)
    maps = [
        rows_map(builder.params[name], getattr(problem.operands, name).shape, 2, rows)
        for name, rows in (("q", step), ("dout", step), ("k", _KEYS), ("v", _KEYS))
    ]
    order = _order(problem, device)
    arguments = [order.argument, *maps, sums]
    blocks = min(order.blocks, device.sms)
    builder.with_params(module, "fused_backward", blocks, _THREADS, arguments, device.shared_bytes, early=True)
    return Summary(f"hopper fused {_KEYS}x{step}", problem.deterministic)
