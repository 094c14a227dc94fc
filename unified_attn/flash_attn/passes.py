"""flash-attn's two passes without autograd. They are private there, but diffusers takes it for broken without them."""

from typing import Any

from torch import Tensor

from ..api import attention, attention_backward
from ..arrays import library_of
from ..torch.counted import counted
from ..torch.flash import flash_options


def _wrapped_flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, `lse`, an empty tensor in place of the weights, and the `rng_state` of the backward pass."""
    window = (window_size_left, window_size_right)
    options = flash_options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False, False)
    library = library_of(q)
    seed = library.draw_seed() if dropout_p else library.full((1,), 0, "int64")
    options |= {"return_lse": True, "seed": seed if dropout_p else None}
    out, lse = counted(attention, q, k, v, layout="bthd", **options)
    return out, lse, out.new_empty(0), seed


def _wrapped_flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Any = None,
) -> None:
    """Writes the gradients into `dq`, `dk` and `dv`."""
    window = (window_size_left, window_size_right)
    options = flash_options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic, False)
    seed = rng_state if dropout_p else None
    gradients = attention_backward(dout, q, k, v, out, softmax_lse, layout="bthd", seed=seed, **options)
    for destination, gradient in zip((dq, dk, dv), gradients, strict=False):
        destination.copy_(gradient)
