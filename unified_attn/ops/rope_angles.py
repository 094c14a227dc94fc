"""RoPE's derivatives with respect to what sets its angles: `positions`, `offset` and `freqs`, or `cos` and `sin`."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..arrays import library_of
from ..dtypes import FLOATS, accumulator
from ..errors import UnsupportedError
from ..problems import RopeOperands
from .arithmetic import as_gradient_of, brought
from .definition import Saved
from .heads import Heads
from .rope_tables import Tables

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
        self._refuse_rows(needed)
        has_tables = self.given.cos is not None
        (a, b), (da, db) = self._halves(self.given.x), self._halves(dy if has_tables else dx)
        cross = (db * a - da * b) * (-1 if self.options.backward else 1)  # [B, H, T, pairs], of the sine or angle

        def rows(slot: int) -> Any:
            if has_tables:
                return self._as_table(da * a + db * b if slot == COS else cross)
            if slot == FREQS:
                return (cross.sum(1) * self._positions()).sum(1)
            return (cross.sum(1) * self._freqs()).sum(2 if slot == POSITIONS else (1, 2))

        return {slot: as_gradient_of(self.given[slot], self.library, rows(slot)) for slot in needed}

    def tangent(self, tangents: Mapping[int, Any], turn: Callable[[RopeOperands], Any], y: Callable[[], Any]) -> Any:
        """`turn` is RoPE with the call's options, and `y()` the call's own result."""
        if self.given.cos is not None:
            self._refuse_rows([slot for slot in tangents if self._is_float(slot)])
            x, positions, offset = self.given[:FREQS]
            zeros = self.library.xp.zeros_like(self._wide(self.given.cos))
            cos, sin = (self._wide(tangents.get(slot, zeros)) for slot in (COS, SIN))
        else:
            zeros = self.library.full((self.heads.tokens, self.pairs), 0, self.wide)
            x, positions, offset, sin = y(), None, 0, zeros[None]
            for slot, tangent in tangents.items():
                if slot == FREQS:
                    sin = sin + self._positions() * self._wide(tangent)
                else:
                    sin = sin + self._by_token(tangent, slot) * self._freqs()
            cos = self.library.xp.zeros_like(sin)
        moved = turn(RopeOperands(x, positions, offset, cos=cos, sin=sin))
        return moved - turn(RopeOperands(x, positions, offset, cos=zeros, sin=zeros))  # the elements that pass through

    def _is_float(self, slot: int) -> bool:
        return library_of(self.given[slot]).dtype(self.given[slot]) in FLOATS

    def _refuse_rows(self, slots: Collection[int]) -> None:
        if self.given.cos is not None and (POSITIONS in slots or OFFSET in slots):
            raise UnsupportedError("positions and offset have no derivative where they pick rows of cos and sin")

    def _as_table(self, terms: Any) -> Any:
        """From `[B, H, T, pairs]`, the sum of those that each entry of a table was used for."""
        library, given, batch = self.library, self.given, self.heads.batch
        tables = Tables.of(tuple(self._wide(given.cos).shape), self.heads, self.pairs)
        terms = terms.sum(1)[:, None] if tables.heads == 1 else terms
        if given.positions is None and tables.rows == self.heads.tokens:
            terms = terms.sum(0)[None] if tables.batch == 1 else terms
        else:
            rows = library.clip(self._positions("int64")[..., 0], 0, tables.rows - 1)
            sequences = library.astype(library.arange(batch), "int64")[:, None] % tables.batch
            by_token = library.swapaxes(terms, 1, 2).reshape(-1, tables.heads, self.pairs)
            sums = library.sums_at((sequences * tables.rows + rows).reshape(-1), by_token, tables.batch * tables.rows)
            terms = library.swapaxes(sums.reshape(tables.batch, tables.rows, tables.heads, self.pairs), 1, 2)
        return tables.as_given(library, terms, self.options.interleaved)

    def _wide(self, x: Any) -> Any:
        return brought(self.library, x, self.wide)

    def _halves(self, x: Any) -> tuple[Any, Any]:
        """The first and the second element of each pair, as `[B, H, T, pairs]`."""
        view, pairs = self.heads.view(self.library), self.pairs
        x = self._wide(view(x) if view else x)
        if self.options.interleaved:
            return x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        return x[..., :pairs], x[..., pairs : 2 * pairs]

    def _by_token(self, x: Any, slot: int, dtype: str | None = None) -> Any:
        """Positions or offsets, as `[B|1, T|1, 1]`."""
        x = brought(self.library, x, dtype or self.wide)
        return x.reshape(math.prod(x.shape[:-1]), self.heads.tokens, 1) if slot == POSITIONS else x.reshape(-1, 1, 1)

    def _positions(self, dtype: str | None = None) -> Any:
        positions = self.library.arange(self.heads.tokens) if self.given.positions is None else self.given.positions
        return self._by_token(positions, POSITIONS, dtype) + self._by_token(self.given.offset, OFFSET, dtype)

    def _freqs(self) -> Any:
        if self.given.freqs is not None:
            return self._wide(self.given.freqs)
        return float(self.options.base) ** (self._wide(self.library.arange(self.pairs)) / -self.pairs)
