"""What a model calls its attention mask, as options of `attention` in place of a T × T array."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import masking_utils
from transformers.utils import import_utils

from ..errors import UnsupportedError
from ..torch_private import make_wrapper_subclass, may_change_its_operands, no_torch_function, tree_map_only


@dataclass
class Pattern:
    """The keys that each query sees."""

    options: dict[str, Any] = field(default_factory=dict)  # of `attention`
    cu_seqlens: Tensor | None = None  # over the flattened batch, when its rows are packed sequences


class LazyMask(Tensor):
    """The additive `[B, 1, Tq, Tk]` mask of eager attention, built only if a model computes with it.

    Most models just hand it to their layers, where our attention reads `pattern`.
    """

    pattern: Pattern
    build: Callable[[], Tensor]
    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls: Any, pattern: Pattern, request: dict[str, Any]) -> Any:
        shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
        self = make_wrapper_subclass(cls, shape, dtype=request["dtype"], device=request["device"])
        self.pattern = pattern
        self.build = functools.cache(lambda: masking_utils.eager_mask(**request).contiguous())
        return self

    def __repr__(self) -> str:
        return f"LazyMask({self.pattern})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def built(mask: LazyMask) -> Tensor:
            if may_change_its_operands(op):  # the values may change from now on
                mask.pattern = Pattern({"bias": mask.build()})
            return mask.build()

        args, kwargs = tree_map_only(cls, built, (args, kwargs or {}))
        return op(*args, **kwargs)


def make_mask(**request: Any) -> Tensor | None:
    """transformers' mask interface: `request` holds the arguments of its `sdpa_mask`."""
    model_type = getattr(request.get("config"), "model_type", "")
    if _has_its_own_attention(model_type):
        raise UnsupportedError(f"{model_type} models do not call transformers' attention interface: use 'eager'")
    request = {"dtype": torch.float32, "device": "cpu", "mask_function": masking_utils.causal_mask_function, **request}
    if "q_length" not in request:  # before transformers 5.4, the queries come as their positions
        positions = request["cache_position"]
        request |= {"q_length": positions.shape[0], "q_offset": positions[0], "device": positions.device}
    # A mask of one row is small. A compiled graph can take no lazy tensor, and cannot look at the padding.
    is_plain = request["q_length"] == 1 or _is_tracing(request.get("attention_mask"))
    pattern = None if is_plain else _read_mask_function(request["mask_function"])
    if pattern is None:
        return (masking_utils.sdpa_mask if _takes_boolean_masks(model_type) else masking_utils.eager_mask)(**request)

    # A static cache's offset is a tensor that it goes on to change in place: adding 0 copies it.
    q_offset, kv_offset = request.get("q_offset", 0) + 0, request.get("kv_offset", 0)
    if pattern.options and pattern.cu_seqlens is None:
        pattern.options["q_offset"] = q_offset - kv_offset
    if (padding := request.get("attention_mask")) is not None:
        padding = torch.nn.functional.pad(padding, (0, max(kv_offset + request["kv_length"] - padding.shape[-1], 0)))
        pattern.options |= _padding_options(padding[:, kv_offset : kv_offset + request["kv_length"]].bool())
    if not pattern.options and pattern.cu_seqlens is None and request.get("allow_is_bidirectional_skip"):
        return None
    return LazyMask(pattern, {**request, "q_offset": q_offset, "allow_is_bidirectional_skip": False})


def _is_tracing(mask: Tensor | None) -> bool:
    if hasattr(import_utils, "is_tracing"):  # from transformers 5.0
        return import_utils.is_tracing(mask)
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return mask is not None and mask.is_cuda and torch.cuda.is_current_stream_capturing()


def _model_class(model_type: str) -> Any:
    configs, models = transformers.CONFIG_MAPPING, transformers.MODEL_MAPPING
    return models[configs[model_type]] if model_type in configs and configs[model_type] in models else None


@torch.compiler.assume_constant_result
def _has_its_own_attention(model_type: str) -> bool:
    """Such a model accepts our name, and never calls us."""
    return not getattr(_model_class(model_type), "_can_set_attn_implementation", lambda: True)()


@torch.compiler.assume_constant_result
def _takes_boolean_masks(model_type: str) -> bool:
    """Other models may add their mask to something."""
    return getattr(_model_class(model_type), "_supports_sdpa", False)


def _read_mask_function(function: Callable[..., Any]) -> Pattern | None:
    """None unless the function is made of pieces of `masking_utils` that `attention` has options for."""
    pattern, pending, counts_positions = Pattern(), [function], False
    while pending:
        piece = pending.pop()
        if not inspect.isfunction(piece) or piece.__module__ != masking_utils.__name__:
            return None
        name, captured = piece.__qualname__.partition(".")[0], inspect.getclosurevars(piece).nonlocals
        if name == "and_masks":
            pending += captured["mask_functions"]
        elif name == "causal_mask_function":
            pattern.options["causal"] = True
        elif name == "sliding_window_overlay" and "window" not in pattern.options:
            pattern.options["window"] = (captured["sliding_window"] - 1, None)
        elif name == "sliding_window_bidirectional_overlay" and "window" not in pattern.options:
            pattern.options["window"] = (captured["sliding_window"],) * 2
        elif name == "packed_sequence_mask_function" and pattern.cu_seqlens is None:
            pattern.cu_seqlens = _running_sums(captured["packed_sequence_mask"])
        elif name == "remap_positions_for_packed_sequence":  # within a sequence, positions and indices keep step
            pending.append(captured["mask_function"])
            counts_positions = True
        elif name != "bidirectional_mask_function":
            return None
    return None if counts_positions and pattern.cu_seqlens is None else pattern


def _running_sums(sequences: Tensor) -> Tensor:
    """From the `[B, T]` index of each token's sequence within its row."""
    starts = sequences.diff(prepend=sequences[:, :1] - 1).flatten().nonzero()[:, 0]
    return torch.cat([starts, starts.new_full((1,), sequences.numel())]).int()


def _padding_options(is_token: Tensor) -> dict[str, Tensor]:
    """Padding on the right becomes lengths, which let the kernels skip it."""
    if is_token.all():
        return {}
    if (is_token[:, 1:] <= is_token[:, :-1]).all():
        return {"kv_lengths": is_token.sum(-1, dtype=torch.int32)}
    return {"mask": is_token[:, None, None, :]}
