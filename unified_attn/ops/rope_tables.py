"""RoPE's `cos` and `sin`, in the shapes that models keep them in."""

import math
from typing import Any, NamedTuple

from ..arrays import Library
from ..problems import Shape
from .heads import Heads
from .operands import per_batch


class Tables(NamedTuple):
    """Their axes. Kernels see `[batch, heads, rows, pairs]`."""

    batch: int  # 1 if all sequences share them
    heads: int  # likewise
    rows: int
    width: int  # the number of pairs, or twice that
    rows_first: bool  # the caller's rows come before its heads

    @classmethod
    def of(cls, shape: Shape, x: Heads, pairs: int) -> "Tables":
        """Only a table with as many axes as `x` has one for the heads."""
        has_heads = len(shape) == len(x.shape) > 2 and shape[:-1] != (1, x.tokens)
        rows_first = x.form == "bthd" or not has_heads
        if has_heads:
            lead, heads, rows = shape[:-3], shape[-2 if rows_first else -3], shape[-3 if rows_first else -2]
        else:
            lead, heads, rows = shape[:-2], 1, shape[-2] if len(shape) > 1 else 0
        batch = math.prod(lead)
        fits_batch = batch == 1 or lead in per_batch(x.lead)
        if len(shape) < 2 or not fits_batch or heads not in (1, x.heads) or shape[-1] not in (pairs, 2 * pairs):
            raise ValueError(
                f"cos must be [rows, width], [B, rows, width] or have the axes of x, {x.shape}, with a width of "
                f"{pairs} or {2 * pairs}, and 1 for a batch or heads that share it, got {shape}"
            )
        return cls(batch, heads, rows, shape[-1], rows_first)

    def canonical(self, library: Library, table: Any, pairs: int, interleaved: bool) -> Any:
        """A view. Of an angle's two entries in a table of full width, it has the first."""
        if self.rows_first:
            table = library.swapaxes(library.reshape(table, (self.batch, self.rows, self.heads, self.width)), 1, 2)
        else:
            table = library.reshape(table, (self.batch, self.heads, self.rows, self.width))
        return table if self.width == pairs else table[..., ::2] if interleaved else table[..., :pairs]

    def as_given(self, library: Library, table: Any, interleaved: bool) -> Any:
        """The transpose of `canonical`, up to a reshape."""
        if table.shape[-1] != self.width:
            table = library.xp.stack([table, library.xp.zeros_like(table)], -1 if interleaved else -2)
        return library.swapaxes(table, 1, 2) if self.rows_first else table
