"""Attention, softmax, cross-entropy, RoPE and MSE, forward and backward, on Metal, CUDA and NumPy behind one API."""

import importlib as _importlib
from typing import Any as _Any

from . import oracle
from .api import (
    attention,
    attention_backward,
    attention_jvp,
    attention_weights,
    cross_entropy,
    cross_entropy_backward,
    linear_cross_entropy,
    linear_cross_entropy_backward,
    merge_attention,
    mse_loss,
    mse_loss_backward,
    quantize,
    rope,
    rope_backward,
    softmax,
    softmax_backward,
    varlen_attention,
    varlen_attention_backward,
)
from .backends import available_backends
from .configs import AttentionConfig
from .errors import BackendUnavailableError, UnsupportedError
from .functions.symbols import capture
from .masks.block_mask import BlockMask
from .masks.sources import block_mask
from .ops.quantized import Quantized, dequantize
from .patches import patch
from .plans import plan
from .tiles import TileConfig

__version__ = "0.2.0"

__all__ = [
    "AttentionConfig",
    "BackendUnavailableError",
    "BlockMask",
    "Quantized",
    "TileConfig",
    "UnsupportedError",
    "attention",
    "attention_backward",
    "attention_jvp",
    "attention_weights",
    "available_backends",
    "block_mask",
    "capture",
    "cross_entropy",
    "cross_entropy_backward",
    "dequantize",
    "linear_cross_entropy",
    "linear_cross_entropy_backward",
    "merge_attention",
    "mse_loss",
    "mse_loss_backward",
    "oracle",
    "patch",
    "plan",
    "quantize",
    "rope",
    "rope_backward",
    "softmax",
    "softmax_backward",
    "varlen_attention",
    "varlen_attention_backward",
]


def __getattr__(name: str) -> _Any:
    """The drop-ins import their framework, so each is loaded when it is first named."""
    if name in ("diffusers", "flash_attn", "mlx", "torch", "transformers"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
