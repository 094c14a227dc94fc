"""RoPE without a norm, as an op. Its backward pass is the same op."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays import Library
from ..dispatch import Form, Layout, Results
from ..problems import RopeOperands, RopeProblem
from . import rope_angles
from .batching import ndim
from .definition import Apply, Derivative, Fold, Op, Saved
from .destination import destination
from .heads import layout_of
from .operands import Operands
from .rope_form import read_rotation


class RopeOptions(NamedTuple):
    base: float
    interleaved: bool
    rotary_dim: int | None
    layout: str
    backward: bool


def _analyse(library: Library, given: Sequence[Any], options: RopeOptions) -> Form:
    operands, backward = Operands(library, RopeOperands(*given)), options.backward
    rotation = read_rotation(operands, options, "dy" if backward else "x")
    x, spec, rotary_dim, interleaved, base, _ = rotation
    view = x.view(library)
    operands.then("x", view)
    finish, check = destination(operands, spec, view, x.unview(library))
    unchanged, token_major = 0 in x.canonical or rotary_dim == 0, x.token_major(spec)
    return operands.form(
        lambda specs: RopeProblem(specs, backward, spec.dtype, rotary_dim, interleaved, base, token_major),
        finish,
        (lambda canonical: (library.stack([canonical.x])[0],)) if unchanged else None,
        rotation.checked_with(check),
        only_views=not (operands.has("out") or rotation.check),
    )


def _layouts(library: Library, operands: Sequence[Any], options: RopeOptions) -> list[Layout]:
    return [layout_of(library, operands[0], options.layout)]


def has_rows(operands: Sequence[Any]) -> bool:
    """Whether the angles have an axis for the batch or the heads."""
    positions, offset, _, cos = operands[1:5]
    return ndim(positions) > 1 or ndim(offset) > 0 or ndim(cos) > 2


def _fold(operands: Sequence[Any], options: RopeOptions) -> Fold | None:
    return None if has_rows(operands) else Fold(("x",), options)


def gradient(apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]) -> dict[int, Any]:
    operands, (base, interleaved, rotary_dim, layout, backward), backend, _ = saved
    transposed = RopeOptions(base, interleaved, rotary_dim, layout, not backward)
    (dx,) = apply(ROPE, (cotangents[0], *operands[1:]), transposed, backend)
    if len(needed) == 1 and 0 in needed:
        return {0: dx}
    return {0: dx, **rope_angles.Angles(saved).gradients(cotangents[0], dx, [slot for slot in needed if slot])}


def tangent(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    def turned(x: Any) -> Any:
        return apply(ROPE, (x, *saved.operands[1:]), saved.options, saved.backend)[0]

    def turned_by(operands: RopeOperands) -> Any:
        return apply(ROPE, tuple(operands), saved.options, saved.backend)[0]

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
    Derivative((0, *rope_angles.SLOTS), gradient, tangent, seldom=rope_angles.SLOTS, forgets=(0,)),
    _fold,
)
