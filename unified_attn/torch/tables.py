"""RoPE from FlashAttention's tables, which have a row for each position."""

from typing import Any

from torch import Tensor


def rope_options(cos: Any, sin: Any, positions: Tensor | slice, interleaved: bool) -> dict[str, Any]:
    """The options of `rope` for `[B, T, H, D]` at these positions. One that the tables lack is not turned."""
    if not isinstance(cos, Tensor) or not isinstance(sin, Tensor):
        raise TypeError(f"the cos and sin tables must be tensors, got {type(cos).__name__} and {type(sin).__name__}")
    if cos.ndim != 2 or sin.shape != cos.shape or not len(cos):
        shapes = f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        raise ValueError(f"the cos and sin tables must both be [positions, rotary_dim / 2], got shapes {shapes}")
    cos, sin = cos.detach(), sin.detach()
    if isinstance(positions, slice):
        if positions.start < 0 or positions.stop > len(cos):
            wanted = f"{positions.start} to {positions.stop - 1}"
            raise ValueError(f"the cos and sin tables have {len(cos)} rows, but the positions are {wanted}")
        cos, sin = cos[positions], sin[positions]
    else:
        rows = positions.clamp(0, len(cos) - 1)
        outside = (rows != positions).unsqueeze(-1)
        cos, sin = cos[rows].masked_fill(outside, 1), sin[rows].masked_fill(outside, 0)
    return {"cos": cos, "sin": sin, "rotary_dim": 2 * cos.shape[-1], "interleaved": interleaved, "layout": "bthd"}
