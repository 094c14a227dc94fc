"""`rope` and its backward pass."""

from typing import Any, NamedTuple

from ..dispatch import Results
from .definition import Call, first
from .normed_rope import NORMED_ROPE, NORMED_ROPE_BACKWARD, NormedRopeOptions
from .rope_op import ROPE, RopeOptions


class RopeGradients(NamedTuple):
    dx: Any
    dnorm_weight: Any  # None without a `norm_weight`


def describe_rope(
    x: Any,
    positions: Any = None,
    *,
    base: float = 10000.0,
    interleaved: bool = True,
    offset: Any = 0,
    rotary_dim: int | None = None,
    freqs: Any = None,
    cos: Any = None,
    sin: Any = None,
    layout: str = "bhtd",
    norm_eps: float | None = None,
    norm_weight: Any = None,
    out: Any = None,
    backend: str | None = None,
) -> Call:
    """Rotary position embedding: turn pair `i` of the token at position `p` by `p * base ** (-2i / rotary_dim)`.

    With `norm_eps`, each head's vector is first divided by its root mean square, and multiplied by any `norm_weight`.
    """
    if norm_eps is None and norm_weight is None:
        operands = (x, positions, offset, freqs, cos, sin, out)
        return ROPE, operands, RopeOptions(base, interleaved, rotary_dim, layout, False), backend, first
    options = NormedRopeOptions(base, interleaved, rotary_dim, layout, False, norm_eps, False)
    return NORMED_ROPE, (x, positions, offset, freqs, cos, sin, norm_weight, None, out), options, backend, first


def describe_rope_backward(
    dy: Any,
    positions: Any = None,
    *,
    x: Any = None,
    base: float = 10000.0,
    interleaved: bool = True,
    offset: Any = 0,
    rotary_dim: int | None = None,
    freqs: Any = None,
    cos: Any = None,
    sin: Any = None,
    layout: str = "bhtd",
    norm_eps: float | None = None,
    norm_weight: Any = None,
    out: Any = None,
    backend: str | None = None,
) -> Call:
    """The gradient of `x`: the transpose of `rope` with the same options, applied to `dy`.

    With `norm_eps` it needs the forward pass's `x`, and returns `(dx, dnorm_weight)`.
    """
    if norm_eps is None and norm_weight is None:
        operands = (dy, positions, offset, freqs, cos, sin, out)
        return ROPE, operands, RopeOptions(base, interleaved, rotary_dim, layout, True), backend, first
    if x is None:
        raise ValueError("x must be given with norm_eps: the norm's gradient depends on the forward pass's input")
    options = NormedRopeOptions(base, interleaved, rotary_dim, layout, True, norm_eps, norm_weight is not None)
    return NORMED_ROPE_BACKWARD, (x, positions, offset, freqs, cos, sin, norm_weight, dy, out), options, backend, _named


def _named(results: Results) -> RopeGradients:
    return RopeGradients(*results)
