"""The patch of `torch.nn.attention.flex_attention.flex_attention`."""

from typing import Any

import torch
from torch import Tensor

from ..api import attention
from ..errors import UnsupportedError
from ..plans import prepared
from ..switching import speed
from ..switching.changes import Changes
from ..torch.counted import count
from ..torch.flex import flex_attention
from ..torch_private import run_while_dynamo_traces
from .torch_calls import obstacle


def install(changes: Changes, module: Any) -> None:
    changes.replace(module, "flex_attention", _serve)


def _serve(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    if reason := obstacle(query, key, value):
        return reason
    if not speed.is_forced():
        return "FlexAttention, where ours is not measured to be faster for every pattern"
    if torch.compiler.is_dynamo_compiling() and (reason := _refusal(query.device)):
        return reason
    result = flex_attention(
        query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, return_aux=return_aux
    )
    key, value = (x.expand(len(query), -1, -1, -1) for x in (key, value))
    count(attention, (query, key, value), {"mask": block_mask, "score_mod": score_mod, "scale": scale}, result)
    return result


def _refusal(device: torch.device) -> str | None:
    """A compiled graph cannot fall back when it runs, so the backend is asked now whether it takes score functions."""
    x = torch.empty(1, 1, 16, 16, dtype=torch.float16, device=device)
    try:
        prepared(attention, x, x, x, score_mod=lambda score, b, h, i, j: -score)
    except UnsupportedError as error:
        return f"refused: {error}"
    return None


run_while_dynamo_traces(_refusal)
