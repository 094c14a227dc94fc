"""The patches of the two layers of `nn.Transformer` that can bypass `F.scaled_dot_product_attention`."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils.parametrize import is_parametrized

from ..switching import speed
from ..switching.changes import Changes
from ..switching.report import UNCOUNTED
from ..torch.counted import needs_gradient
from ..torch.sdpa import sdpa_through
from ..torch_private import encoder_blocks
from .torch_calls import describe, obstacle, reason_to_leave
from .torch_sdpa import attend

_UNUSUAL = "nn.MultiheadAttention without a batch axis, or with extra keys, parametrized weights or unusual masks"
_FUSED = "nn.TransformerEncoderLayer's fused inference, in 16 bits, is not known to be slower"


def install(changes: Changes) -> None:
    changes.replace(nn.MultiheadAttention, "forward", _multihead_attention)
    changes.replace(nn.TransformerEncoderLayer, "forward", _encoder_layer)


def _multihead_attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None] | str:
    if is_parametrized(layer) or is_parametrized(layer.out_proj):  # reading such a weight may change it
        return _UNUSUAL
    tensors = query, key, value, layer.in_proj_weight, layer.q_proj_weight, layer.in_proj_bias, layer.out_proj.weight
    if reason := obstacle(*tensors, key_padding_mask, attn_mask):
        return reason
    dropout = layer.dropout if layer.training else 0.0
    if need_weights and (dropout or not speed.is_forced()):
        return "nn.MultiheadAttention returns every weight: pass need_weights=False"
    if not query.ndim == key.ndim == value.ndim == 3 or layer.bias_k is not None or layer.add_zero_attn:
        return _UNUSUAL
    axis, heads = 0 if layer.batch_first else 1, layer.num_heads
    batch, q_len, kv_len = query.shape[axis], query.shape[1 - axis], key.shape[1 - axis]
    if key.shape[axis] != batch or key.shape[:2] != value.shape[:2] or (is_causal and attn_mask is None):
        return _UNUSUAL
    is_causal = is_causal and key_padding_mask is None and not need_weights  # a hint that `attn_mask` is causal
    mask = _mask(None if is_causal else attn_mask, key_padding_mask, batch, heads, q_len, kv_len)
    if isinstance(mask, str):
        return mask
    sizes = batch, heads, heads, q_len, kv_len, layer.head_dim, layer.head_dim
    if reason := reason_to_leave(describe(sizes, mask, dropout, *tensors), query):
        return reason

    order = (axis, 2, 1 - axis, 3)
    q, k, v = (x.unflatten(-1, (heads, -1)).permute(order) for x in _projected(layer, query, key, value))
    out = sdpa_through(attend, q, k, v, mask, dropout, is_causal, None, False)
    out = out.transpose(1, 2) if layer.batch_first else out.permute(2, 0, 1, 3)
    out = linear(out.flatten(2), layer.out_proj.weight, layer.out_proj.bias)
    if not need_weights:
        return out, None
    scores = q @ k.mT * layer.head_dim**-0.5
    weights = (scores if mask is None else scores + _additive(mask, scores.dtype)).softmax(-1)
    return out, weights.mean(1) if average_attn_weights else weights


def _projected(layer: Any, query: Tensor, key: Tensor, value: Tensor) -> Any:
    weight, bias = layer.in_proj_weight, layer.in_proj_bias
    if weight is not None and query is key and key is value:
        return linear(query, weight, bias).chunk(3, -1)
    weights = (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight) if weight is None else weight.chunk(3)
    biases = (None, None, None) if bias is None else bias.chunk(3)
    return [linear(x, w, b) for x, w, b in zip((query, key, value), weights, biases, strict=True)]


def _mask(scores: Any, keys: Any, batch: int, heads: int, q_len: int, kv_len: int) -> Tensor | str | None:
    """The layer's two masks, in which True hides a key, as one for SDPA, in which True shows it."""
    masks = []
    if scores is not None:
        if scores.shape != ((q_len, kv_len) if scores.ndim == 2 else (batch * heads, q_len, kv_len)):
            return _UNUSUAL
        masks.append(scores if scores.ndim == 2 else scores.unflatten(0, (batch, heads)))
    if keys is not None:
        if keys.shape != (batch, kv_len):
            return _UNUSUAL
        masks.append(keys[:, None, None])
    masks = [~x if x.dtype == torch.bool else x for x in masks]
    if len(masks) < 2:
        return masks[0] if masks else None
    a, b = masks
    if a.dtype == b.dtype == torch.bool:
        return a & b
    return _additive(a, b.dtype) + _additive(b, a.dtype)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(mask, 0.0, -math.inf).to(dtype) if mask.dtype == torch.bool else mask


def _encoder_layer(
    layer: Any,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor | str:
    """In inference the original may run one fused op. Otherwise it calls its attention, which is patched."""
    attention = layer.self_attn
    if layer.training or type(attention) is not nn.MultiheadAttention or not attention.batch_first:
        return UNCOUNTED
    if type(src) is Tensor and src.is_nested and speed.is_forced() and not needs_gradient(src, *layer.parameters()):
        return _UNUSUAL if src_mask is not None or src_key_padding_mask is not None else _on_nested(layer, src)
    if reason := obstacle(src, src_mask, src_key_padding_mask, attention.in_proj_weight):
        return reason
    if src.ndim != 3 or (is_causal and src_mask is None):
        return _UNUSUAL
    if src.dtype != torch.float32 and not speed.is_forced():
        return _FUSED
    (batch, tokens, _), heads, dim = src.shape, attention.num_heads, attention.head_dim
    mask = _mask(src_mask, src_key_padding_mask, batch, heads, tokens, tokens) if not is_causal else None
    if isinstance(mask, str):
        return mask
    if reason := reason_to_leave(describe((batch, heads, heads, tokens, tokens, dim, dim), mask, 0, src), src):
        return reason
    return _unfused(layer, src, src_mask, src_key_padding_mask, is_causal)


def _unfused(layer: Any, x: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool) -> Tensor:
    attention, feed_forward = encoder_blocks(layer)
    if layer.norm_first:
        x = x + attention(layer.norm1(x), mask, padding, is_causal=is_causal)
        return x + feed_forward(layer.norm2(x))
    x = layer.norm1(x + attention(x, mask, padding, is_causal=is_causal))
    return layer.norm2(x + feed_forward(x))


def _on_nested(layer: Any, src: Tensor) -> Tensor:
    """`nn.TransformerEncoder` makes a nested tensor of a padded batch."""
    lengths, padded = [len(x) for x in src.unbind()], src.to_padded_tensor(0.0)
    padding = torch.arange(padded.shape[1]) >= torch.tensor(lengths).unsqueeze(1)
    out = _unfused(layer, padded, None, padding.to(src.device), False)
    return torch.nested.as_nested_tensor([x[:length] for x, length in zip(out, lengths, strict=True)])
