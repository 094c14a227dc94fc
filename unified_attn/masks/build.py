"""The table and the bits of a traced mask function, on the device of an array library.

CUDA has kernels for it (`on_cuda.py`). Elsewhere, and for what those refuse, the library's own operators do the same.
What depends on only the query or only the key is computed once for each token. Bounds on the rest decide most blocks
whole, and only the others are computed score by score. Both steps go piece by piece, so that memory stays small.
"""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Library
from ..errors import UnsupportedError
from ..expressions import Graph
from ..functions.captured import brought_to, check_readable
from ..functions.evaluation import Evaluator
from ..functions.structures import parse
from ..functions.tracer import Trace
from ..problems import BIT_BLOCK, Shape
from . import on_cuda
from .bounds import BlockBounds

MAX_BLOCKS_WITHOUT_WAITING = 2**19  # their bits take 256 MB

_BOUNDED_AT_ONCE = 2**19  # blocks
_FILLED_AT_ONCE, _FILLED_AT_ONCE_ON_A_CPU = 2048, 256


class Tables(NamedTuple):
    """`AttentionOperands.mask_blocks` and `mask_bits`."""

    blocks: Any
    bits: Any


def table_shape(graph: Graph, shape: Shape) -> Shape:
    """For scores of `shape`. An axis that the function does not use has one entry."""
    used = graph.inputs_of(graph.result)
    rows, columns = ((length + BIT_BLOCK - 1) // BIT_BLOCK for length in shape[2:])
    return shape[0] if "b" in used else 1, shape[1] if "h" in used else 1, rows, columns


def check_room_for_all(table: Shape) -> None:
    if math.prod(table) > MAX_BLOCKS_WITHOUT_WAITING:
        raise UnsupportedError(
            f"a mask that is built inside a CUDA graph, torch.compile or mx.compile may have at most "
            f"{MAX_BLOCKS_WITHOUT_WAITING:,} blocks of {BIT_BLOCK} x {BIT_BLOCK} scores, got {math.prod(table):,}: "
            "build it beforehand with block_mask(..., like=q), or choose whole blocks with block_size"
        )


def build(library: Library, trace: Trace, shape: Shape, has_room: bool = False) -> tuple[Tables, bool]:
    """Also whether it waited for the device. If not, every block has room for bits.

    A caller that makes such room anyway says `has_room`, and the kernels then have no reason to wait.
    """
    graph = parse(trace.structure)
    table = table_shape(graph, shape)
    if 0 in table:
        return Tables(library.full(table, 0, "int32"), None), True
    with library.computing(), np.errstate(all="ignore"):
        arrays = [brought_to(library, x) for x in trace.arrays]
        for x in arrays:
            check_readable(x)
        if not (can_wait := library.can_wait_for(arrays)):
            check_room_for_all(table)
        if on_cuda.has_kernels(library):
            with contextlib.suppress(UnsupportedError):
                waits = can_wait and not has_room
                return Tables(*on_cuda.build(library, graph, trace, arrays, shape, table, waits)), waits
        builder = _Builder(Evaluator(library, graph, trace.integers, trace.reals, arrays), shape, table)
        return builder.sparse() if can_wait else builder.with_room_for_all(), can_wait


class _Builder:
    def __init__(self, evaluator: Evaluator, shape: Shape, table: Shape) -> None:
        self._evaluator, self._table = evaluator, table
        self._library = library = evaluator.library
        self._chunk = _FILLED_AT_ONCE_ON_A_CPU if library.device == "cpu" else _FILLED_AT_ONCE
        graph = evaluator.graph
        sides = graph.sides()
        mixed = [index for index, side in sides.items() if side == "ij"]
        border = {graph.result, *(arg for index in mixed for arg in graph.nodes[index].args)}.difference(mixed)

        inputs = {}
        for axis, name in enumerate("bhij"):
            if name in graph.inputs_of(graph.result):
                inputs[name] = self._indices(axis, shape[axis])
        values = evaluator.run(border, inputs, {})
        # Each is `[B|1, H|1, blocks, 64]` if it depends on "i" or "j", and else broadcasts against `[B, H, 1, 1]`.
        self._border = {index: (sides[index], x) for index, x in values.items()}
        self._bounds = BlockBounds(evaluator, mixed, max(shape))
        self._weights = library.full((), 1, "int32") << library.arange(32)

    def _indices(self, axis: int, length: int) -> Any:
        """The last token stands in for those past it, which then change no block's verdict."""
        if axis < 2:
            return self._library.arange(length).reshape((-1, 1, 1, 1) if axis == 0 else (1, -1, 1, 1))
        tokens = self._library.arange(self._table[axis] * BIT_BLOCK)
        return (self._library.clip(tokens, 0, length - 1) if length % BIT_BLOCK else tokens).reshape(
            1, 1, -1, BIT_BLOCK
        )

    def sparse(self) -> Tables:
        library, (batch, heads, rows, columns) = self._library, self._table
        blocks, bits, count = library.full(self._table, 0, "int32"), [], 0
        ranges = {index: self._range(index) for index in self._border}
        step = max(_BOUNDED_AT_ONCE // (batch * heads * columns), 1)
        for start in range(0, rows, step):
            stripe = slice(start, min(start + step, rows))
            given = {
                index: tuple(x[:, :, stripe] for x in ends) if step < rows and self._border[index][0] == "i" else ends
                for index, ends in ranges.items()
            }
            must, may = self._bounds.of_result(given)
            blocks[:, :, stripe] = must
            undecided = library.nonzero(library.broadcast_to(may & ~must, (batch, heads, stripe.stop - start, columns)))
            for first in range(0, undecided[0].shape[0], self._chunk):
                b, h, row, column = (x[first : first + self._chunk] for x in undecided)
                row = row + start if start else row
                words = self._words(b, h, row, column)
                is_full, is_partial = self._verdicts(words)
                (partial,) = library.nonzero(is_partial)
                entries = library.astype(is_full, "int32")
                if found := partial.shape[0]:
                    entries[partial] = library.arange(found) + (count + 2)
                    bits.append(words[partial])
                    count += found
                blocks[b, h, row, column] = entries
                library.finish([blocks, *bits[-1:]])
            library.finish([blocks])
        return Tables(blocks, _joined(library, bits) if bits else None)

    def with_room_for_all(self) -> Tables:
        library, (_, heads, rows, columns) = self._library, self._table
        numbers = library.arange(math.prod(self._table))
        place = numbers // (heads * rows * columns), numbers // (rows * columns) % heads
        places = *place, numbers // columns % rows, numbers % columns
        starts = range(0, numbers.shape[0], self._chunk)
        bits = _joined(library, [self._words(*(x[at : at + self._chunk] for x in places)) for at in starts])
        is_full, is_partial = self._verdicts(bits)
        blocks = library.xp.where(is_partial, numbers + 2, library.astype(is_full, "int32"))
        return Tables(blocks.reshape(self._table), bits)

    def _range(self, index: int) -> Any:
        """A node's bounds in each block."""
        (side, x), xp = self._border[index], self._library.xp
        kind = self._evaluator.graph.nodes[index].type
        if not side or kind == "float":
            return x, x
        reductions = (
            (xp.all, xp.any) if kind == "bool" else (xp.amin, xp.amax) if hasattr(xp, "amin") else (xp.min, xp.max)
        )
        return tuple(reduce(x, -1)[..., None] if side == "i" else reduce(x, -1)[:, :, None] for reduce in reductions)

    def _words(self, b: Any, h: Any, row: Any, column: Any) -> Any:
        """The `[N, 64, 2]` bits of N blocks."""
        library, known = self._library, {}
        for index, (side, x) in self._border.items():
            if x.ndim == 4:
                own = row if side == "i" else column if side else 0
                x = x[b if x.shape[0] > 1 else 0, h if x.shape[1] > 1 else 0, own]
                x = x.reshape(-1, 1, BIT_BLOCK) if side == "j" else x.reshape(-1, BIT_BLOCK if side else 1, 1)
            known[index] = x
        result = self._evaluator.graph.result
        keep = library.broadcast_to(
            self._evaluator.run([result], {}, known)[result], (b.shape[0], BIT_BLOCK, BIT_BLOCK)
        )
        return library.packed_bits(keep.reshape(-1, BIT_BLOCK, 2, 32), self._weights)

    def _verdicts(self, words: Any) -> tuple[Any, Any]:
        """Whether each block is all visible, and whether it is partly so."""
        xp, flat = self._library.xp, words.reshape(-1, 2 * BIT_BLOCK)
        is_full = xp.all(flat == -1, -1)
        return is_full, xp.any(flat != 0, -1) ^ is_full


def _joined(library: Library, parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else library.xp.concatenate(parts)
