"""What the facade tells a backend about a call, and the canonical arrays that the launch then gets.

A problem is frozen, hashable and holds no array. Its `operands` describe the launch's operands slot for slot: a `Spec`
for an array, `SCALAR` for a Python int that may differ from call to call, None for an option that is off. A launch
returns a tuple of canonical arrays. No array of a problem is empty, and everything has been validated, except for
values that live on a device: kernels clamp those.
"""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from numpy.typing import NDArray

from .errors import UnsupportedError
from .expressions import MAX_CAPTURED, Graph, ScoreMod
from .tile_sizes import TileSizes

Shape = tuple[int, ...]

MAX_HEAD_DIM = 1024
MAX_POSITION = 2**30 - 1  # of sequence lengths and |q_offset|: the distance from a query to a key fits in 32 bits
BIT_BLOCK = 64  # queries and keys of a block of a mask that has bits
KV_BITS = {"int8": 8, "int4": 4, "fp8": 8}  # of an element, by the format of quantized keys and values
GROUP_SIZES = (32, 64, 128)  # elements that share a scale and a bias in "int8" and "int4"


class Spec(NamedTuple):
    """All that is known of an array without reading it."""

    shape: Shape
    dtype: str
    strides: Shape | None = None  # in elements, of any sign; None for NumPy and for MLX, which knows them only later
    aligned: bool = True  # the first element is on a 16-byte boundary


SCALAR = Spec((), "int")


def dense_strides(shape: Shape, token_major: bool = False) -> Shape:
    """Strides of a new array. `token_major` lays a `[..., H, T, D]` array out as `[..., T, H, D]`."""
    if len(shape) == 4 and not token_major:  # each new length asks for these
        _, heads, tokens, dim = shape
        row = dim or 1
        head = row * (tokens or 1)
        return head * (heads or 1), head, row, 1
    strides, step = [], 1
    for size in (*shape[:-3], shape[-2], shape[-3], shape[-1])[::-1] if token_major else shape[::-1]:
        strides.append(step)
        step *= size or 1
    if token_major:
        strides[1], strides[2] = strides[2], strides[1]
    return tuple(strides[::-1])


class Repeat(NamedTuple):
    """Batch axes along which a mask or bias is broadcast: `times` sequences, `step` apart, read one entry of it."""

    times: int
    step: int


def entries(sequences: NDArray[Any], repeats: tuple[Repeat, ...]) -> NDArray[Any]:
    """The entry that each sequence reads. It is the sequence's index with the digit of each repeat taken out."""
    index = sequences
    for times, step in repeats:
        index = index // (times * step) * step + index % step
    return index


class AttentionOperands(NamedTuple):
    """Arrays have any strides unless called dense. "Wide" is the accumulator type: float64 for float64, else float32.

    Packed sequences (`cu_seqlens_*` given) have one batch element that holds all tokens, while `problem.batch` and the
    B of the small operands count sequences. Sequence b owns tokens `[cu[b], cu[b + 1])`, both clamped to the array.
    A mask or bias with `repeats` in the problem has fewer entries than B on its first axis, and more than one.

    A sparse mask is `mask_blocks`, with an entry for each block of `problem.mask_block` queries and keys. It comes with
    neither `mask` nor packed sequences, and with any other option: a key is visible if all of them let it be. Entries:

    - 0: the block is hidden. Treat a negative entry as 0.
    - 1: all of the block that lies within the arrays is visible. Without `mask_bits`, so is any larger entry.
    - n >= 2: key c of the block is visible to its query r if bit `c % 32` of `mask_bits[n - 2, r, c // 32]` is set.
      Clamp n to the array. Blocks may share bits, which may be all set or all clear, and anything past the arrays.

    With `block_table`, k and v are pages, `[pages, Hkv, page_size, ...]`, of any size from 1 up. Key j of sequence b is
    row `j % page_size` of page `block_table[b, j // page_size]`; clamp the entry to `[0, pages)`. `problem.kv_len` is
    `P * page_size`, and every sequence has that many keys unless `kv_lengths` is given. Rows past a sequence's length
    may hold anything, NaN included. Packed queries then come with `cu_seqlens_q` but no `cu_seqlens_k`, and
    `kv_lengths` has an entry for each sequence. A mask or bias is indexed by j, as without pages.

    With `problem.kv_format`, k and v are both quantized. Below, N and T are their first and third axes, paged or not.

    - "int8", "int4": k and v are words `[N, Hkv, T, D * bits / 32]` of dtype int32 or uint32, to be read alike. Element
      d is the unsigned integer at bit `d * bits % 32` of word `d * bits // 32`. Scales and biases are
      `[N, Hkv, T, D / group]`. The group is one of `GROUP_SIZES`, and k's may differ from v's.
    - "fp8": k and v are bytes `[N, Hkv, T, D]` of dtype uint8, whatever the caller's: e4m3 with no infinity, where
      0x7f and 0xff are NaN. Scales are `[N|1, Hkv|1, T|1, 1]`, and there are no biases.

    A value is `scale * integer + bias`, or `scale * e4m3`, in the wide type. A backend may then round it to q's dtype.
    All scales and biases have one dtype, q's or wide, and any strides.

    A launch that takes only addresses may get a tuple that stops after the last slot in use.
    """

    q: Any  # [B, H, Tq, D]
    k: Any  # [B, Hkv, Tk, D]
    v: Any  # [B, Hkv, Tk, Dv]
    mask: Any = None  # bool [B|1, H|1, Tq|1, Tk|1]
    bias: Any = None  # q's dtype or wide [B|1, H|1, Tq|1, Tk|1]
    alibi_slopes: Any = None  # wide, dense [B|1, H]
    sinks: Any = None  # wide, dense [H]
    q_lengths: Any = None  # int32, dense [B]
    kv_lengths: Any = None  # int32, dense [B]
    q_offset: Any = None  # int, or int32, dense [B]; None is each sequence's kv_len - q_len
    cu_seqlens_q: Any = None  # int32, dense [B + 1]
    cu_seqlens_k: Any = None  # int32, dense [B + 1]
    seed: Any = None  # int in [0, 2^64), or int64 [1]; present exactly when dropout is on
    dout: Any = None  # backward only: [B, H, Tq, Dv]
    out: Any = None  # backward only: [B, H, Tq, Dv]
    lse: Any = None  # backward only: wide, dense [B, H, Tq]
    dlse: Any = None  # backward only, optional: wide, dense [B, H, Tq]
    mask_blocks: Any = None  # int32, dense [B|1, H|1, ceil(Tq / block's queries), ceil(Tk / block's keys)]
    mask_bits: Any = None  # int32, dense [N, 64, 2]
    block_table: Any = None  # int32, dense [B, P]
    k_scales: Any = None
    k_biases: Any = None
    v_scales: Any = None
    v_biases: Any = None
    # What `problem.score_mod` loads, from the first slot on: bool, int32, q's dtype or wide. Each is dense, with an
    # axis for each index of its loads (0 to `MAX_AXES`), and under 2^31 elements. Shapes must not be compiled in.
    captured_0: Any = None
    captured_1: Any = None
    captured_2: Any = None
    captured_3: Any = None
    captured_4: Any = None
    captured_5: Any = None
    captured_6: Any = None
    captured_7: Any = None

    @property
    def captured(self) -> tuple[Any, ...]:
        """Those that are in use."""
        return tuple([x for x in self[-MAX_CAPTURED:] if x is not None])


CAPTURED = AttentionOperands._fields[-MAX_CAPTURED:]


@dataclass(frozen=True)
class AttentionProblem:
    """Forward returns `(out, lse)`, backward `(dq, dk, dv, dbias, dsinks)`, with None for what is not wanted.

    `lse` is wide and dense. `dbias` has the shape of the canonical bias, in its dtype or wide; `dsinks` is wide.
    After those five, backward returns a gradient for each entry of `wants_dcaptured`, in order: wide, dense, of the
    captured array's shape, and 0 where nothing was read. With `deterministic` they repeat bit for bit.

    `score_mod` maps the score after scale, softcap, ALiBi and bias to the logit, in the wide type. Its `b` is the index
    of the sequence and `h` that of the query head; `i` and `j` count from the sequence's start, without `q_offset`. A
    result of -inf hides the key, and a row may lose all its keys so. A key that anything else hides, a bias of -inf
    included, stays hidden whatever the result. Sinks do not go through it. `dbias` is the logit's gradient times
    `graph.dscore`, as is the gradient that goes on to q and k.

    A paged or quantized problem is forward only. `head_dim` and `value_dim` count elements, not words.

    With `invariant`, the bits of a row of `out` and `lse` depend only on its query, on the keys and values that it sees
    and their indices in the sequence, and on the options. They do not depend on the batch, on the numbers of queries
    and keys, on the row's place among the queries, on strides, on paging or packing, or on `wants_lse`. The backward
    pass accepts it, and may ignore it.
    """

    operands: AttentionOperands
    backward: bool
    dtype: str
    batch: int
    heads: int
    kv_heads: int
    q_len: int  # of the array: the total for packed sequences
    kv_len: int
    head_dim: int
    value_dim: int
    scale: float
    window: tuple[int | None, int | None]  # keys to the left and right of the query; causal is right = 0
    softcap: float | None
    dropout: float
    wants_lse: bool
    wants_dbias: bool
    deterministic: bool
    token_major: bool  # out, dq, dk and dv are best laid out as [B, T, H, D]
    tiles: TileSizes | None
    mask_repeats: tuple[Repeat, ...] = ()  # outermost first
    bias_repeats: tuple[Repeat, ...] = ()
    # Queries and keys of an entry of `mask_blocks`: (64, 64) with `mask_bits`, else any multiples of 16.
    mask_block: tuple[int, int] | None = None
    score_mod: ScoreMod | None = None
    wants_dcaptured: tuple[int, ...] = ()  # backward only: rising slots, each with an entry in `graph.dloads`
    kv_format: str | None = None  # a key of `KV_BITS`
    invariant: bool = False

    def with_lengths(self, operands: AttentionOperands, q_len: int, kv_len: int) -> "AttentionProblem":
        """`dataclasses.replace` takes ten times as long."""
        problem = object.__new__(AttentionProblem)
        fields = self.__dict__.copy()
        fields["operands"], fields["q_len"], fields["kv_len"] = operands, q_len, kv_len
        object.__setattr__(problem, "__dict__", fields)
        return problem

    @property
    def packed(self) -> bool:
        return self.operands.cu_seqlens_q is not None

    @property
    def paged(self) -> bool:
        return self.operands.block_table is not None

    @property
    def group(self) -> int:
        """Query heads that share one KV head."""
        return self.heads // self.kv_heads

    @property
    def reach(self) -> int:
        """The most keys that the queries of a sequence can see between them."""
        left, right = self.window
        return self.kv_len if left is None or right is None else min(self.kv_len, left + right + self.q_len)

    @property
    def drop_below(self) -> int:
        """A weight is dropped when its 32 random bits are less than this."""
        return int(self.dropout * 2**32)


# Those of attention, without `out`, `lse` or a cache, and then the tangents, of which at least one is given. A tangent
# has the canonical shape and dtype of its array. `tslopes` and `tsinks` are dense, and the others have any strides.
TANGENTS = ("tq", "tk", "tv", "tbias", "tslopes", "tsinks")
TangentOperands = cast(Any, namedtuple("TangentOperands", AttentionOperands._fields + TANGENTS))


def without_tangents(operands: Sequence[Any]) -> AttentionOperands:
    return AttentionOperands(*operands[: len(AttentionOperands._fields)])


@dataclass(frozen=True)
class TangentProblem:
    """How attention's results, or those of its backward pass, move along the tangents. `dout` and `dlse` hold still.

    It finds each row's softmax for itself, so no rounding of `out` or `lse` reaches it. A missing tangent is zero. For
    one score, with `cap` the softcap, `f` the score function and `kept` 0 or `1 / (1 - dropout)`:

        s = scale q·k                           ts = scale (tq·k + q·tk)
        u = cap(s) + bias - slope distance      tu = cap'(s) ts + tbias - tslope distance
        z = f(u)                                tz = f'(u) tu
        p = exp(z - lse)                        tp = p (tz - tlse),  where tlse = Σ p tz + p_sink tsink

    Forward returns `(tout, tlse)`, like `out` and `lse`, with `tout = Σ kept (tp v + p tv)`. Backward goes on:

        dp = kept dout·v                        tdp = kept dout·tv
        delta = dout·out - dlse                 tdelta = dout·tout
        dz = p (dp - delta)                     tdz = tp (dp - delta) + p (tdp - tdelta)
        du = dz f'(u)                           tdu = tdz f'(u) + dz f''(u) tu
        ds = du cap'(s)                         tds = tdu cap'(s) + du cap''(s) ts

    and returns `(tout, tlse, tdq, tdk, tdv, tdbias, tdslopes, tdsinks)`:

        tdq = scale Σ (tds k + ds tk)           tdk = scale Σ (tds q + ds tq)           tdv = Σ kept tp dout
        tdbias = Σ tdu, as `dbias`, or None unless `attention.wants_dbias`
        tdslopes = -Σ tdu distance, over a row's keys, or None without `alibi_slopes`
        tdsinks = -p_sink ((tsink - tlse) delta + tdelta), or None without `sinks`

    The last two are wide and dense, with an entry for each row like `lse`; the facade adds them up. Hidden keys add
    nothing, whatever they and their tangents hold past the lengths. Rows past `q_lengths` have `tlse = tsink` (0
    without it, or under a sink of -inf), and zeros otherwise. Packed tokens of no sequence have only zeros. A repeat
    gives the same bits. `f''` is node `d2score` of the graph.
    """

    operands: Any  # TangentOperands
    backward: bool
    dtype: str
    attention: AttentionProblem  # in the same direction, with the leading operands; `tiles` and `invariant` are unset


@dataclass(frozen=True)
class SlopesProblem:
    """Returns `(dslopes,)`: each row's `-Σ du distance`. All else is as in a backward `TangentProblem`."""

    operands: Any  # TangentOperands, with `alibi_slopes` and no tangent
    backward: bool  # always True
    dtype: str
    attention: AttentionProblem


class MergeOperands(NamedTuple):
    outs: Any  # [N, B, H, T, D]
    lses: Any  # wide, dense [N, B, H, T]
    dout: Any = None  # backward only: [B, H, T, D]
    dlse: Any = None  # backward only, optional: wide, dense [B, H, T]


@dataclass(frozen=True)
class MergeProblem:
    """Forward returns `(out, lse)`, backward `(douts, dlses)`. A part whose lse is -inf is never read."""

    operands: MergeOperands
    backward: bool
    dtype: str
    token_major: bool  # out is best laid out as [B, T, H, D]


class SoftmaxOperands(NamedTuple):
    x: Any  # [outer, length, inner], normalised along the middle axis; backward: the forward's result
    dy: Any = None  # backward only: like x
    out: Any = None  # like x: the very same memory or none of it. A launch may ignore it and return a new array


@dataclass(frozen=True)
class SoftmaxProblem:
    """Returns `(y,)`, or `(dx,)` for backward."""

    operands: SoftmaxOperands
    backward: bool
    dtype: str


class RopeOperands(NamedTuple):
    x: Any  # [B, H, T, D]; backward: dy
    positions: Any = None  # int64, dense [B|1, T], or with their fractions [2, B|1, T] (see angles.py); None is 0..T-1
    offset: Any = None  # int, or int64, dense [B]; None with tables whose rows are the tokens
    freqs: Any = None  # dense: float32 or float64 [pairs] radians from a device, or an int64 table (see angles.py)
    cos: Any = None  # any float dtype [B|1, H|1, rows, pairs]. A row that is picked and missing counts as NaN
    sin: Any = None  # the dtype and shape of cos
    out: Any = None  # as in SoftmaxOperands


@dataclass(frozen=True)
class _Rotation:
    operands: Any
    backward: bool
    dtype: str
    rotary_dim: int  # at least 2
    interleaved: bool
    base: float  # used when there are neither freqs nor tables
    token_major: bool  # a new result is best laid out as [B, T, H, D]

    @property
    def is_fractional(self) -> bool:
        return self.operands.positions is not None and len(self.operands.positions.shape) == 3


@dataclass(frozen=True)
class RopeProblem(_Rotation):
    """Returns `(y,)`. Backward applies the transpose, which is the same rotation with the sine negated."""

    operands: RopeOperands


_MAX_NORMED_DIM = 1024


class NormedRopeOperands(NamedTuple):
    x: Any  # [B, H, T, D], in both directions
    positions: Any = None  # these five as in RopeOperands
    offset: Any = None
    freqs: Any = None
    cos: Any = None
    sin: Any = None
    norm_weight: Any = None  # optional: any float dtype no wider than the accumulator, dense [D]
    dy: Any = None  # backward only: like x
    out: Any = None  # forward only


@dataclass(frozen=True)
class NormedRopeProblem(_Rotation):
    """The rotation of `x / sqrt(mean(x^2) + eps) * norm_weight`. Returns `(y,)`, or backward `(dx, dnorm_weight)`."""

    operands: NormedRopeOperands
    eps: float
    weight_grad: bool  # or else that result is None. It has the dtype of the weight

    def refuse_long_heads(self) -> None:
        """For a GPU, where one warp holds a head's vector in registers."""
        if (dim := self.operands.x.shape[-1]) > _MAX_NORMED_DIM:
            raise UnsupportedError(f"with norm_eps, a GPU takes head dims up to {_MAX_NORMED_DIM}, got {dim}")


class MseOperands(NamedTuple):
    pred: Any  # [n], of any float dtype
    target: Any  # [n], of any float dtype
    dloss: Any = None  # backward only: wide [1] for a reduced loss, else [n] of any float dtype


@dataclass(frozen=True)
class MseProblem:
    """Returns `(loss,)`: wide and 0-d when reduced, else `[n]` of `dtype`. Backward returns `(dpred,)`, like pred."""

    operands: MseOperands
    backward: bool
    dtype: str  # pred's and target's, promoted
    reduction: str


class LossTerms(NamedTuple):
    """With `u = softcap * tanh(logits / softcap)` and `lse = logsumexp(u)`, the loss of a counted row is

    lse - (1 - label_smoothing) * u[target] - label_smoothing * mean(u) + z_loss * lse ** 2
    """

    reduction: str  # a mean is over the counted rows, and 0 if there is none
    ignore_index: int  # rows with this target are not counted: their loss and gradient are 0 whatever they hold
    label_smoothing: float
    softcap: float | None
    z_loss: float


class CrossEntropyOperands(NamedTuple):
    logits: Any  # [rows, V]
    target: Any  # int64, dense [rows]. One that is out of range makes its row's loss and gradient NaN
    dloss: Any = None  # backward only: wide, [1] for a reduced loss, else [rows]


@dataclass(frozen=True)
class CrossEntropyProblem:
    """Returns `(loss,)`: wide, and 0-d when reduced, else `[rows]`. Backward returns `(dlogits,)`, dense."""

    operands: CrossEntropyOperands
    backward: bool
    dtype: str
    terms: LossTerms
    # CUDA's backward pass only, not reduced: the gradient overwrites the logits. It returns `(loss,)`, or with label
    # smoothing `(None,)`.
    in_place: bool = False


class LinearLossOperands(NamedTuple):
    hidden: Any  # [rows, D]
    weight: Any  # [V, D]
    bias: Any  # optional: [V]
    target: Any  # these two as in CrossEntropyOperands
    dloss: Any = None


@dataclass(frozen=True)
class LinearLossProblem:
    """Cross-entropy of `hidden @ weight.T + bias`. Backward returns `(dhidden, dweight, dbias)`.

    Forward returns the loss, and then those for a `dloss` of 1, which saves making the logits twice.

    No backend sees it: `backends/linear_loss.py` makes a `CrossEntropyProblem` of each chunk of rows.
    """

    operands: LinearLossOperands
    backward: bool
    dtype: str
    terms: LossTerms
    wanted: tuple[bool, bool, bool]  # of the gradients. The others are None


class QuantizeOperands(NamedTuple):
    x: Any  # [rows, D]


@dataclass(frozen=True)
class QuantizeProblem:
    """Returns `(data, scales, biases)`, all dense, in the formats of `AttentionOperands`.

    Every backend gives the same bits. Each operation below is one correctly rounded operation in float32: a division is
    not a product with the reciprocal, and nothing is fused. `rint` rounds ties to even.

    "int8" and "int4" return int32 `[rows, D * bits / 32]`, and scales and biases `[rows, D / group_size]` of `dtype`.
    These are the bits of `mx.quantize` on the CPU. For each group, with `top = 2^bits - 1`:

        low, high = min(x), max(x)
        step = max((high - low) / top, 1e-7)
        edge, step = (low, step) if abs(low) > abs(high) else (high, -step)
        steps = rint(edge / step)
        scale, bias = (edge / steps, edge) if steps != 0 else (step, 0)
        integer = clamp(rint((x - bias) / scale), 0, top)

    Only then are scale and bias rounded to `dtype`.

    "fp8" returns uint8 `[rows, D]`, float32 scales `[rows, 1]` and None. For each row:

        scale = max(max(abs(x)) / 448, 2^-100)
        byte = clamp(x / scale, -448, 448), rounded to the nearest e4m3, ties to even, with the sign of x even if 0

    A group or row that holds an infinity or a NaN gets NaN as its scale, and any data and bias.
    """

    operands: QuantizeOperands
    backward: bool  # always False
    dtype: str  # of x: float16, bfloat16 or float32
    format: str  # a key of `KV_BITS`
    group_size: int  # one of `GROUP_SIZES` that divides D. For "fp8" it is D, which is at most `MAX_HEAD_DIM`


@dataclass(frozen=True)
class MaskBuildingProblem:
    """Makes `AttentionOperands.mask_blocks` and `mask_bits` of a mask function. It is no op's, and only CUDA takes it.

    A launch gets `q_len` and `kv_len`; each array that the function reads, followed by its sizes; the function's
    integers; and its reals, rounded to float32. The arrays are dense, with fewer than 2^31 elements.

    - "count" returns `mask_blocks`, and int32 `[1]`: how many blocks have bits. Those are numbered in any order.
    - "fill" also gets that `mask_blocks`, and a `mask_bits` of that many blocks, which it writes.
    - "whole" returns both at once. `mask_bits` has room for every block, and only the partly visible ones are written.
    """

    arrays: tuple[tuple[str, int], ...]  # the dtype of each, and its number of axes
    graph: Graph
    integers: int  # how many
    reals: int
    table: Shape  # of `mask_blocks`
    stage: str


Problem = (
    AttentionProblem
    | TangentProblem
    | SlopesProblem
    | MergeProblem
    | SoftmaxProblem
    | RopeProblem
    | NormedRopeProblem
    | MseProblem
    | CrossEntropyProblem
    | LinearLossProblem
    | QuantizeProblem
)
