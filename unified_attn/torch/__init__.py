"""Drop-ins for PyTorch's and FlashAttention's functions, and attention over a sequence that is split across ranks."""

import torch as _torch

from ..bindings.torch import graphs as _graphs  # noqa: F401  (a saved graph needs `torch.ops.unified_attn` to load)
from ..masks import torch_op as _torch_op  # noqa: F401  (likewise)
from .flash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from .flex import flex_attention
from .ring import ring_attention
from .sdpa import scaled_dot_product_attention

#: Attention's forward ops, for a policy of selective checkpointing. Only their identity is public.
ATTENTION_OPS = (_torch.ops.unified_attn.attention.default, _torch.ops.unified_attn.flex_attention.default)

__all__ = [
    "ATTENTION_OPS",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "ring_attention",
    "scaled_dot_product_attention",
]
