"""`rope` and its backward pass."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..angles import turns_of_freqs
from ..arrays import Library
from ..dispatch import Form, Layout, Results
from ..dtypes import FLOATS, accumulator
from ..problems import RopeOperands, RopeProblem
from . import rope_angles, scalars
from .batching import ndim
from .definition import Apply, Call, Derivative, Fold, Op, Saved, first
from .destination import destination
from .heads import LAYOUTS, Heads, layout_of
from .operands import Operands, per_batch, reshaper, uploaded

_MAX_POSITION = 2**61  # a position plus an offset fits in 64 bits


class RopeOptions(NamedTuple):
    base: float
    interleaved: bool
    rotary_dim: int | None
    layout: str
    backward: bool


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
    out: Any = None,
    backend: str | None = None,
) -> Call:
    """Rotary position embedding: turn pair `i` of the token at position `p` by `p * base ** (-2i / rotary_dim)`."""
    operands = (x, positions, offset, freqs, cos, sin, out)
    return ROPE, operands, RopeOptions(base, interleaved, rotary_dim, layout, False), backend, first


def describe_rope_backward(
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
) -> Call:
    """The gradient of `x`: the transpose of `rope` with the same options, applied to `dy`."""
    operands = (dy, positions, offset, freqs, cos, sin, out)
    return ROPE, operands, RopeOptions(base, interleaved, rotary_dim, layout, True), backend, first


def _analyse(library: Library, given: Sequence[Any], options: RopeOptions) -> Form:
    base, interleaved, given_dim, layout, backward = options
    base, interleaved = scalars.positive("base", base), scalars.flag("interleaved", interleaved)
    operands = Operands(library, RopeOperands(*given))
    label = "dy" if backward else "x"
    spec = operands.array("x", label)
    x = Heads.of(label, spec.shape, scalars.choice("layout", layout, LAYOUTS))
    rotary_dim = x.dim if given_dim is None else scalars.integer("rotary_dim", given_dim)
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
        only_views=not operands.has("out"),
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
            operands.then("freqs", lambda freqs: uploaded(library, "freqs", _turns(freqs)))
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


def _layouts(library: Library, operands: Sequence[Any], options: RopeOptions) -> list[Layout]:
    return [layout_of(library, operands[0], options.layout)]


def _fold(operands: Sequence[Any], options: RopeOptions) -> Fold | None:
    given = RopeOperands(*operands)
    has_rows = ndim(given.positions) > 1 or ndim(given.offset) > 0 or ndim(given.cos) > 2
    return None if has_rows else Fold(("x",), options)


def _gradient(apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]) -> dict[int, Any]:
    operands, (base, interleaved, rotary_dim, layout, backward), backend, _ = saved
    transposed = RopeOptions(base, interleaved, rotary_dim, layout, not backward)
    (dx,) = apply(ROPE, (cotangents[0], *operands[1:]), transposed, backend)
    if len(needed) == 1 and 0 in needed:
        return {0: dx}
    return {0: dx, **rope_angles.Angles(saved).gradients(cotangents[0], dx, [slot for slot in needed if slot])}


def _tangent(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    def turned(x: Any) -> Any:
        return apply(ROPE, (x, *saved.operands[1:]), saved.options, saved.backend)[0]

    def turned_by(x: Any, cos: Any, sin: Any) -> Any:
        return apply(ROPE, tuple(RopeOperands(x, offset=0, cos=cos, sin=sin)), saved.options, saved.backend)[0]

    terms = [turned(tangents[0])] if 0 in tangents else []
    if of_angles := {slot: x for slot, x in tangents.items() if slot}:
        terms.append(rope_angles.Angles(saved).tangent(of_angles, turned_by, lambda: turned(saved.operands[0])))
    return (sum(terms[1:], terms[0]),)


ROPE = Op(
    "rope",
    RopeOperands._fields,
    RopeOptions,
    ("y",),
    _analyse,
    _layouts,
    Derivative((0, *rope_angles.SLOTS), _gradient, _tangent, seldom=rope_angles.SLOTS, forgets=(0,)),
    _fold,
)
