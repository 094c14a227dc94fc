"""RoPE's derivatives with respect to what sets its angles: `positions`, `offset` and `freqs`, or `cos` and `sin`."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..arrays import library_of
from ..dtypes import accumulator
from ..problems import RopeOperands
from .arithmetic import as_gradient_of, brought
from .definition import Saved
from .heads import Heads

POSITIONS, OFFSET, FREQS, COS, SIN = map(RopeOperands._fields.index, ("positions", "offset", "freqs", "cos", "sin"))
SLOTS = (POSITIONS, OFFSET, FREQS, COS, SIN)


class Angles:
    """Those of one call. A pair `(a, b)` turns into `(a cos - b sin, a sin + b cos)`; backward negates the sine."""

    def __init__(self, saved: Saved) -> None:
        self.given, self.options = RopeOperands(*saved.operands), saved.options
        self.library = library_of(self.given.x)
        self.heads = Heads.of("x", tuple(self.given.x.shape), self.options.layout)
        self.pairs = (self.heads.dim if self.options.rotary_dim is None else int(self.options.rotary_dim)) // 2
        self.wide = accumulator(self.library.dtype(self.given.x))

    def gradients(self, dy: Any, dx: Any, needed: Collection[int]) -> dict[int, Any]:
        has_tables = self.given.cos is not None
        (a, b), (da, db) = self._halves(self.given.x), self._halves(dy if has_tables else dx)
        cross = (db * a - da * b).sum(1) * (-1 if self.options.backward else 1)  # [B, T, pairs], of the sine or angle

        def rows(slot: int) -> Any:
            if has_tables:
                return (da * a + db * b).sum(1) if slot == COS else cross
            if slot == FREQS:
                return (cross * self._positions()).sum(1)
            return (cross * self._freqs()).sum(2 if slot == POSITIONS else (1, 2))

        return {slot: as_gradient_of(self.given[slot], self.library, rows(slot)) for slot in needed}

    def tangent(self, tangents: Mapping[int, Any], turn: Callable[[Any, Any, Any], Any], y: Callable[[], Any]) -> Any:
        """`turn(x, cos, sin)` is RoPE with these tables, and `y()` the call's own result."""
        zeros = self.library.full((self.heads.batch, self.heads.tokens, self.pairs), 0, self.wide)
        if self.given.cos is not None:
            x = self.given.x
            cos, sin = (
                zeros + self._wide(tangents.get(slot, zeros)).reshape(-1, *zeros.shape[1:]) for slot in (COS, SIN)
            )
        else:
            x, cos, sin = y(), zeros, zeros
            for slot, tangent in tangents.items():
                if slot == FREQS:
                    sin = sin + self._positions() * self._wide(tangent)
                else:
                    sin = sin + self._by_token(tangent, slot) * self._freqs()
        return turn(x, cos, sin) - turn(x, zeros, zeros)  # the second takes away the elements that pass through

    def _wide(self, x: Any) -> Any:
        return brought(self.library, x, self.wide)

    def _halves(self, x: Any) -> tuple[Any, Any]:
        """The first and the second element of each pair, as `[B, H, T, pairs]`."""
        view, pairs = self.heads.view(self.library), self.pairs
        x = self._wide(view(x) if view else x)
        if self.options.interleaved:
            return x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        return x[..., :pairs], x[..., pairs : 2 * pairs]

    def _by_token(self, x: Any, slot: int) -> Any:
        """Positions or offsets, as `[B|1, T|1, 1]`."""
        x = self._wide(x)
        return x.reshape(math.prod(x.shape[:-1]), self.heads.tokens, 1) if slot == POSITIONS else x.reshape(-1, 1, 1)

    def _positions(self) -> Any:
        positions = self.library.arange(self.heads.tokens) if self.given.positions is None else self.given.positions
        return self._by_token(positions, POSITIONS) + self._by_token(self.given.offset, OFFSET)

    def _freqs(self) -> Any:
        if self.given.freqs is not None:
            return self._wide(self.given.freqs)
        return float(self.options.base) ** (self._wide(self.library.arange(self.pairs)) / -self.pairs)
