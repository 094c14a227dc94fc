"""Validation of an attention call, and its way to the canonical form and back."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import Library
from ..dispatch import Form, Results, Step
from ..dtypes import accumulator, is_integer
from ..expressions import MAX_CAPTURED
from ..problems import MAX_HEAD_DIM, MAX_POSITION, AttentionOperands, AttentionProblem, Shape, Spec
from ..tile_sizes import TileSizes
from . import scalars
from .cache_operands import read_block_table, read_data, read_scales, stored_as
from .function_operands import read_block_mask, read_score_mod
from .heads import LAYOUTS, Heads
from .operands import Operands, chain, gradient_dtype, per_batch, reshaper
from .score_arrays import read_bias, read_mask

Window = tuple[int | None, int | None]

_PAGES = {
    "bhtd": ("pages", "Hkv", "page_size", "D"),
    "bthd": ("pages", "page_size", "Hkv", "D"),
    "packed": ("pages", "page_size", "Hkv*D"),
}


class AttentionOptions(NamedTuple):
    """The options that are part of a plan's key, as the caller gave them."""

    layout: str
    num_heads: int | None
    scale: float | None
    causal: bool
    window: Window | None
    softcap: float | None
    dropout: float
    return_lse: bool
    deterministic: bool
    tiles: TileSizes | None
    bias_grad: bool


class FlexOptions(NamedTuple):
    """Of a call with a sparse mask, a score function, a cache or `invariant`: `AttentionOptions`, and then more."""

    layout: str
    num_heads: int | None
    scale: float | None
    causal: bool
    window: Window | None
    softcap: float | None
    dropout: float
    return_lse: bool
    deterministic: bool
    tiles: TileSizes | None
    bias_grad: bool
    mask_sizes: tuple[int, ...]  # the `BlockMask`'s shape and then its block's, or nothing
    structure: str  # this and the next two are the score function's trace, or empty
    structure_integers: tuple[int, ...]
    structure_reals: tuple[float, ...]
    captured_grad: tuple[int, ...]  # the captured arrays whose gradients are wanted, if they hold floats
    unit_slope: bool  # gradients pass through the score function unchanged
    kv_format: str  # or empty
    invariant: bool
    captured_moving: tuple[int, ...]  # in a tangent op, the captured arrays whose tangents follow the last of them


Options = AttentionOptions | FlexOptions


def token_axis(options: Options) -> int:
    """Of q, k, v and the output, as the caller spells them."""
    return -3 if options.layout == "bthd" and options.num_heads is None else -2


class Reading(NamedTuple):
    """What `read_call` found. The steps that make the operands canonical are left with them."""

    q: Heads
    k: Heads
    v: Heads
    lead: Shape  # the axes that count sequences
    fields: dict[str, Any]  # of the `AttentionProblem`
    sinks: Spec | None  # as they came
    finish_dbias: Step | None
    finish_dcaptured: Callable[[Sequence[Any]], Results] | None

    @property
    def out(self) -> Heads:
        return self.q._replace(dim=self.v.dim)

    @property
    def has_no_scores(self) -> bool:
        return 0 in self.q.canonical[:3] or 0 in self.k.canonical[:3] or 0 in self.lead


def read_call(operands: Operands, options: Options, backward: bool) -> Reading:
    """All but `out` and `lse`."""
    q_spec = operands.array("q")
    dtype, wide = q_spec.dtype, accumulator(q_spec.dtype)
    kv_format = options.kv_format if isinstance(options, FlexOptions) else ""
    q, k, v = _read_heads(operands, q_spec, options, kv_format)
    out = q._replace(dim=v.dim)

    lead = _read_packing(operands, q, k) if operands.has("cu_seqlens_q") else q.lead
    if kv_format:
        read_scales(operands, kv_format, k, v, dtype)
    if operands.has("block_table"):
        k = k._replace(tokens=read_block_table(operands, lead, k))
    sinks = _read_per_sequence(operands, lead, q, k, wide)
    scores = (q.heads, q.tokens, k.tokens)
    mask_repeats = read_mask(operands, q.lead, scores) if operands.has("mask") else ()
    wants_dbias = scalars.flag("bias_grad", options.bias_grad)
    if wants_dbias and not operands.has("bias"):
        raise ValueError("bias_grad=True needs a bias, got none")
    bias_repeats, finish_dbias = (
        read_bias(operands, q.lead, scores, dtype, wants_dbias) if operands.has("bias") else ((), None)
    )
    dropout = _read_dropout(operands, options.dropout)
    if backward:
        _read_like_results(operands, out, dtype, "dout", "dlse")
    if not isinstance(options.tiles, TileSizes | None):
        raise TypeError(f"tiles must be a TileConfig, got {options.tiles!r}")

    wants_lse = scalars.flag("return_lse", options.return_lse)
    fields: dict[str, Any] = {
        "backward": backward,
        "dtype": dtype,
        "batch": math.prod(lead),
        "heads": q.heads,
        "kv_heads": k.heads,
        "q_len": q.tokens,
        "kv_len": k.tokens,
        "head_dim": q.dim,
        "value_dim": v.dim,
        "scale": q.dim**-0.5 if options.scale is None else scalars.real("scale", options.scale, wide),
        "window": _window(options.window, scalars.flag("causal", options.causal)),
        "softcap": _softcap(options.softcap, wide),
        "dropout": dropout,
        "wants_lse": wants_lse and not backward,
        "wants_dbias": wants_dbias,
        "deterministic": scalars.flag("deterministic", options.deterministic),
        "token_major": q.token_major(q_spec),
        "tiles": options.tiles,
        "mask_repeats": mask_repeats,
        "bias_repeats": bias_repeats,
    }

    finish_dcaptured = None
    if isinstance(options, FlexOptions):
        fields["kv_format"], fields["invariant"] = kv_format or None, scalars.flag("invariant", options.invariant)
        if options.mask_sizes:
            fields["mask_block"] = read_block_mask(operands, options.mask_sizes, (math.prod(lead), *scores))
        if options.structure:
            fields["score_mod"], fields["wants_dcaptured"], finish_dcaptured = read_score_mod(operands, options, dtype)
    return Reading(q, k, v, lead, fields, sinks, finish_dbias, finish_dcaptured)


def _read_like_results(operands: Operands, out: Heads, dtype: str, like_out: str, like_lse: str) -> None:
    operands.array_like(like_out, out.shape, dtype, "the output")
    operands.then(like_out, out.view(operands.library))
    if like_lse == "lse" or operands.has(like_lse):
        operands.floats(like_lse, [out.rows], out.canonical[:3], accumulator(dtype))


def analyse(library: Library, given: Sequence[Any], options: Options, backward: bool = False) -> Form:
    operands = Operands(library, AttentionOperands(*given))
    q, k, v, _, fields, sinks, finish_dbias, finish_dcaptured = reading = read_call(operands, options, backward)
    out, dtype, is_flex = reading.out, fields["dtype"], isinstance(options, FlexOptions)
    rows, wide, wants_lse = out.canonical[:3], accumulator(dtype), fields["wants_lse"]
    if backward:
        _read_like_results(operands, out, dtype, "out", "lse")

    unviews: list[Step | None]
    if backward:
        finish_dsinks = (lambda x: library.astype(x, gradient_dtype(library, sinks.dtype, wide))) if sinks else None
        unviews = [q.unview(library), k.unview(library), v.unview(library), finish_dbias, finish_dsinks]
    else:
        unviews = [out.unview(library), chain(reshaper(library, rows, out.rows)) if wants_lse else None]

    is_canonical = not backward and wants_lse and out.form == "bhtd" and len(out.lead) == 1

    def finish(results: Results, given: Sequence[Any], canonical: Any) -> Results:
        if is_canonical:
            return results[0], results[1]
        own = tuple([unview(x) if unview else None for x, unview in zip(results, unviews, strict=False)])
        if not (backward and is_flex):
            return own
        return own + (finish_dcaptured(results[len(own) :]) if finish_dcaptured else (None,) * MAX_CAPTURED)

    def without_keys(canonical: AttentionOperands) -> Results:
        if backward:
            arrays = (canonical.q, canonical.k, canonical.v, canonical.bias)
            zeros = [x if x is None else library.full(tuple(x.shape), 0, dtype) for x in arrays]
            read = [canonical.captured[slot] for slot in fields.get("wants_dcaptured", ())]
            dsinks = _dsinks_without_keys(library, canonical, rows, wide) if sinks else None
            return *zeros, dsinks, *[library.full(tuple(x.shape), 0, wide) for x in read]
        lse = library.full(rows, 0 if sinks else -math.inf, wide)
        return library.full(out.canonical, 0, dtype), lse + canonical.sinks.reshape(q.heads, 1) if sinks else lse

    trivial = without_keys if reading.has_no_scores else None
    only_views = not (backward and (fields["wants_dbias"] or sinks or is_flex))
    return operands.form(lambda specs: AttentionProblem(specs, **fields), finish, trivial, only_views=only_views)


def _dsinks_without_keys(library: Library, canonical: AttentionOperands, rows: Shape, wide: str) -> Any:
    """Each row's lse is its sink, so that is where the gradient of lse goes, from the rows within their lengths."""
    if canonical.dlse is None or 0 in rows:
        return library.full(rows[1:2], 0, wide)
    dlse = library.stack([canonical.dlse])[0]  # a copy
    lengths = canonical.q_lengths if canonical.cu_seqlens_q is None else canonical.cu_seqlens_q[-1:]
    if lengths is not None:
        past = library.arange(rows[2]) >= lengths.reshape(-1, 1, 1)
        dlse[library.broadcast_to(past, rows)] = 0
    return dlse.sum((0, 2))


def _read_heads(operands: Operands, q_spec: Spec, options: Options, kv_format: str) -> tuple[Heads, Heads, Heads]:
    """Of the values, however they are stored. The batch of paged keys and values is their pages."""
    shapes, is_paged = {"q": q_spec.shape}, operands.has("block_table")
    layout = scalars.choice("layout", options.layout, LAYOUTS)
    for name in ("k", "v"):
        if kv_format:
            shape = read_data(operands, name, kv_format)
        else:
            shape, dtype = operands.array(name)[:2]
            if dtype != q_spec.dtype:
                raise TypeError(f"{name} must have the dtype of q, {q_spec.dtype}, got {dtype}")
        if is_paged:
            axes = _PAGES[layout if options.num_heads is None else "packed"]
            if len(shape) != len(axes):
                raise ValueError(f"{name} must be [{', '.join(axes)}] with block_table, got shape {shape}")
        elif len(shape) != len(q_spec.shape):
            raise ValueError(f"{name} must have as many axes as q, shape {q_spec.shape}, got shape {shape}")
        shapes[name] = shape
    if options.num_heads is None:
        q, k, v = (Heads.of(name, shape, layout) for name, shape in shapes.items())
    else:
        q, k, v = _split_heads(shapes, scalars.integer("num_heads", options.num_heads))

    if k.lead != q.lead and not is_paged:
        raise ValueError(f"k must have the batch axes of q, {q.lead}, got {k.lead}")
    if v[:4] != k[:4]:
        raise ValueError(f"v must match k, shape {k.shape}, in all but the head dim, got shape {v.shape}")
    if k.dim != q.dim:
        raise ValueError(f"k must have the head dim of q, {q.dim}, got {k.dim}")
    if q.heads % k.heads if k.heads else q.heads:
        raise ValueError(f"the heads of q must be a multiple of the heads of k, {k.heads}, got {q.heads}")
    for name, array in (("q", q), ("k", k), ("v", v)):
        if not 1 <= array.dim <= MAX_HEAD_DIM:
            raise ValueError(f"the head dim of {name} must be between 1 and {MAX_HEAD_DIM}, got {array.dim}")
        if array.tokens > MAX_POSITION:
            raise ValueError(f"{name} must have at most {MAX_POSITION} tokens, got {array.tokens}")
        stored = stored_as(operands, name, array) if kv_format and name != "q" else array
        if stored.shape != operands.shape(name):
            raise ValueError(f"the head dim of {name} must be a multiple of its group size, got {array.dim}")
        operands.then(name, stored.view(operands.library))
    return q, k, v


def _split_heads(shapes: dict[str, Shape], num_heads: int) -> tuple[Heads, Heads, Heads]:
    if num_heads < 1:
        raise ValueError(f"num_heads must be at least 1, got {num_heads}")
    if len(shapes["q"]) < 2:
        raise ValueError(f"q must be [..., T, H*D] with num_heads, got shape {shapes['q']}")

    def divided(name: str, divisor: int, what: str) -> int:
        width = shapes[name][-1]
        if width == 0 or width % divisor:
            raise ValueError(f"the last axis of {name} must be a positive multiple of {what}, {divisor}, got {width}")
        return width // divisor

    def packed(name: str, heads: int, dim: int) -> Heads:
        return Heads("packed", shapes[name][:-2], heads, shapes[name][-2], dim)

    dim = divided("q", num_heads, "num_heads")
    kv_heads = divided("k", dim, "the head dim")
    value_dim = divided("v", kv_heads, "the heads of k")
    return packed("q", num_heads, dim), packed("k", kv_heads, dim), packed("v", kv_heads, value_dim)


def _read_packing(operands: Operands, q: Heads, k: Heads) -> Shape:
    """Returns the number of sequences, as the leading axes of the operands that have an entry for each."""
    if q.lead:
        raise ValueError(f"q must be [total, H, D] for packed sequences, got shape {q.shape}")
    shape = operands.shape("cu_seqlens_q")
    if len(shape) != 1 or shape[0] < 1:
        raise ValueError(f"cu_seqlens_q must have shape (sequences + 1,), got {shape}")
    for name, total in (("cu_seqlens_q", q.tokens), ("cu_seqlens_k", k.tokens)):

        def check(sums: NDArray[Any], name: str = name) -> None:
            if sums[0] != 0 or (np.diff(sums) < 0).any():
                raise ValueError(f"{name} must start at 0 and never decrease, got {np.array2string(sums)}")

        if operands.has(name):
            operands.integers(name, [shape], shape, "int32", (0, total), check)
    return (shape[0] - 1,)


def _read_per_sequence(operands: Operands, lead: Shape, q: Heads, k: Heads, wide: str) -> Spec | None:
    """Lengths, offsets, slopes and sinks. Returns the spec of the sinks as they came."""
    batch = math.prod(lead)
    for name, tokens in (("q_lengths", q.tokens), ("kv_lengths", k.tokens)):
        if operands.has(name):
            operands.integers(name, per_batch(lead), (batch,), "int32", (0, tokens))
    if operands.has("q_offset"):
        operands.offset("q_offset", lead, "int32", MAX_POSITION)
    if operands.has("alibi_slopes"):
        rows = 1 if operands.shape("alibi_slopes") == (q.heads,) else batch
        operands.floats("alibi_slopes", [(q.heads,), *per_batch(lead, q.heads)], (rows, q.heads), wide)
    return operands.floats("sinks", [(q.heads,)], (q.heads,), wide) if operands.has("sinks") else None


def _softcap(given: Any, wide: str) -> float | None:
    """A cap near float32's largest value changes no weight, while `s / softcap` is a denormal that GPUs flush to 0."""
    softcap = None if given is None else scalars.positive("softcap", given, wide)
    return None if softcap and wide == "float32" and softcap > 1e30 else softcap


def _window(window: Any, causal: bool) -> Window:
    if window is None:
        window = (None, None)
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), got {window!r}")
    sides = [None if side is None else scalars.integer("each side of window", side) for side in window]
    if any(side is not None and side < 0 for side in sides):
        raise ValueError(f"each side of window must be at least 0, or None for no bound, got {tuple(window)}")
    left, right = (None if side is None or side > 2 * MAX_POSITION else side for side in sides)
    return left, 0 if causal else right


def _read_dropout(operands: Operands, given: Any) -> float:
    dropout, seed = scalars.real("dropout", given), operands.given.seed
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and less than 1, got {given!r}")
    if seed is None:
        if dropout:
            raise ValueError("seed must be the one that the forward pass used when dropout is on, got None")
    elif isinstance(seed, int | np.integer):
        operands.then("seed", lambda seed: int(seed) % 2**64 if dropout else None)
    else:
        spec, on_host = operands.small("seed")
        if not is_integer(spec.dtype) or math.prod(spec.shape) != 1:
            raise TypeError(f"seed must be one integer, got dtype {spec.dtype} and shape {spec.shape}")
        if on_host or not dropout:
            operands.then("seed", lambda seed: int(seed.item()) % 2**64 if dropout else None)
        else:
            operands.convert("seed", spec, on_host, "int64")
            operands.then("seed", reshaper(operands.library, spec.shape, (1,)))
    return dropout
