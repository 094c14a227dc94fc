"""RoPE after an RMS norm of each head, as one op, and its backward pass."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays import Library, library_of
from ..dispatch import Form, Layout, Results
from ..dtypes import accumulator
from ..problems import NormedRopeOperands, NormedRopeProblem
from . import rope_angles, rope_op, scalars
from .arithmetic import as_gradient_of, brought
from .definition import Apply, Derivative, Fold, Op, Saved, replaced
from .destination import destination
from .heads import layout_of
from .operands import Operands
from .rope_form import read_rotation
from .rope_op import ROPE, RopeOptions

_WEIGHT, _DY = map(NormedRopeOperands._fields.index, ("norm_weight", "dy"))


class NormedRopeOptions(NamedTuple):
    base: float
    interleaved: bool
    rotary_dim: int | None
    layout: str
    backward: bool
    norm_eps: float | None
    weight_grad: bool


def _weight_dtype(dtype: str, of_x: str) -> str:
    return accumulator(of_x) if dtype == "float64" else dtype


def _analyse(library: Library, given: Sequence[Any], options: NormedRopeOptions) -> Form:
    operands, backward, weight_grad = (
        Operands(library, NormedRopeOperands(*given)),
        options.backward,
        options.weight_grad,
    )
    rotation = read_rotation(operands, options, "x")
    x, spec, rotary_dim, interleaved, base, _ = rotation
    if options.norm_eps is None:
        raise ValueError("norm_eps must be given with norm_weight")
    if (eps := scalars.real("norm_eps", options.norm_eps, accumulator(spec.dtype))) < 0:
        raise ValueError(f"norm_eps must not be negative, got {eps}")
    if rotary_dim == 0:
        raise ValueError("rotary_dim must be at least 2 with norm_eps, got 0")
    weight_dtype = spec.dtype
    if operands.has("norm_weight"):
        weight = operands.array("norm_weight")
        if weight.shape != (x.dim,):
            raise ValueError(f"norm_weight must have shape {(x.dim,)}, got {weight.shape}")
        operands.convert("norm_weight", weight, False, weight_dtype := _weight_dtype(weight.dtype, spec.dtype))
        operands.then("norm_weight", library.dense)
    if backward and operands.has("out"):
        raise ValueError("out cannot be given with norm_eps, as there are two gradients")

    view, token_major = x.view(library), x.token_major(spec)
    operands.then("x", view)
    if backward:
        operands.array_like("dy", spec.shape, spec.dtype, "x")
        operands.then("dy", view)
    finish, check = destination(operands, spec, view, x.unview(library))

    def of_nothing(canonical: Any) -> Results:
        dweight = library.full((x.dim,), 0, weight_dtype) if weight_grad else None
        return (library.stack([canonical.x])[0], dweight)[: 1 + backward]

    return operands.form(
        lambda specs: NormedRopeProblem(
            specs, backward, spec.dtype, rotary_dim, interleaved, base, token_major, eps, weight_grad
        ),
        lambda results, given, canonical: (*finish(results, given, canonical), *results[1:]),
        of_nothing if 0 in x.canonical else None,
        rotation.checked_with(check),
        only_views=not (operands.has("out") or rotation.check),
    )


def _layouts(library: Library, operands: Sequence[Any], options: NormedRopeOptions) -> list[Layout | None]:
    shape, dtype, _ = like_x = layout_of(library, operands[0], options.layout)
    if not options.weight_grad:
        return [like_x, None] if options.backward else [like_x]
    return [like_x, (shape[-1:], _weight_dtype(library.dtype(operands[_WEIGHT]), dtype), False)]


def _fold(operands: Sequence[Any], options: NormedRopeOptions) -> Fold | None:
    return None if options.weight_grad or rope_op.has_rows(operands) else Fold(("x", "dy"), options)


class _Parts:
    """A call as a norm and a plain RoPE, in the accumulator's dtype, for the derivatives that have no kernel."""

    def __init__(self, saved: Saved) -> None:
        self.saved, self.given = saved, NormedRopeOperands(*saved.operands)
        self.library = library_of(self.given.x)
        self.dtype = self.library.dtype(self.given.x)
        x = self.wide(self.given.x)
        self.scale = (self._mean(x * x) + saved.options.norm_eps) ** -0.5
        self.unit = x * self.scale
        self.weight = 1 if self.given.norm_weight is None else self.wide(self.given.norm_weight)

    def wide(self, x: Any) -> Any:
        return brought(self.library, x, accumulator(self.dtype))

    def like_x(self, terms: list[Any]) -> Any:
        return self.library.astype(sum(terms[1:], terms[0]), self.dtype)

    def like_weight(self, terms: list[Any]) -> Any:
        rows = sum(terms[1:], terms[0]).reshape(-1, self.unit.shape[-1])
        return as_gradient_of(self.given.norm_weight, self.library, rows)

    def rotation_of(self, x: Any) -> Saved:
        """The plain call, in this one's direction."""
        return Saved((x, *self.given[1:_WEIGHT], None), RopeOptions(*self.saved.options[:5]), self.saved.backend, ())

    def unturned_dy(self, apply: Apply) -> Any:
        operands, options, backend, _ = self.rotation_of(self.wide(self.given.dy))
        return apply(ROPE, tuple(operands), options, backend)[0]

    def slope(self, v: Any) -> Any:
        """The Jacobian of `unit`, which is symmetric, times `v`."""
        return self.scale * (v - self.unit * self._mean(self.unit * v))

    def curvature(self, v: Any, along: Any) -> Any:
        """The change of `slope(v)` as `x` moves `along`."""
        unit, change, mean = self.unit, self.slope(along), self._mean
        return -self.scale * (mean(unit * along) * self.slope(v) + change * mean(unit * v) + unit * mean(change * v))

    @staticmethod
    def _mean(x: Any) -> Any:
        return x.mean(-1)[..., None]


def _of_angles(by_slot: Collection[int]) -> list[int]:
    return [slot for slot in by_slot if slot in rope_angles.SLOTS]


def _gradient(apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]) -> dict[int, Any]:
    found = {}
    if 0 in needed or _WEIGHT in needed:
        options = replaced(saved.options, backward=True, weight_grad=_WEIGHT in needed)
        results = apply(NORMED_ROPE_BACKWARD, (*saved.operands[:_DY], cotangents[0], None), options, saved.backend)
        found = {0: results[0], _WEIGHT: results[1]}
    if slots := _of_angles(needed):
        parts = _Parts(saved)
        rotation = parts.rotation_of(parts.unit * parts.weight)
        found = {**rope_op.gradient(apply, rotation, [parts.wide(cotangents[0])], slots), **found}
    return {slot: found[slot] for slot in needed}


def _tangent(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    parts = _Parts(saved)
    terms = [parts.slope(parts.wide(tangents[0])) * parts.weight] if 0 in tangents else []
    terms += [parts.unit * parts.wide(tangents[_WEIGHT])] if _WEIGHT in tangents else []
    moving = {slot: tangents[slot] for slot in _of_angles(tangents)} | ({0: sum(terms[1:], terms[0])} if terms else {})
    return (parts.like_x([*rope_op.tangent(apply, parts.rotation_of(parts.unit * parts.weight), moving)]),)


# With g for dy turned back, the backward pass is dx = slope(weight * g) and dweight = sum(unit * g).


def _gradient_of_backward(
    apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]
) -> dict[int, Any]:
    parts = _Parts(saved)
    g, weight = parts.unturned_dy(apply), parts.weight
    of_dx = parts.library.xp.zeros_like(g) if cotangents[0] is None else parts.wide(cotangents[0])
    of_dweight = 0 if cotangents[1] is None else parts.wide(cotangents[1])
    found, change = {}, parts.slope(of_dx)
    if slots := _of_angles(needed) + [0] * (_DY in needed):
        of_g = weight * change + of_dweight * parts.unit
        found = rope_op.gradient(apply, parts.rotation_of(parts.wide(parts.given.dy)), [of_g], slots)
        found[_DY] = parts.like_x([found[0]])
    if 0 in needed:
        found[0] = parts.like_x([parts.curvature(weight * g, of_dx), parts.slope(of_dweight * g)])
    if _WEIGHT in needed:
        found[_WEIGHT] = parts.like_weight([g * change])
    return {slot: found[slot] for slot in needed}


def _tangent_of_backward(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    parts = _Parts(saved)
    g = parts.unturned_dy(apply)
    of_dx, of_dweight = [], [parts.library.xp.zeros_like(g)]
    moving = {slot: tangents[slot] for slot in _of_angles(tangents)}
    if moving := moving | ({0: parts.wide(tangents[_DY])} if _DY in tangents else {}):
        (of_g,) = rope_op.tangent(apply, parts.rotation_of(parts.wide(parts.given.dy)), moving)
        of_dx.append(parts.slope(parts.weight * of_g))
        of_dweight.append(parts.unit * of_g)
    if 0 in tangents:
        of_dx.append(parts.curvature(parts.weight * g, parts.wide(tangents[0])))
        of_dweight.append(parts.slope(parts.wide(tangents[0])) * g)
    if _WEIGHT in tangents:
        of_dx.append(parts.slope(parts.wide(tangents[_WEIGHT]) * g))
    return parts.like_x(of_dx), parts.like_weight(of_dweight) if saved.options.weight_grad else None


_SLOTS = (0, *rope_angles.SLOTS, _WEIGHT)
NORMED_ROPE = Op(
    "normed_rope",
    NormedRopeOperands._fields,
    NormedRopeOptions,
    ("y",),
    _analyse,
    _layouts,
    Derivative(_SLOTS, _gradient, _tangent, seldom=rope_angles.SLOTS),
    _fold,
)
NORMED_ROPE_BACKWARD = Op(
    "normed_rope_backward",
    NormedRopeOperands._fields,
    NormedRopeOptions,
    ("dx", "dnorm_weight"),
    _analyse,
    _layouts,
    Derivative((*_SLOTS, _DY), _gradient_of_backward, _tangent_of_backward, seldom=rope_angles.SLOTS),
    _fold,
)
