"""`rope` and its backward pass."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..angles import turns_of_freqs
from ..arrays import Gradient, Library
from ..arrays.base import Saved
from ..dispatch import Form, Op
from ..dtypes import FLOATS, accumulator
from ..problems import RopeOperands, RopeProblem
from . import scalars
from .destination import destination
from .heads import LAYOUTS, Heads
from .operands import Operands, per_batch, reshaper

_MAX_POSITION = 2**61  # a position plus an offset fits in 64 bits


def rope(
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
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """Rotary position embedding: turn pair `i` of the token at position `p` by `p * base ** (-2i / rotary_dim)`."""
    operands = (x, positions, offset, freqs, cos, sin, out)
    return ROPE(operands, (base, interleaved, rotary_dim, layout, False), backend)[0]


def rope_backward(
    dy: Any,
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
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """The gradient of `x`: the transpose of `rope` with the same options, applied to `dy`."""
    operands = (dy, positions, offset, freqs, cos, sin, out)
    return ROPE(operands, (base, interleaved, rotary_dim, layout, True), backend)[0]


def _analyse(library: Library, given: Sequence[Any], options: Sequence[Any]) -> Form:
    base, interleaved, rotary_dim, layout, backward = options
    base, interleaved = scalars.positive("base", base), scalars.flag("interleaved", interleaved)
    operands = Operands(library, RopeOperands(*given))
    label = "dy" if backward else "x"
    spec = operands.array("x", label)
    x = Heads.of(label, spec.shape, scalars.choice("layout", layout, LAYOUTS))
    rotary_dim = x.dim if rotary_dim is None else scalars.integer("rotary_dim", rotary_dim)
    if rotary_dim % 2 or not 0 <= rotary_dim <= x.dim:
        raise ValueError(f"rotary_dim must be even and between 0 and the head dim, {x.dim}, got {rotary_dim}")

    if operands.has("cos") or operands.has("sin"):
        _read_tables(operands, x, rotary_dim // 2, accumulator(spec.dtype))
    else:
        _read_angles(operands, x, rotary_dim // 2)
    view = x.view(library)
    operands.then("x", view)
    finish, check = destination(operands, spec, view, x.unview(library))
    unchanged, token_major = 0 in x.canonical or rotary_dim == 0, x.token_major(spec)
    return operands.form(
        lambda specs: RopeProblem(specs, backward, spec.dtype, rotary_dim, interleaved, base, token_major),
        finish,
        (lambda canonical: (library.stack([canonical.x])[0],)) if unchanged else None,
        check,
        None if operands.has("out") else [x.layout(spec.dtype, token_major)],
    )


def _read_angles(operands: Operands, x: Heads, pairs: int) -> None:
    library = operands.library
    operands.offset("offset", x.lead, "int64", _MAX_POSITION)
    if operands.has("positions"):
        shared = [(x.tokens,), (1, x.tokens)]
        rows = 1 if operands.shape("positions") in shared else x.batch
        shapes = shared + per_batch(x.lead, x.tokens)
        operands.integers("positions", shapes, (rows, x.tokens), "int64", (-_MAX_POSITION, _MAX_POSITION))
    if operands.has("freqs"):
        spec, on_host = operands.numbers("freqs", [(pairs,)])
        if on_host:
            operands.then("freqs", _turns, library.from_numpy)
        else:
            operands.convert("freqs", spec, on_host, accumulator(spec.dtype))
            operands.then("freqs", library.dense)


def _turns(freqs: NDArray[Any]) -> NDArray[np.int64]:
    freqs = freqs.astype(np.float64)
    if not np.isfinite(freqs).all():
        raise ValueError(f"freqs must be finite, got {freqs[~np.isfinite(freqs)][0]}")
    return turns_of_freqs(tuple(freqs.tolist()))


def _read_tables(operands: Operands, x: Heads, pairs: int, wide: str) -> None:
    if not (operands.has("cos") and operands.has("sin")):
        raise ValueError("cos and sin must be given together, got only one of them")
    for name in ("positions", "freqs"):
        if operands.has(name):
            raise ValueError(f"{name} cannot be given with cos and sin, which already hold the angles")
    operands.then("offset", _no_offset)

    shared = [(x.tokens, pairs), (1, x.tokens, pairs)]
    cos, cos_on_host = operands.numbers("cos", shared + per_batch(x.lead, x.tokens, pairs))
    sin, sin_on_host = operands.numbers("sin", [cos.shape])
    as_they_are = cos.dtype == sin.dtype and cos.dtype in FLOATS and cos.dtype != "float64"
    canonical = (1 if cos.shape in shared else x.batch, x.tokens, pairs)
    for name, spec, on_host in (("cos", cos, cos_on_host), ("sin", sin, sin_on_host)):
        operands.convert(name, spec, on_host, spec.dtype if as_they_are else wide)
        operands.then(name, reshaper(operands.library, spec.shape, canonical))


def _no_offset(offset: Any) -> None:
    if not isinstance(offset, int | np.integer) or offset != 0:
        raise ValueError("offset cannot be given with cos and sin, which already hold the angles")


def _backward(saved: Saved, cotangents: Sequence[Any], needed: Collection[int]) -> dict[int, Any]:
    *options, backward = saved.options
    return {0: ROPE((cotangents[0], *saved.operands[1:]), (*options, not backward), saved.backend)[0]}


ROPE = Op("rope", _analyse, Gradient(_backward, slots=(0,), forgets=(0,)))
