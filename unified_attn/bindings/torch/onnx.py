"""The forward ops as plain formulas, which is what an ONNX graph holds in their place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...arrays.torch import traced_library_of
from ...dispatch import Results
from ...errors import UnsupportedError
from ...ops.attention_op import ATTENTION
from ...ops.cross_entropy import CROSS_ENTROPY
from ...ops.definition import Op
from ...ops.heads import Heads
from ...ops.linear_loss import LINEAR_LOSS
from ...ops.mse import MSE
from ...ops.normed_rope import NORMED_ROPE
from ...ops.rope_op import ROPE
from ...ops.rope_tables import Tables
from ...ops.softmax import SOFTMAX
from ...problems import AttentionOperands, NormedRopeOperands, RopeOperands


def formula_of(op: Op, operands: Sequence[Any], options: Any) -> Results:
    if op not in _FORMULAS:
        raise UnsupportedError(f"{op.name} cannot be exported to ONNX: only {', '.join(x.name for x in _FORMULAS)} can")
    return _FORMULAS[op](operands, options)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _exps(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Of the differences from the maximum, and that maximum, which is 0 for a row of only -inf."""
    peak = x.amax(axis, keepdim=True)
    peak = peak.masked_fill(peak == -torch.inf, 0)
    return (x - peak).exp(), peak


def _softmax(operands: Sequence[Any], options: Any) -> Results:
    exps, _ = _exps(_wide(operands[0]), options.axis)
    return ((exps / exps.sum(options.axis, keepdim=True).clamp(min=1)).to(operands[0].dtype),)


def _mse(operands: Sequence[Any], options: Any) -> Results:
    pred, target = operands[:2]
    squares = (_wide(pred) - _wide(target)).square()
    if options.reduction == "none":
        return (squares.to(torch.promote_types(pred.dtype, target.dtype)),)
    return (squares.mean() if options.reduction == "mean" else squares.sum(),)


def _cross_entropy(operands: Sequence[Any], options: Any) -> Results:
    logits, target = _wide(operands[0]), torch.as_tensor(operands[1], device=operands[0].device).long()
    if options.softcap is not None:
        logits = options.softcap * (logits / options.softcap).tanh()
    counted, logs = target != options.ignore_index, logits.log_softmax(-1)
    losses = -logs.gather(-1, (target * counted)[..., None])[..., 0]
    if options.label_smoothing:
        losses = (1 - options.label_smoothing) * losses - options.label_smoothing * logs.mean(-1)
    if options.z_loss:
        losses = losses + options.z_loss * logits.logsumexp(-1).square()
    losses = losses.masked_fill(~counted, 0)
    if options.reduction == "none":
        return (losses,)
    return (losses.sum() / counted.sum().clamp(min=1) if options.reduction == "mean" else losses.sum(),)


def _linear_loss(operands: Sequence[Any], options: Any) -> Results:
    return _cross_entropy((torch.nn.functional.linear(*operands[:3]), operands[3]), options)


def _per_sequence(values: Any, like: Tensor, *trailing: Any) -> Tensor:
    """What all sequences of `like`, `[..., H, T, D]`, share or have one each of, with their batch axes."""
    x = torch.as_tensor(values, device=like.device).reshape(-1, *trailing)
    return x if like.ndim == 4 else x[0] if len(x) == 1 else x.reshape(*like.shape[:-3], *trailing)


def _heads_first(x: Tensor, layout: str) -> Tensor:
    return x[None] if x.ndim == 2 else x.transpose(-3, -2) if layout == "bthd" else x


def _in_layout(x: Tensor, layout: str, like: Tensor) -> Tensor:
    return x[0] if like.ndim == 2 else x.transpose(-3, -2) if layout == "bthd" else x


def _rows_of(table: Any, given: Tensor, x: Tensor, positions: Tensor, pairs: int, options: Any) -> Tensor:
    """Those that the positions pick, to go with `x`, which is `given` as `[..., H, T, D]`."""
    table = torch.as_tensor(table).to(x)
    tables = Tables.of(tuple(table.shape), Heads.of("x", tuple(given.shape), options.layout), pairs)
    table = tables.canonical(traced_library_of(x), table, pairs, options.interleaved)
    table = _per_sequence(table, x, tables.heads, tables.rows, pairs).expand(*x.shape[:-3], -1, -1, -1)
    return table.gather(-2, positions.long().expand(*table.shape[:-2], -1, pairs))


def _normed_rope(operands: Sequence[Any], options: Any) -> Results:
    given = NormedRopeOperands(*operands)
    x = _wide(given.x)
    x = x * (x.square().mean(-1, keepdim=True) + options.norm_eps).rsqrt()
    x = x if given.norm_weight is None else x * given.norm_weight.to(x)
    return (_rope((x, *given[1:6]), options)[0].to(given.x.dtype),)


def _rope(operands: Sequence[Any], options: Any) -> Results:
    given = RopeOperands(*operands)
    x = _wide(_heads_first(given.x, options.layout))
    tokens, pairs = x.shape[-2], (x.shape[-1] if options.rotary_dim is None else options.rotary_dim) // 2
    positions = torch.arange(tokens, device=x.device) if given.positions is None else given.positions
    positions = _per_sequence(positions, x, 1, tokens, 1) + _per_sequence(given.offset, x, 1, 1, 1)
    if given.cos is None:  # float32 angles would lose digits from position 100 on
        freqs = [options.base ** (-i / pairs) for i in range(pairs)] if given.freqs is None else given.freqs
        angles = positions.double() * torch.as_tensor(freqs, dtype=torch.float64, device=x.device)
        turn = angles.new_tensor(2 * torch.pi)
        angles = (angles - turn * (angles / turn).round()).to(x.dtype)
        cos, sin = angles.cos(), angles.sin()
    else:
        cos, sin = (_rows_of(table, given.x, x, positions, pairs, options) for table in (given.cos, given.sin))
    sin, axis = -sin if options.backward else sin, -1 if options.interleaved else -2
    first, second = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if options.interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2)
    return (_in_layout(torch.cat([turned, x[..., 2 * pairs :]], -1), options.layout, given.x).to(given.x.dtype),)


def _attention(operands: Sequence[Any], options: Any) -> Results:
    given = AttentionOperands(*operands)
    if options.dropout or given.cu_seqlens_q is not None:
        raise UnsupportedError("attention with dropout or packed sequences cannot be exported to ONNX")
    if options.num_heads is None:
        q, k, v = (_wide(_heads_first(x, options.layout)) for x in given[:3])
    else:
        dim = given.q.shape[-1] // options.num_heads
        heads = options.num_heads, *[given.k.shape[-1] // dim] * 2
        q, k, v = (_wide(x.unflatten(-1, (n, -1)).transpose(-3, -2)) for x, n in zip(given, heads, strict=False))
    if (group := q.shape[-3] // k.shape[-3]) > 1:
        k, v = (x.unsqueeze(-3).expand(*x.shape[:-2], group, -1, -1).flatten(-4, -3) for x in (k, v))

    logits, in_length = _logits(given, options, q, k)
    sinks = None if given.sinks is None else torch.as_tensor(given.sinks).to(q)[:, None, None]
    exps, peak = _exps(logits if sinks is None else torch.cat([logits, sinks.expand_as(logits[..., :1])], -1), -1)
    total = exps.sum(-1, keepdim=True)
    values = v if given.kv_lengths is None else v.masked_fill(~in_length.transpose(-1, -2), 0)
    out = ((exps if sinks is None else exps[..., :-1]) @ values / total.clamp(min=1)).to(given.q.dtype)
    lse = (peak + total.log())[..., 0]
    if options.num_heads is not None:
        return out.transpose(-3, -2).flatten(-2), lse
    return _in_layout(out, options.layout, given.q), lse[0] if given.q.ndim == 2 else lse


def _logits(given: AttentionOperands, options: Any, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """With -inf for what is hidden. Also returns which keys lie within their sequence's length."""
    i, j = torch.arange(q.shape[-2], device=q.device)[:, None], torch.arange(k.shape[-2], device=q.device)
    q_len, kv_len = (
        x.shape[-2] if lengths is None else _per_sequence(lengths, q, 1, 1, 1).clamp(0, x.shape[-2])
        for x, lengths in ((q, given.q_lengths), (k, given.kv_lengths))
    )
    ahead = j - i - (kv_len - q_len if given.q_offset is None else _per_sequence(given.q_offset, q, 1, 1, 1))
    scores = q @ k.transpose(-1, -2) * (q.shape[-1] ** -0.5 if options.scale is None else options.scale)
    if options.softcap is not None:
        scores = options.softcap * (scores / options.softcap).tanh()
    if given.alibi_slopes is not None:
        scores = scores - _per_sequence(given.alibi_slopes, q, q.shape[-3], 1, 1).to(q.dtype) * ahead.abs()
    if given.bias is not None:
        scores = scores + torch.as_tensor(given.bias).to(q)

    visible, (left, right) = (i < q_len) & (j < kv_len), options.window or (None, None)
    for side, distance in ((left, -ahead), (0 if options.causal else right, ahead)):
        if side is not None:
            visible = visible & (distance <= side)
    if given.mask is not None:
        visible = visible & torch.as_tensor(given.mask, device=q.device).bool()
    return scores.masked_fill(~visible, -torch.inf), j < kv_len


_FORMULAS = {ATTENTION: _attention, SOFTMAX: _softmax, ROPE: _rope, MSE: _mse}
_FORMULAS |= {NORMED_ROPE: _normed_rope, CROSS_ENTROPY: _cross_entropy, LINEAR_LOSS: _linear_loss}
