"""Checks of what describes a rotation, which RoPE has with and without a norm."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..angles import FRACTION_BITS, turns_of_freqs
from ..arrays import NUMPY, Library, library_of
from ..dtypes import FLOATS, accumulator
from ..problems import Spec
from . import scalars
from .heads import LAYOUTS, Heads
from .operands import Operands, per_batch, reshaper, uploaded
from .rope_tables import Tables

_MAX_POSITION = 2**61  # a position plus an offset fits in 64 bits

Check = Callable[[Sequence[Any]], None]


class Rotation(NamedTuple):
    x: Heads
    spec: Spec
    rotary_dim: int
    interleaved: bool
    base: float
    check: Check | None  # of the caller's operands, in each call

    def checked_with(self, other: Check | None) -> Check | None:
        checks = [check for check in (self.check, other) if check]

        def both(given: Sequence[Any]) -> None:
            for check in checks:
                check(given)

        return both if checks else None


def read_rotation(operands: Operands, options: Any, label: str) -> Rotation:
    """`label` is the name of the first operand in messages. That operand is left in the caller's form."""
    base, interleaved = scalars.positive("base", options.base), scalars.flag("interleaved", options.interleaved)
    spec = operands.array("x", label)
    x = Heads.of(label, spec.shape, scalars.choice("layout", options.layout, LAYOUTS))
    rotary_dim = x.dim if options.rotary_dim is None else scalars.integer("rotary_dim", options.rotary_dim)
    if rotary_dim % 2 or not 0 <= rotary_dim <= x.dim:
        raise ValueError(f"rotary_dim must be even and between 0 and the head dim, {x.dim}, got {rotary_dim}")

    check = None
    if operands.has("cos") or operands.has("sin"):
        rows = _read_tables(operands, x, rotary_dim // 2, interleaved, accumulator(spec.dtype))
        check = _read_rows(operands, x, rows)
    else:
        _read_angles(operands, x, rotary_dim // 2)
    return Rotation(x, spec, rotary_dim, interleaved, base, check)


def _read_positions(operands: Operands, x: Heads, may_be_fractional: bool) -> bool:
    """Returns whether they have fractions."""
    library, shared = operands.library, [(x.tokens,), (1, x.tokens)]
    operands.offset("offset", x.lead, "int64", _MAX_POSITION)
    if not operands.has("positions"):
        return False
    shapes = shared + per_batch(x.lead, x.tokens)
    canonical = 1 if operands.shape("positions") in shared else x.batch, x.tokens
    source = library_of(given := operands.given.positions)
    if not may_be_fractional or source.dtype(np.asarray(given) if source is NUMPY else given) not in FLOATS:
        operands.integers("positions", shapes, canonical, "int64", (-_MAX_POSITION, _MAX_POSITION))
        return False
    spec, on_host = operands.numbers("positions", shapes)
    if on_host:
        operands.then("positions", _in_range, functools.partial(_split, NUMPY, "float64"))
        operands.then("positions", functools.partial(uploaded, library, "positions"))
    else:
        operands.then("positions", functools.partial(_split, library, accumulator(spec.dtype)))
    operands.then("positions", reshaper(library, (2, *spec.shape), (2, *canonical)), library.dense)
    return True


def _in_range(positions: NDArray[Any]) -> NDArray[Any]:
    if (wrong := positions[~(abs(positions.astype(np.float64)) <= _MAX_POSITION)]).size:
        raise ValueError(f"positions must be between {-_MAX_POSITION} and {_MAX_POSITION}, got {wrong[0]}")
    return positions


def _split(library: Library, wide: str, positions: Any) -> Any:
    """Into whole numbers, and the rest in fixed point."""
    with library.on_device_for(wide):
        positions = library.astype(positions, wide)
        whole = library.astype(positions, "int64")
        rest = (positions - library.astype(whole, wide)) * 2.0**FRACTION_BITS
        return library.stack([whole, library.astype(rest, "int64")])


def _read_angles(operands: Operands, x: Heads, pairs: int) -> None:
    library, is_fractional = operands.library, _read_positions(operands, x, may_be_fractional=True)
    if operands.has("freqs"):
        spec, on_host = operands.numbers("freqs", [(pairs,)])
        if on_host:
            operands.then("freqs", lambda freqs: uploaded(library, "freqs", _turns(freqs, is_fractional)))
        else:
            operands.convert("freqs", spec, on_host, accumulator(spec.dtype))
            operands.then("freqs", library.dense)


def _turns(freqs: NDArray[Any], is_fractional: bool) -> NDArray[np.int64]:
    freqs = freqs.astype(np.float64)
    if not np.isfinite(freqs).all():
        raise ValueError(f"freqs must be finite, got {freqs[~np.isfinite(freqs)][0]}")
    return turns_of_freqs(tuple(freqs.tolist()), is_fractional)


def _read_tables(operands: Operands, x: Heads, pairs: int, interleaved: bool, wide: str) -> int:
    """Returns their number of rows."""
    if not (operands.has("cos") and operands.has("sin")):
        raise ValueError("cos and sin must be given together, got only one of them")
    if operands.has("freqs"):
        raise ValueError("freqs cannot be given with cos and sin, which already hold the angles")
    library = operands.library
    cos, cos_on_host = operands.numbers("cos")
    tables = Tables.of(cos.shape, x, pairs)
    sin, sin_on_host = operands.numbers("sin", [cos.shape])
    as_they_are = cos.dtype == sin.dtype and cos.dtype in FLOATS and cos.dtype != "float64"
    dtype = cos.dtype if as_they_are else wide

    def canonical(table: Any) -> Any:
        with library.on_device_for(dtype):
            return tables.canonical(library, table, pairs, interleaved)

    for name, spec, on_host in (("cos", cos, cos_on_host), ("sin", sin, sin_on_host)):
        operands.convert(name, spec, on_host, dtype)
        operands.then(name, canonical)
    return tables.rows


def _read_rows(operands: Operands, x: Heads, rows: int) -> Check | None:
    """What picks the tables' rows. The kernels check it where a part of it is on a device."""
    given, tokens = operands.given, x.tokens
    if rows < (min(tokens, 1) if operands.has("positions") else tokens):
        raise ValueError(f"cos and sin must have a row for each of the {tokens} tokens, got {rows}")
    if given.positions is None and isinstance(given.offset, int | np.integer):

        def within_rows(offset: Any) -> int | None:
            offset = scalars.integer("offset", offset)
            _check_rows(np.array([offset, offset + tokens - 1][: 2 * bool(tokens)]), rows)
            return None if rows == tokens else offset

        operands.then("offset", within_rows)
        return None
    _read_positions(operands, x, may_be_fractional=False)

    def check(given: Sequence[Any]) -> None:
        positions, offset = (x if library_of(x) is NUMPY else library_of(x).to_numpy(x) for x in given[1:3])
        positions = np.arange(tokens) if positions is None else np.asarray(positions, np.float64)
        _check_rows(positions.reshape(-1, tokens) + np.asarray(offset, np.float64).reshape(-1, 1), rows)

    return check if tokens and all(library_of(x).device == "cpu" for x in given[1:3]) else None


def _check_rows(picked: NDArray[Any], rows: int) -> None:
    if (wrong := picked[(picked < 0) | (picked >= rows)]).size:
        raise ValueError(f"positions plus offset must be among the {rows} rows of cos and sin, got {wrong[0]:.0f}")
