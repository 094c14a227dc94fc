"""`BlockMask`: a sparse mask, ready for any number of calls. Dynamo traces all but its descriptions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import NUMPY, Library, library_of
from ..functions.captured import brought_to
from ..functions.tracer import Trace, trace_mask
from ..problems import BIT_BLOCK, Shape
from .build import Tables, build

_PICTURE_SIDE = 16  # characters, at most, down the picture; each is drawn twice across
_SHADES = "·░▒▓█"
_BITS_IN_A_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint8)


def _built_for(like: Any, trace: Trace, shape: Shape) -> tuple[Tables, bool]:
    """The tables on the device of the array `like`, and whether they may be kept beyond the current trace or graph."""
    if library_of(like).name == "torch":
        from .torch_op import build_for_tensor

        return build_for_tensor(like, trace, shape)
    return build(library_of(like), trace, shape)


def _place(library: Library) -> str:
    return f"{library.name} {library.device} {library.index}"


class BlockMask:
    """Which keys each query sees, block by block. `block_mask` makes one, and `attention` takes it as `mask`."""

    def __init__(self, shape: Shape, block_size: tuple[int, int], source: Tables | Trace) -> None:
        """A trace reads no array here, and is built for each device when it is first used there."""
        self._shape, self._block_size = shape, block_size
        self._trace = source if isinstance(source, Trace) else None
        self._tables = {} if isinstance(source, Trace) else {_place(library_of(source.blocks)): source}

    @property
    def shape(self) -> Shape:
        """`(batch, heads, q_len, kv_len)`."""
        return self._shape

    @property
    def density(self) -> float:
        """The share of the scores that is visible."""
        counts = self._visible()
        return float(counts.sum() / (math.prod(self._shape[2:]) or 1))

    def to_dense(self) -> Any:
        """A bool array of `shape`, in the library and on the device that the mask is for: NumPy's until it has one."""
        blocks, bits = self._on_host()
        (rows, columns), (q_len, kv_len) = self._block_size, self._shape[2:]
        i, j = np.arange(q_len) // rows, np.arange(kv_len) // columns
        dense = (blocks > 0)[:, :, i][..., j]
        if bits is not None:
            for b, h, row, column in np.argwhere(blocks > 1):
                part = dense[b, h, row * rows : (row + 1) * rows, column * columns : (column + 1) * columns]
                part[...] = _unpacked(bits[blocks[b, h, row, column] - 2])[: part.shape[0], : part.shape[1]]
        library = library_of(next(iter(self._tables.values())).blocks) if self._tables else NUMPY
        return library.from_numpy(np.array(np.broadcast_to(dense, self._shape)))

    def __repr__(self) -> str:
        """The picture is of the mean over batch and heads."""
        counts, (q_len, kv_len) = self._visible(), self._shape[2:]
        title = f"BlockMask(shape={self._shape}, density={counts.sum() / (q_len * kv_len or 1):.1%})"
        if not counts.size:
            return title
        step = -(-max(counts.shape) // _PICTURE_SIDE)
        starts = [np.arange(0, count, step) for count in counts.shape]
        counts = np.add.reduceat(np.add.reduceat(counts, starts[0], 0), starts[1], 1)
        heights, widths = (np.add.reduceat(sizes, at) for sizes, at in zip(self._extents(), starts, strict=True))
        shares = counts / np.outer(heights, widths)
        shades = np.where(shares >= 1 - 1e-9, 4, np.ceil(3 * shares)).astype(int)
        return "\n".join([title, *("".join(2 * _SHADES[shade] for shade in row) for row in shades)])

    def _operands(self, like: Any) -> tuple[Tables, tuple[int, int]]:
        """The tables for a call on the array `like`, and the size of a block."""
        library = library_of(like)
        tables = self._tables.get(_place(library))
        if tables is None:
            if self._trace is not None:
                tables, lasts = _built_for(like, self._trace, self._shape)
            else:
                tables, lasts = self._moved_to(like)
            if lasts:
                self._tables[_place(library)] = tables
        return tables, self._block_size

    def _moved_to(self, like: Any) -> tuple[Tables, bool]:
        tables, library = next(iter(self._tables.values())), library_of(like)
        if library.name == "torch":
            from .torch_op import is_traced

            if is_traced(like):  # the call takes arrays on the host as they are
                return tables, False
        with library.computing():
            return Tables(*(x if x is None else brought_to(library, x) for x in tables)), True

    def _on_host(self) -> Tables:
        if self._trace is not None and not self._tables:
            return build(NUMPY, self._trace, self._shape)[0]
        return Tables(*(x if x is None else brought_to(NUMPY, x) for x in next(iter(self._tables.values()))))

    def _extents(self) -> list[NDArray[Any]]:
        """The queries of each row of blocks, and the keys of each column."""
        pairs = zip(self._shape[2:], self._block_size, strict=True)
        return [np.minimum(length - np.arange(0, length, size), size) for length, size in pairs]

    def _visible(self) -> NDArray[Any]:
        """How many scores of each block are visible, as the mean over batch and heads."""
        blocks, bits = self._on_host()
        heights, widths = self._extents()
        counts = np.zeros(blocks.shape[2:])
        for row, height in enumerate(heights):
            entries = blocks[:, :, row]
            counts[row] = (entries == 1).sum((0, 1)) * height * widths
            if bits is not None:
                columns = np.nonzero(entries > 1)[2]
                within = np.packbits(np.arange(BIT_BLOCK) < widths[columns, None, None], -1, bitorder="little")
                words = np.ascontiguousarray(bits[entries[entries > 1] - 2, :height]).view(np.uint8)
                np.add.at(counts[row], columns, _BITS_IN_A_BYTE[words & within].sum((1, 2)))
        counts /= math.prod(blocks.shape[:2]) or 1
        return counts


def from_function(keep: Callable[..., Any], shape: Shape, like: Any) -> BlockMask:
    """Without `like`, it is for the first of the function's arrays that is on a device, or else for the first."""
    trace = trace_mask(keep, like)
    if like is None and trace.arrays:
        like = [*[x for x in trace.arrays if library_of(x).device != "cpu"], *trace.arrays][0]
    return BlockMask(shape, (BIT_BLOCK, BIT_BLOCK), trace if like is None else _built_for(like, trace, shape)[0])


def _unpacked(words: NDArray[Any]) -> NDArray[Any]:
    return np.unpackbits(np.ascontiguousarray(words).view(np.uint8), -1, bitorder="little").view(bool)
