"""`torch.nn.attention.flex_attention.flex_attention`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..api import attention
from ..errors import UnsupportedError
from ..masks.block_mask import BlockMask
from ..masks.sources import is_of_pytorch


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """PyTorch's function on our kernels, with its `BlockMask` or ours. `kernel_options` are ignored."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.is_nested:
            raise UnsupportedError(f"{name} is a nested tensor: give its values and offsets to varlen_attention")
        if x.ndim != 4:
            raise ValueError(f"{name} must be [B, H, T, D], got shape {tuple(x.shape)}")
    if not (block_mask is None or isinstance(block_mask, BlockMask) or is_of_pytorch(block_mask)):
        raise TypeError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}")
    if not enable_gqa and key.shape[1] != query.shape[1]:
        raise ValueError(f"the heads of key must be {query.shape[1]} without enable_gqa, got {key.shape[1]}")
    if return_aux is not None and return_lse:
        raise ValueError("return_lse cannot be given with return_aux: pass AuxRequest(lse=True)")
    if getattr(return_aux, "max_scores", False):
        raise UnsupportedError("max_scores is not computed: lse is an upper bound on it, within log(kv_len)")
    if key.shape[0] == value.shape[0] == 1 != query.shape[0]:
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))

    wants_lse = return_lse if return_aux is None else return_aux.lse
    results = attention(query, key, value, mask=block_mask, score_mod=score_mod, scale=scale, return_lse=wants_lse)
    if return_aux is None:
        return results
    from torch.nn.attention.flex_attention import AuxOutput

    return (results[0], AuxOutput(lse=results[1])) if wants_lse else (results, AuxOutput())
