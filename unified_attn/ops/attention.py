"""`attention`, `varlen_attention` and their backward passes."""

from typing import Any, NamedTuple

from ..arrays import NUMPY, library_of
from ..dispatch import Results
from ..dtypes import FLOATS, accumulator
from ..expressions import MAX_CAPTURED
from ..tile_sizes import TileSizes
from .attention_form import AttentionOptions, FlexOptions
from .attention_functions import is_sparse, with_functions
from .attention_op import (
    ATTENTION,
    ATTENTION_BACKWARD,
    CACHED_ATTENTION,
    FLEX_ATTENTION,
    FLEX_ATTENTION_BACKWARD,
    FORWARD_OPERANDS,
)
from .definition import Call, first, replaced
from .quantized import Quantized
from .scalars import flag


class AttentionGradients(NamedTuple):
    dq: Any
    dk: Any
    dv: Any
    dbias: Any  # None unless `bias_grad`
    dsinks: Any  # None without `sinks`

    @property
    def dcaptured(self) -> tuple[Any, ...]:
        """One for each array that `score_mod` reads, in the order of their first use; None unless it holds floats."""
        return getattr(self, "_dcaptured", ())


class _WithCaptured(AttentionGradients):
    """It still unpacks into five."""

    _dcaptured: tuple[Any, ...]


def describe_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    layout: str = "bhtd",
    num_heads: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    q_offset: Any = None,
    window: tuple[int | None, int | None] | None = None,
    mask: Any = None,
    bias: Any = None,
    score_mod: Any = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    q_lengths: Any = None,
    kv_lengths: Any = None,
    block_table: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    return_lse: bool = False,
    deterministic: bool = True,
    invariant: bool = False,
    tiles: TileSizes | None = None,
    backend: str | None = None,
) -> Call:
    """`softmax(scale * q @ kᵀ) @ v` in memory linear in the sequence length; `(out, lse)` with `return_lse`."""
    if seed is None and dropout:
        seed = library_of(q).draw_seed()
    if type(window) is list:  # a plan's key must be hashable
        window = tuple(window)
    if scale is not None and type(scale) is not float:
        q, scale = with_scale(q, scale)
    operands = (q, k, v, mask, bias, alibi_slopes, sinks, q_lengths, kv_lengths, q_offset, None, None, seed)
    options = AttentionOptions(
        layout, num_heads, scale, causal, window, softcap, dropout, return_lse, deterministic, tiles, False
    )
    if block_table is not None or type(k) is Quantized or type(v) is Quantized:
        op = CACHED_ATTENTION
    elif score_mod is not None or invariant is not False or (mask is not None and is_sparse(mask)):
        op = FLEX_ATTENTION
    else:
        return ATTENTION, operands, options, backend, tuple if return_lse else first
    deliver = tuple if return_lse else first
    return op, *with_functions(operands, options, score_mod, block_table, invariant), backend, deliver


def describe_varlen_attention(q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, **options: Any) -> Call:
    """`attention` within each of the sequences that are packed end to end in `[total, H, D]` arrays."""
    if options.get("seed") is None and options.get("dropout"):
        options["seed"] = library_of(q).draw_seed()
    if (scale := options.get("scale")) is not None and type(scale) is not float:
        q, options["scale"] = with_scale(q, scale)
    operands, settings, backend = _call("varlen_attention", options, q, k, v, (cu_seqlens_q, cu_seqlens_k))
    deliver = tuple if settings.return_lse else first
    if not _is_flex(k, v, options):
        return ATTENTION, operands, settings, backend, deliver
    op = CACHED_ATTENTION if has_cache(k, v, options) else FLEX_ATTENTION
    return op, *_with_functions(operands, settings, options), backend, deliver


def describe_attention_backward(
    dout: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, *, dlse: Any = None, bias_grad: bool = False, **options: Any
) -> Call:
    """Gradients from the forward's `out` and `lse`. `options` are the forward's, its `seed` included."""
    captured_grad = options.pop("captured_grad", True)
    operands, settings, backend = _call("attention_backward", options, q, k, v)
    settings = replaced(settings, bias_grad=bias_grad)
    if _is_flex(k, v, options):
        return _flex_backward((*operands, dout, out, lse, dlse), settings, backend, options, captured_grad)
    return ATTENTION_BACKWARD, (*operands, dout, out, lse, dlse), settings, backend, _gradients


def describe_varlen_attention_backward(
    dout: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, **options: Any
) -> Call:
    """`attention_backward` for packed sequences."""
    dlse, captured_grad = options.pop("dlse", None), options.pop("captured_grad", True)
    operands, settings, backend = _call("varlen_attention_backward", options, q, k, v, (cu_seqlens_q, cu_seqlens_k))
    if _is_flex(k, v, options):
        return _flex_backward((*operands, dout, out, lse, dlse), settings, backend, options, captured_grad)
    return ATTENTION_BACKWARD, (*operands, dout, out, lse, dlse), settings, backend, _gradients


KEYWORDS: dict[str, Any] = dict(describe_attention.__kwdefaults__ or {})  # with their defaults
_NOT_FOR_PACKED = ("layout", "num_heads", "mask", "bias", "q_lengths", "kv_lengths")


def has_cache(k: Any, v: Any, given: dict[str, Any]) -> bool:
    return given.get("block_table") is not None or type(k) is Quantized or type(v) is Quantized


def with_scale(q: Any, scale: Any) -> tuple[Any, Any]:
    """A scale in a library's array goes into the queries: so it has every derivative, and nothing waits for it."""
    source, library = library_of(scale), library_of(q)
    if source is NUMPY or source.name != library.name or library.dtype(q) not in FLOATS:
        return q, scale
    if scale.ndim:
        raise ValueError(f"scale must be a number or an array with no axes, got shape {tuple(scale.shape)}")
    dtype = library.dtype(q)
    with library.on_device_for(wide := accumulator(dtype)):
        return library.astype(library.astype(q, wide) * library.astype(scale, wide), dtype), 1.0


def _is_flex(k: Any, v: Any, given: dict[str, Any]) -> bool:
    if has_cache(k, v, given) or given.get("score_mod") is not None or given.get("invariant", False) is not False:
        return True
    return (mask := given.get("mask")) is not None and is_sparse(mask)


def _with_functions(
    operands: tuple[Any, ...], settings: AttentionOptions, given: dict[str, Any], captured_grad: bool = False
) -> tuple[tuple[Any, ...], FlexOptions]:
    score_mod, block_table = given.get("score_mod"), given.get("block_table")
    return with_functions(operands, settings, score_mod, block_table, given.get("invariant", False), captured_grad)


def _call(
    function: str, given: dict[str, Any], q: Any, k: Any, v: Any, cu_seqlens: tuple[Any, Any] | None = None
) -> tuple[tuple[Any, ...], AttentionOptions, Any]:
    """Operands, options and backend of a function that takes `attention`'s keywords as `**options`."""
    is_paged = given.get("block_table") is not None
    for name, value in given.items():
        if name not in KEYWORDS or (cu_seqlens and name in _NOT_FOR_PACKED and value is not None):
            if is_paged and name == "kv_lengths":
                continue
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
    values = {**KEYWORDS, **given, "q": q, "k": k, "v": v, "bias_grad": False}
    if type(values["window"]) is list:
        values["window"] = tuple(values["window"])
    if cu_seqlens:
        values["layout"] = "bthd"
        for name, value in zip(("cu_seqlens_q", "cu_seqlens_k"), cu_seqlens, strict=True):
            if is_paged and name == "cu_seqlens_k":
                if value is not None:
                    raise ValueError("cu_seqlens_k must be None with block_table: pass the lengths as kv_lengths")
            elif value is None:
                raise TypeError(f"{name} must be a list or an array of running sums, got None")
            values[name] = value
    operands = tuple([values.get(name) for name in FORWARD_OPERANDS])
    return operands, AttentionOptions(*[values[name] for name in AttentionOptions._fields]), values["backend"]


def _gradients(results: Results) -> AttentionGradients:
    return AttentionGradients(*results)


def _flex_backward(
    operands: tuple[Any, ...], settings: AttentionOptions, backend: Any, given: dict[str, Any], captured_grad: Any
) -> Call:
    if has_cache(operands[1], operands[2], given):
        CACHED_ATTENTION.refuse_gradient()
    operands, options = _with_functions(operands, settings, given, flag("captured_grad", captured_grad))
    own = len(AttentionGradients._fields)
    count = len([x for x in operands[-MAX_CAPTURED:] if x is not None])

    def deliver(results: Results) -> AttentionGradients:
        gradients = _WithCaptured(*results[:own])
        gradients._dcaptured = tuple(results[own : own + count])
        return gradients

    return FLEX_ATTENTION_BACKWARD, operands, options, backend, deliver
