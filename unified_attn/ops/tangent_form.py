"""Validation of a call for attention's tangents, and its way to the canonical form and back."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from ..arrays import Library, library_of
from ..dispatch import Form, Results
from ..dtypes import accumulator
from ..expressions import MAX_CAPTURED
from ..functions.derivatives import with_tangents
from ..problems import (
    AttentionProblem,
    SlopesProblem,
    TangentOperands,
    TangentProblem,
    without_tangents,
)
from .attention_form import FlexOptions, Reading, read_call
from .operands import Operands, gradient_dtype, reshaper


def _attention(reading: Reading, specs: Any, moving: Sequence[int] = ()) -> AttentionProblem:
    problem = AttentionProblem(without_tangents(specs), **reading.fields)
    score_mod = problem.score_mod
    if score_mod:
        slots = {slot: own for own, slot in enumerate(moving, len(problem.operands.captured) - len(moving))}
        score_mod = score_mod._replace(graph=with_tangents(score_mod.graph, slots, problem.backward))
    return dataclasses.replace(problem, score_mod=score_mod, tiles=None, invariant=False, deterministic=True)


def analyse_tangent(library: Library, given: Sequence[Any], options: FlexOptions, backward: bool = False) -> Form:
    operands = Operands(library, TangentOperands(*given))
    reading = read_call(operands, options, backward)
    q, k, v, out, dtype = reading.q, reading.k, reading.v, reading.out, reading.fields["dtype"]
    rows, wide, has_slopes = out.canonical[:3], accumulator(dtype), operands.has("alibi_slopes")
    for name, heads in (("q", q), ("k", k), ("v", v)):
        if operands.has(f"t{name}"):
            operands.array_like(f"t{name}", heads.shape, dtype, name)
            operands.then(f"t{name}", heads.view(library))
    for name, of in (("tslopes", "alibi_slopes"), ("tsinks", "sinks")):
        if operands.has(name):
            operands.floats(name, [operands.shape(of)], tuple(operands.current(of).shape), wide)

    unviews = [out.unview(library), reshaper(library, rows, out.rows)]
    if backward:
        unviews += [q.unview(library), k.unview(library), v.unview(library), reading.finish_dbias]
    to_slopes = _summing_to_slopes(operands, reading) if has_slopes else None
    sinks_dtype = reading.sinks and gradient_dtype(library, reading.sinks.dtype, wide)

    def finish(results: Results, given: Sequence[Any], canonical: Any) -> Results:
        own = [unview(x) if unview and x is not None else x for x, unview in zip(results, unviews, strict=False)]
        if backward:
            tdslopes, tdsinks, *tdcaptured = results[len(own) :]
            own += [to_slopes and to_slopes(tdslopes, canonical)]
            own += [sinks_dtype and library.astype(tdsinks.sum((0, 2)), sinks_dtype)]
            own += reading.finish_dcaptured(tdcaptured) if reading.finish_dcaptured else [None] * MAX_CAPTURED
        return tuple(own)

    def without_keys(canonical: Any) -> Results:
        """Each row's lse is its sink."""
        tout, zeros = library.full(out.canonical, 0, dtype), library.full(rows, 0, wide)
        tlse = zeros
        if canonical.tsinks is not None:
            tlse = zeros + (canonical.tsinks * (canonical.sinks > -math.inf)).reshape(q.heads, 1)
        if not backward:
            return tout, tlse
        arrays = (canonical.q, canonical.k, canonical.v, canonical.bias if options.bias_grad else None)
        of_arrays = [x if x is None else library.full(tuple(x.shape), 0, dtype) for x in arrays]
        read = [without_tangents(canonical).captured[slot] for slot in reading.fields.get("wants_dcaptured", ())]
        return tout, tlse, *of_arrays, zeros, zeros, *[library.full(tuple(x.shape), 0, wide) for x in read]

    def problem(specs: Any) -> TangentProblem:
        return TangentProblem(specs, backward, dtype, _attention(reading, specs, options.captured_moving))

    return operands.form(problem, finish, without_keys if reading.has_no_scores else None)


def analyse_slopes(library: Library, given: Sequence[Any], options: FlexOptions) -> Form:
    operands = Operands(library, TangentOperands(*given))
    reading = read_call(operands, options, backward=True)
    dtype, to_slopes = reading.fields["dtype"], _summing_to_slopes(operands, reading)

    def without_keys(canonical: Any) -> Results:
        return (library.full(reading.out.canonical[:3], 0, accumulator(dtype)),)

    return operands.form(
        lambda specs: SlopesProblem(specs, True, dtype, _attention(reading, specs)),
        lambda results, given, canonical: (to_slopes(results[0], canonical),),
        without_keys if reading.has_no_scores else None,
    )


def _summing_to_slopes(operands: Operands, reading: Reading) -> Any:
    """From an entry for each row, and the canonical operands, to an array like the caller's slopes."""
    library, shape, heads = operands.library, operands.shape("alibi_slopes"), reading.q.heads
    slopes, wide = operands.given.alibi_slopes, accumulator(reading.fields["dtype"])
    dtype = gradient_dtype(library, library_of(slopes).dtype(slopes) if hasattr(slopes, "dtype") else wide, wide)

    def total(rows: Any, canonical: Any) -> Any:
        if math.prod(shape) == heads:
            sums = rows.sum((0, 2))
        elif canonical.cu_seqlens_q is None:
            sums = rows.sum(2)
        else:
            sums = _sums_of_sequences(library, rows[0], canonical.cu_seqlens_q)
        return library.astype(library.reshape(sums, shape), dtype)

    return total


def _sums_of_sequences(library: Library, rows: Any, cu_seqlens: Any) -> Any:
    """From `[H, total]` to `[B, H]`, by doubling the span that each token has summed within its sequence.

    Differences of one running sum would round a sequence's total by the size of those before it.
    """
    tokens = rows.shape[1]
    if not tokens:
        return library.full((len(cu_seqlens) - 1, len(rows)), 0, library.dtype(rows))
    bounds, index = library.clip(cu_seqlens, 0, tokens), library.arange(tokens)
    found, last = library.full((tokens,), 0, "int32"), len(bounds) - 1  # each token's sequence, by a binary search
    for bit in reversed(range(last.bit_length())):
        tried = library.clip(found + 2**bit, 0, last)
        found = library.xp.where(bounds[tried] <= index, tried, found)
    starts = bounds[found]
    for bit in range((tokens - 1).bit_length()):
        earlier = index - 2**bit
        rows = rows + library.xp.where(earlier >= starts, rows[:, library.clip(earlier, 0, tokens)], 0)
    ends = rows[:, library.clip(bounds[1:] - 1, 0, tokens)]
    return library.swapaxes(library.xp.where(bounds[1:] > bounds[:-1], ends, 0), 0, 1)
