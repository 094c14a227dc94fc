"""Our ops as `torch.ops.unified_attn.*`: what `torch.compile`, `torch.export` and other tracers record.

An op takes the facade's operands as tensors, then those that are Python ints as `integers` in `slots`, the facade's
options and the backend. Its body is the eager call, so shapes and values are validated when the graph runs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..dispatch import Op
from ..ops import attention, merge, mse, rope, softmax
from ..ops.attention_form import AttentionOptions
from ..ops.heads import Heads
from ..problems import MAX_POSITION, AttentionOperands, MergeOperands, MseOperands, RopeOperands, SoftmaxOperands
from ..tiles import TileConfig
from . import torch_autograd
from .base import Operation, Saved
from .torch import on_device


class Result(NamedTuple):
    """What a tracer needs to know of a result before there is one."""

    shape: Sequence[int]
    dtype: torch.dtype


Results = Sequence[Result | None]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _like(x: Tensor) -> Result:
    return Result(x.shape, x.dtype)


def _attention(operands: Sequence[Any], settings: Sequence[Any]) -> Results:
    (q, k, v), options = operands[:3], AttentionOptions(*settings)
    if options.num_heads is None:
        width, rows = v.shape[-1], Heads.of("q", tuple(q.shape), options.layout).rows
    else:
        width, rows = v.shape[-1] * q.shape[-1] // k.shape[-1], (*q.shape[:-2], options.num_heads, q.shape[-2])
    return Result((*q.shape[:-1], width), q.dtype), Result(rows, _wide(q.dtype))


def _attention_backward(operands: Sequence[Any], settings: Sequence[Any]) -> Results:
    given, options = AttentionOperands(*operands), AttentionOptions(*settings)

    def gradient(x: Tensor) -> Result:
        as_it_is = x.is_floating_point() and not (x.dtype == torch.float64 and given.q.is_mps)
        return Result(x.shape, x.dtype if as_it_is else _wide(given.q.dtype))

    dbias = gradient(given.bias) if options.bias_grad else None
    return *map(_like, operands[:3]), dbias, None if given.sinks is None else gradient(given.sinks)


def _merge(operands: Sequence[Any], options: Sequence[Any]) -> Results:
    outs, lses = operands[:2]
    return Result(outs.shape[1:], outs.dtype), Result(lses.shape[1:], _wide(outs.dtype))


def _mse(operands: Sequence[Any], options: Sequence[Any]) -> Results:
    dtype = torch.promote_types(operands[0].dtype, operands[1].dtype)
    return [Result(operands[0].shape, dtype) if options[0] == "none" else Result((), _wide(dtype))]


def _like_operands(count: int) -> Callable[[Sequence[Any], Sequence[Any]], Results]:
    return lambda operands, options: [_like(x) for x in operands[:count]]


def _is_token_major(x: Tensor) -> bool:
    """Whether `[..., H, T, D]` lies as `[..., T, H, D]`. Kernels then lay their results out alike."""
    return x.ndim >= 3 and bool(x.shape[-3] > 1 and x.shape[-2] > 1 and 0 < x.stride(-3) < x.stride(-2))


def _laid_out(x: Tensor, token_major: bool) -> Tensor:
    """A compiler relies on a result's strides, which backends are free to choose. On a GPU this copies nothing."""
    return x.transpose(-3, -2).contiguous().transpose(-3, -2) if token_major else x.contiguous()


def _option(value: Any) -> Any:
    """A schema's lists, as the tuples that a plan's key needs."""
    return tuple(value) if isinstance(value, list) else value


def _define(
    op: Op,
    names: Sequence[str],
    options_schema: str,
    returns: str,
    describe: Callable[[Sequence[Any], Sequence[Any]], Results],
    follow_first: int = 0,
) -> None:
    """The first `follow_first` results are token-major when the first operand is. Others are contiguous."""
    count = len(names)

    def unpack(arguments: Sequence[Any]) -> tuple[list[Any], tuple[Any, ...], Any]:
        operands, (integers, slots, *options, backend) = list(arguments[:count]), arguments[count:]
        for slot, integer in zip(slots, integers, strict=True):
            operands[slot] = integer
        if "tiles" in options_schema and options[_TILES] is not None:
            options[_TILES] = TileConfig(*options[_TILES])
        return operands, tuple(map(_option, options)), backend

    def deliver(first: Tensor, results: Sequence[Any]) -> Any:
        followers = follow_first if follow_first and _is_token_major(first) else 0
        results = [x if x is None else _laid_out(x, index < followers) for index, x in enumerate(results)]
        return tuple(results) if len(results) > 1 else results[0]

    def run(*arguments: Any) -> Any:
        return deliver(arguments[0], op.execute(on_device(arguments[0].device), *unpack(arguments)))

    def fake(*arguments: Any) -> Any:
        results, first = describe(*unpack(arguments)[:2]), arguments[0]
        return deliver(first, [x and first.new_empty(x.shape, dtype=x.dtype) for x in results])

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.rest = inputs[count:]
        if op.gradient:
            tensors = [None if slot in op.gradient.forgets else x for slot, x in enumerate(inputs[:count])]
            results = output if isinstance(output, tuple) else (output,)
            ctx.save_for_backward(*tensors, *(results if op.gradient.keeps_results else ()))

    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        if op.gradient is None:
            torch_autograd.refuse_second_derivative(op)
        saved = ctx.saved_tensors
        operands, options, backend = unpack((*saved[:count], *ctx.rest))
        needed = [slot for slot in op.gradient.slots if ctx.needs_input_grad[slot]]
        gradients = torch_autograd.gradients_of(
            op, Saved(operands, options, backend, saved[count:]), cotangents, needed
        )
        return tuple(gradients.get(slot) for slot in range(count + len(ctx.rest)))

    tensors = ", ".join(f"Tensor? {name}" for name in names)
    schema = f"({tensors}, SymInt[] integers, int[] slots, {options_schema}, str? backend) -> {returns}"
    defined = torch.library.custom_op(f"unified_attn::{op.name}", run, mutates_args=(), schema=schema)
    defined.register_fake(fake)
    defined.register_autograd(backward, setup_context=setup_context)


_OPEN_SIDE = 4 * MAX_POSITION  # of a window: the facade reads a side beyond every key as none
_TILES = AttentionOptions._fields.index("tiles")
_ATTENTION_OPTIONS = (
    "str layout, int? num_heads, float? scale, bool causal, SymInt[]? window, float? softcap, float dropout, "
    "bool return_lse, bool deterministic, int[]? tiles, bool bias_grad"
)
_ROPE_OPTIONS = "float base, bool interleaved, int? rotary_dim, str layout, bool backward"
_SOFTMAX_OPTIONS = "int axis, bool backward"
_MERGE_OPTIONS = "str layout, bool backward"
_MSE_OPTIONS = "str reduction, bool backward"
_PAIR = "(Tensor, Tensor)"
_GRADIENTS = "(Tensor, Tensor, Tensor, Tensor?, Tensor?)"

_define(attention.ATTENTION, attention.FORWARD_OPERANDS, _ATTENTION_OPTIONS, _PAIR, _attention, 1)
_define(attention.ATTENTION_BACKWARD, AttentionOperands._fields, _ATTENTION_OPTIONS, _GRADIENTS, _attention_backward, 3)
_define(merge.MERGE, MergeOperands._fields, _MERGE_OPTIONS, _PAIR, _merge)
_define(merge.MERGE_BACKWARD, MergeOperands._fields, _MERGE_OPTIONS, _PAIR, _like_operands(2))
_define(rope.ROPE, RopeOperands._fields, _ROPE_OPTIONS, "Tensor", _like_operands(1), 1)
_define(softmax.SOFTMAX, SoftmaxOperands._fields, _SOFTMAX_OPTIONS, "Tensor", _like_operands(1))
_define(softmax.SOFTMAX_BACKWARD, SoftmaxOperands._fields, _SOFTMAX_OPTIONS, "Tensor", _like_operands(1))
_define(mse.MSE, MseOperands._fields, _MSE_OPTIONS, "Tensor", _mse)
_define(mse.MSE_BACKWARD, MseOperands._fields, _MSE_OPTIONS, "Tensor", _like_operands(1))


def call(op: Operation, operands: tuple[Any, ...], options: tuple[Any, ...], backend: Any) -> tuple[Any, ...]:
    """A call of the facade as a call of its op. Dynamo traces this function."""
    if op.name in ("softmax", "rope") and operands[-1] is not None:
        return (_call_into(operands[-1], op, (*operands[:-1], None), options, backend),)
    for slot, x in enumerate(operands):
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            torch_autograd.refuse_constant(op, slot)
    if op.gradient is not None:
        options = op.gradient.options(options)
    slots = [slot for slot, x in enumerate(operands) if _is_integer(x)]
    integers = [_signed(operands[slot]) for slot in slots]
    tensors = [None if x is None or _is_integer(x) else _tensor(x) for x in operands]
    results = getattr(torch.ops.unified_attn, op.name)(
        *tensors, integers, slots, *[_setting(x) for x in options], backend
    )
    return (results,) if isinstance(results, Tensor) else tuple(results)


def _call_into(out: Any, op: Operation, operands: tuple[Any, ...], options: tuple[Any, ...], backend: Any) -> Tensor:
    x = operands[0]
    if not isinstance(out, Tensor) or out.dtype != x.dtype or out.device != x.device:
        raise TypeError(f"out must be a tensor with the dtype and device of x, {x.dtype} on {x.device}")
    if out.shape != x.shape:
        raise ValueError(f"out must have the shape of x, {tuple(x.shape)}, got {tuple(out.shape)}")
    if x.requires_grad or out.requires_grad:
        raise ValueError("out cannot be given when x or out requires a gradient")
    return out.copy_(call(op, operands, options, backend)[0])


def _setting(option: Any) -> Any:
    """An option as a schema can hold it. A list with None in it could not be saved with its graph."""
    if isinstance(option, TileConfig):
        return [x for x in (option.block_q, option.block_kv, option.threads) if x is not None]
    if isinstance(option, (tuple, list)):
        return [_OPEN_SIDE if side is None else side for side in option]
    return option


def _is_integer(x: Any) -> bool:
    return isinstance(x, (int, torch.SymInt))


def _signed(x: int) -> int:
    """A seed may have 64 bits, and counts modulo 2^64. Any other value this large is out of range either way."""
    return x if -(2**63) <= x < 2**63 else (x + 2**63) % 2**64 - 2**63


def _tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else torch.as_tensor(np.asarray(x), device="cpu")
