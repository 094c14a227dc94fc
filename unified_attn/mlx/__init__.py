"""Drop-ins for `mx.fast`'s attention and RoPE, and the switch that puts mlx-lm's models on them."""

from .fast import rope, scaled_dot_product_attention
from .lm import patch_mlx_lm

__all__ = ["patch_mlx_lm", "rope", "scaled_dot_product_attention"]
