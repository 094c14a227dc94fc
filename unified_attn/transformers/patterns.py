"""From transformers' mask function to options of `attention`.

A window, lengths and packing have the fastest kernels, so they come first. All else is a `BlockMask`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..functions.tracer import Trace, trace_mask
from ..masks.build import MAX_BLOCKS_WITHOUT_WAITING
from ..masks.sources import block_mask
from ..problems import BIT_BLOCK
from .terms import LEFT, NOT_NEGATIVE, RIGHT, SAME, Term, terms_of


@dataclass
class Pattern:
    """The keys that each query sees."""

    options: dict[str, Any] = field(default_factory=dict)  # of `attention`
    cu_seqlens: Tensor | None = None  # over the flattened batch, when its rows are packed sequences
    keep: Callable[..., Any] | None = None  # what the `BlockMask` in `options` was made from
    # In a compiled graph, which cannot find packed sequences' ends: the options to use if the model is given them.
    within_sequences: dict[str, Any] | None = None


def has_room_for_blocks(batch: int, q_len: int, kv_len: int) -> bool:
    blocks = batch * ((q_len + BIT_BLOCK - 1) // BIT_BLOCK) * ((kv_len + BIT_BLOCK - 1) // BIT_BLOCK)
    return not torch.compiler.is_compiling() or blocks <= MAX_BLOCKS_WITHOUT_WAITING


def find_pattern(request: dict[str, Any]) -> Pattern | None:
    """`request` holds the arguments of `sdpa_mask`. None if only a dense mask will do."""
    function, like = request["mask_function"], torch.empty(0, device=request["device"])
    batch, q_len, kv_len = request["batch_size"], request["q_length"], request["kv_length"]
    q_offset, kv_offset, is_token = request["q_offset"], request["kv_offset"], request.get("attention_mask")
    if is_token is not None:
        is_token = torch.nn.functional.pad(is_token, (0, max(kv_offset + kv_len - is_token.shape[-1], 0)))
        is_token = is_token[:, kv_offset : kv_offset + kv_len].bool()
    try:
        trace = trace_mask(function, like)
    except (TypeError, ValueError):
        return None

    found = terms_of(trace.structure)
    terms = [Term(*fields) for fields in found or ()]
    window = None if found is None else _window(terms, trace)
    padding = {} if is_token is None else _padding_options(is_token)
    if window is not None and all(term.slot < 0 and term.kind != SAME for term in terms):
        return Pattern({**window, **({"q_offset": q_offset - kv_offset} if window else {}), **padding})
    is_square = q_len == kv_len and isinstance(q_offset, int) and q_offset == 0 and kv_offset == 0
    slots = [term.slot for term in terms if term.kind == SAME]
    may_be_packed = window is not None and is_square and not padding and len(slots) == 1 and slots[0] >= 0
    if may_be_packed and not torch.compiler.is_compiling():
        if _are_sequences(trace.arrays[slots[0]], terms, trace, (batch, q_len)):
            return Pattern(window or {}, _running_sums(trace.arrays[slots[0]]))
        may_be_packed = False

    def keep(b: Any, h: Any, i: Any, j: Any) -> Any:
        visible = function(b, h.new_zeros(()), i + q_offset, j + kv_offset)  # transformers' masks have one head
        return visible if is_token is None or not padding else visible & is_token[b, j]

    if not has_room_for_blocks(batch, q_len, kv_len):
        return None
    mask = block_mask(keep, q_len, kv_len, batch=batch, like=like)
    return Pattern({"mask": mask}, None, keep, window if may_be_packed else None)


def _window(terms: list[Term], trace: Trace) -> dict[str, Any] | None:
    """None if a bound is negative, which no option can say."""
    sides: dict[str, int] = {}
    for kind, _, bound, factors in terms:
        for index, factor in factors:
            bound += factor * trace.integers[index]
        if bound < 0:
            return None
        if kind in (LEFT, RIGHT):
            sides[kind] = min(sides[kind], bound) if kind in sides else bound
    left, right = sides.get(LEFT), sides.get(RIGHT)
    if right == 0:
        return {"causal": True} if left is None else {"causal": True, "window": (left, None)}
    return {"window": (left, right)} if sides else {}


def _are_sequences(sequences: Tensor, terms: list[Term], trace: Trace, shape: tuple[int, int]) -> bool:
    """Whether each sequence is one run of tokens, within which positions and indices keep step."""
    if not all(isinstance(x, Tensor) and x.shape == shape for x in trace.arrays):
        return False
    steps = sequences.diff()
    holds = (steps >= 0).all()
    for kind, slot in {term[:2] for term in terms if term.slot >= 0 and term.kind != SAME}:
        x = trace.arrays[slot]
        holds &= (x >= 0).all() if kind == NOT_NEGATIVE else ((x.diff() == 1) | (steps != 0)).all()
    return bool(holds)


def _running_sums(sequences: Tensor) -> Tensor:
    """From the `[B, T]` index of each token's sequence within its row."""
    starts = sequences.diff(prepend=sequences[:, :1] - 1).flatten().nonzero()[:, 0]
    return torch.cat([starts, starts.new_full((1,), sequences.numel())]).int()


def _padding_options(is_token: Tensor) -> dict[str, Tensor]:
    """Padding on the right becomes lengths, which let the kernels skip it. A compiled graph cannot look."""
    if not torch.compiler.is_compiling():
        if is_token.all():
            return {}
        if (is_token[:, 1:] <= is_token[:, :-1]).all():
            return {"kv_lengths": is_token.sum(-1, dtype=torch.int32)}
    return {"mask": is_token[:, None, None, :]}
