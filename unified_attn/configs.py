"""`AttentionConfig`: the sizes of a model's attention, and presets for known models."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .api import attention
from .dtypes import float_name, numpy_dtype
from .ops import scalars
from .plans import Plan

PRESETS = ("whisper_tiny", "whisper_base", "whisper_small", "decoder_self_attention", "cross_attention")

_WHISPER_POSITIONS = 1500


def _at_least_one(name: str, value: Any) -> int:
    if scalars.integer(name, value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value)


@dataclass(frozen=True)
class AttentionConfig:
    num_heads: int
    head_dim: int
    seq_len_q: int
    seq_len_kv: int
    causal: bool = False

    def __post_init__(self) -> None:
        for name in ("num_heads", "head_dim", "seq_len_q", "seq_len_kv"):
            object.__setattr__(self, name, _at_least_one(name, getattr(self, name)))
        scalars.flag("causal", self.causal)

    @classmethod
    def whisper_tiny(cls) -> "AttentionConfig":
        return cls(6, 64, _WHISPER_POSITIONS, _WHISPER_POSITIONS)

    @classmethod
    def whisper_base(cls) -> "AttentionConfig":
        return cls(8, 64, _WHISPER_POSITIONS, _WHISPER_POSITIONS)

    @classmethod
    def whisper_small(cls) -> "AttentionConfig":
        return cls(12, 64, _WHISPER_POSITIONS, _WHISPER_POSITIONS)

    @classmethod
    def decoder_self_attention(cls, seq_len: int, num_heads: int, head_dim: int) -> "AttentionConfig":
        return cls(num_heads, head_dim, seq_len, seq_len, causal=True)

    @classmethod
    def cross_attention(cls, seq_len_q: int, seq_len_kv: int, num_heads: int, head_dim: int) -> "AttentionConfig":
        return cls(num_heads, head_dim, seq_len_q, seq_len_kv)

    @property
    def scale(self) -> float:
        return self.head_dim**-0.5

    @property
    def d_model(self) -> int:
        return self.num_heads * self.head_dim

    def flops(self, batch: int = 1) -> int:
        """Of the forward pass's two products, as benchmarks count them: causal square attention has half."""
        queries = min(self.seq_len_q, self.seq_len_kv) if self.causal else self.seq_len_q
        doubled_scores = 2 * queries * self.seq_len_kv - (queries**2 if self.causal else 0)
        return 2 * _at_least_one("batch", batch) * self.d_model * doubled_scores

    def plan(self, dtype: Any = "float32", batch: int = 1, **options: Any) -> Plan:
        """Prepare `attention` on `[batch, H, T, D]` arrays of any library; `options` may name another layout."""
        element, batch = numpy_dtype(float_name(dtype)), _at_least_one("batch", batch)

        def stand_in(tokens: int) -> Any:
            axes = (tokens, self.num_heads) if options.get("layout") == "bthd" else (self.num_heads, tokens)
            shape = (tokens, self.d_model) if options.get("num_heads") else (*axes, self.head_dim)
            return np.broadcast_to(np.zeros((), element), (batch, *shape))

        arrays = tuple(map(stand_in, (self.seq_len_q, self.seq_len_kv, self.seq_len_kv)))
        return Plan(attention, arrays, {"causal": self.causal, **options}, any_library=True)
