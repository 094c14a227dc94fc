"""The tangents and second derivatives of `merge_attention`. They are element-wise, so array operators compute them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..arrays import library_of
from ..dispatch import Results
from ..dtypes import accumulator
from .arithmetic import brought
from .definition import Apply, Saved
from .softmax import SOFTMAX, SoftmaxOptions


class _Moving:
    """A merge whose parts move. All is wide, with the parts first, and a number of a row broadcasts against `outs`."""

    def __init__(self, apply: Apply, saved: Saved, touts: Any, tlses: Any) -> None:
        outs, lses = saved.operands[:2]
        self._library, self._is_bthd = library_of(outs), saved.options.layout == "bthd"
        self._dtype = self._library.dtype(outs)
        self.wide = accumulator(self._dtype)
        (self.shares,) = apply(SOFTMAX, (self.column(lses), None, None), SoftmaxOptions(0, False), saved.backend)
        outs, touts, tlses = map(self._unless_empty, (self.widened(outs), self.widened(touts), self.column(tlses)))

        self.above_out = outs - (self.shares * outs).sum(0)
        self.tlse = (self.shares * tlses).sum(0)
        self.above_tlse = tlses - self.tlse
        self.tout = (self.shares * (touts + self.above_tlse * self.above_out)).sum(0)
        self.above_tout = touts - self.tout

    def widened(self, x: Any) -> Any:
        return brought(self._library, 0.0 if x is None else x, self.wide)

    def column(self, rows: Any) -> Any:
        x = self.widened(rows)
        return x if rows is None else (x.swapaxes(-1, -2) if self._is_bthd else x)[..., None]

    def _unless_empty(self, x: Any) -> Any:
        """A part without keys may hold anything."""
        return self._library.xp.where(self.shares > 0, x, 0)

    def like_out(self, x: Any) -> Any:
        return self._library.astype(x, self._dtype)

    def like_lse(self, column: Any, like: Any = None) -> Any:
        x = column[..., 0].swapaxes(-1, -2) if self._is_bthd else column[..., 0]
        return self._library.astype(x, library_of(like).dtype(like)) if hasattr(like, "dtype") else x

    def of_gradients(self, saved: Saved, tdout: Any = None, tdlse: Any = None) -> Results:
        _, lses, dout, dlse = saved.operands
        dout, tdout, dlse, tdlse = self.widened(dout), self.widened(tdout), self.column(dlse), self.column(tdlse)
        moved = self.above_tlse * dout + tdout
        products = (moved * self.above_out + dout * self.above_tout).sum(-1, keepdims=True)
        tdlses = self.shares * (products + self.above_tlse * dlse + tdlse)
        return self.like_out(self.shares * moved), self.like_lse(tdlses, lses)


def tangent(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    moving = _Moving(apply, saved, tangents.get(0), tangents.get(1))
    return moving.like_out(moving.tout), moving.like_lse(moving.tlse)


def tangent_of_backward(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    return _Moving(apply, saved, tangents.get(0), tangents.get(1)).of_gradients(saved, tangents.get(2), tangents.get(3))


def gradient_of_backward(
    apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]
) -> dict[int, Any]:
    """The Hessian is symmetric, so the cotangents act as tangents of the parts."""
    moving = _Moving(apply, saved, *cotangents)
    found = (*moving.of_gradients(saved), moving.like_out(moving.tout), moving.like_lse(moving.tlse, saved.operands[3]))
    return dict(enumerate(found))
