"""The attention that every contender of a case computes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...configs import AttentionConfig

# Whether query i sees key j. Each sees itself.
HOLES = {
    "scattered keys": lambda i, j: (i == j) | ((i * 7919 + j * 104729 + i * j) % 1009 < 505),
    "first keys and a window": lambda i, j: (j <= i) & ((j < 64) | (i - j < 512)),
    "scattered blocks": lambda i, j: (i // 128 * 5 - j // 128 * 5) % 17 < 4,
    "global tokens": lambda i, j: (i < 64) | (j < 64) | (abs(i - j) < 256),
}


@dataclass(frozen=True)
class Workload:
    batch: int
    heads: int
    q_len: int
    dim: int
    causal: bool = False
    dtype: str = "bfloat16"
    kv_heads: int = 0  # 0: as many as `heads`
    kv_len: int = 0  # 0: as long as `q_len`
    name: str = ""
    layout: str = "bthd"  # of the memory. Every contender gets the same [B, H, T, D] views
    padded: bool = False  # a boolean mask hides the last 0, 1/8, 2/8 and 3/8 of the keys of successive sequences
    holes: str = ""  # a key of `HOLES`: a dense boolean mask, which all heads and sequences share
    additive: bool = False  # the mask is given as a bias of 0 and -inf
    bias: bool = False  # [1, H, Tq, Tk], with no gradient
    dropout: float = 0.0
    window: int = 0  # keys that a causal query sees
    lengths: tuple[int, ...] = ()  # of sequences packed into one batch element

    def __post_init__(self) -> None:
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)
        object.__setattr__(self, "kv_len", self.kv_len or self.q_len)

    def __str__(self) -> str:
        heads = f"{self.heads}" + f"/{self.kv_heads}" * (self.kv_heads != self.heads)
        tokens = f"{self.q_len}" + f"x{self.kv_len}" * (self.kv_len != self.q_len)
        notes = {
            self.dtype: self.dtype != "bfloat16",
            "causal": self.causal,
            self.layout: self.layout != "bthd",
            "padded": self.padded,
            f"mask of {self.holes}": self.holes,
            "additive": self.additive,
            "bias": self.bias,
            f"dropout {self.dropout}": self.dropout,
            f"window {self.window}": self.window,
        }
        sizes = f"B{self.batch} H{heads} T{tokens} D{self.dim}"
        return " ".join(filter(None, [self.name, sizes, *(note for note, shown in notes.items() if shown)]))

    def key_counts(self) -> Any:
        return self.kv_len - np.arange(self.batch) % 4 * (self.kv_len // 8) * self.padded

    def visible(self, queries: Any, keys: Any) -> Any:
        """By position alone, for a causal case. The indices are arrays of any library."""
        distance = queries + (self.kv_len - self.q_len) - keys
        return (distance >= 0) & (distance < self.window) if self.window else distance >= 0

    def flops(self) -> float:
        """Of the forward pass. Hidden keys do not count."""
        if self.window:
            return 4 * self.batch * self.heads * self.dim * self.window * (self.q_len - self.window / 2)
        shapes = [(n, n) for n in self.lengths] or [(self.q_len, self.key_counts().mean().round().astype(int))]
        return sum(AttentionConfig(self.heads, self.dim, *shape, self.causal).flops(self.batch) for shape in shapes)
