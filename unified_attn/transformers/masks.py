"""What a model calls its attention mask, as options of `attention` in place of a T × T array."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import masking_utils
from transformers.utils import import_utils

from ..errors import UnsupportedError
from ..torch_private import (
    make_wrapper_subclass,
    may_change_its_operands,
    no_torch_function,
    tree_map_only,
)
from .patterns import Pattern, find_pattern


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


class CompiledMask(Tensor):
    """The dense mask in a compiled graph, which can hold no `LazyMask`. The compiler drops it if nothing reads it."""

    pattern: Pattern | None
    dense: Tensor  # every op gets this in its place: after a graph break, a compiled graph cannot run one on a subclass

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        masks = []

        def plain(mask: CompiledMask) -> Tensor:
            masks.append(mask)
            return mask.dense

        args, kwargs = tree_map_only(CompiledMask, plain, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if function == Tensor.__setitem__ or isinstance(result, Tensor) or type(result) in (tuple, list):
            for mask in masks:
                mask.pattern = None  # the values may have changed, or may change through a view
        return result


def make_mask(**request: Any) -> Tensor | None:
    """transformers' mask interface: `request` holds the arguments of its `sdpa_mask`."""
    model_type = getattr(request.get("config"), "model_type", "")
    if _has_its_own_attention(model_type):
        raise UnsupportedError(f"{model_type} models do not call transformers' attention interface: use 'eager'")
    request = {"dtype": torch.float32, "device": "cpu", "mask_function": masking_utils.causal_mask_function, **request}
    if "q_length" not in request:  # before transformers 5.4, the queries come as their positions
        positions = request["cache_position"]
        request |= {"q_length": positions.shape[0], "q_offset": positions[0], "device": positions.device}
    # A static cache's offset is a tensor that it goes on to change in place: adding 0 copies it.
    own = {**request, "q_offset": request.get("q_offset", 0) + 0, "kv_offset": request.get("kv_offset", 0)}
    dense = masking_utils.sdpa_mask if _takes_boolean_masks(model_type) else masking_utils.eager_mask
    is_compiled = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
    # A mask of one row is small. Other tracers take no subclass, and cannot look at the padding.
    is_plain = request["q_length"] == 1 or (not is_compiled and _is_tracing(request.get("attention_mask")))
    pattern = None if is_plain else find_pattern(own)
    if pattern is None:
        return dense(**request)
    if not pattern.options and pattern.cu_seqlens is None and request.get("allow_is_bidirectional_skip"):
        return None
    own["allow_is_bidirectional_skip"] = False
    if not is_compiled:
        return LazyMask(pattern, own)
    values = dense(**{**own, "allow_is_causal_skip": False})
    mask = values.as_subclass(CompiledMask)
    mask.pattern, mask.dense = pattern, values
    return mask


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
