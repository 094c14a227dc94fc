"""Our ops as `torch.ops.unified_attn.*`: what `torch.func`, `torch.compile`, `torch.export` and other tracers see.

An op's kernel is the eager call, so shapes and values are validated when the graph runs.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import dispatch, torch_private
from ...arrays.torch import library_of, signature_of_tensor, traced_library_of
from ...dispatch import Key, Layout, Prepared, Results, backend_setting, plans
from ...errors import UnsupportedArgumentError
from ...ops import batching
from ...ops.catalogue import OPS
from ...ops.definition import Op
from ...torch_private import is_in_forward_mode, is_only_a_device_below_autograd
from .autocast import cast
from .autograd import refuse_constant
from .graph_autograd import record
from .onnx import formula_of
from .schemas import Schema, pack

_LIBRARY = torch.library.Library("unified_attn", "FRAGMENT")
FLOP_FORMULAS: dict[Any, Callable[..., int]] = {}  # by graph op, as `FlopCounterMode` takes them
_is_grad_enabled, _is_dynamo_compiling = torch.is_grad_enabled, torch.compiler.is_dynamo_compiling


def apply_with_autocast(op: Op, operands: tuple[Any, ...], options: Any, backend: str | None) -> Results:
    return apply(op, cast(op, operands), options, backend)


def apply(op: Op, operands: tuple[Any, ...], options: Any, backend: str | None) -> Results:
    """A call of the facade as a call of its graph op. Dynamo traces this function."""
    if op.operands[-1] == "out" and operands[-1] is not None:
        return (_apply_into(operands[-1], op, (*operands[:-1], None), options, backend),)
    if any(type(x).__name__ == "DTensor" for x in operands):  # by name: importing the class takes a second
        from .sharded import apply_to_shards

        return apply_to_shards(apply, op, operands, options, backend)
    # Naming `torch.onnx` imports it, which takes 60 ms. Dynamo cannot trace a look into `sys.modules`.
    if (_is_dynamo_compiling() or "torch.onnx" in sys.modules) and torch.onnx.is_in_onnx_export():
        return formula_of(op, operands, options)
    _refuse_subclasses(op, operands)
    for slot, x in enumerate(operands):
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            refuse_constant(op, slot)
    if op.derivative is not None and op.derivative.options is not None:
        options = op.derivative.options(options)
    overloads = getattr(torch.ops.unified_attn, op.name)
    results = (overloads.dual if is_in_forward_mode() else overloads.default)(*pack(op, operands, options, backend))
    return (results,) if isinstance(results, Tensor) else tuple(results)


def _apply_into(out: Any, op: Op, operands: tuple[Any, ...], options: Any, backend: str | None) -> Tensor:
    x = operands[0]
    if not isinstance(out, Tensor) or out.dtype != x.dtype or out.device != x.device:
        raise TypeError(f"out must be a tensor with the dtype and device of x, {x.dtype} on {x.device}")
    if out.shape != x.shape:
        raise ValueError(f"out must have the shape of x, {tuple(x.shape)}, got {tuple(out.shape)}")
    if x.requires_grad or out.requires_grad:
        raise ValueError("out cannot be given when x or out requires a gradient")
    return out.copy_(apply(op, operands, options, backend)[0])


def _refuse_subclasses(op: Op, operands: Sequence[Any]) -> None:
    """These would need a rule of their own for each of our ops."""
    for name, x in zip(op.operands, operands, strict=False):
        if isinstance(x, Tensor):
            if x.is_nested:
                raise UnsupportedArgumentError(f"{name} must be a dense tensor, got a nested one")
            if kind := _WITHOUT_RULES.get(type(x).__name__):
                raise UnsupportedArgumentError(f"{name} must be a plain tensor, got {kind}")


_WITHOUT_RULES = {  # by name: importing the classes takes a second
    "DTensor": "a DTensor in a graph that was traced without one",
    "MaskedTensor": "a MaskedTensor: pass its get_data()",
}


def _laid_out(x: Tensor, token_major: bool) -> Tensor:
    return x.transpose(-3, -2).contiguous().transpose(-3, -2) if token_major else x.contiguous()


def _empty(like: Tensor, layout: Layout) -> Tensor:
    return _laid_out(like.new_empty(layout[0], dtype=getattr(torch, layout[1])), layout[2])


def _plan(op: Op, operands: Sequence[Any], options: Any, backend: str | None) -> Prepared:
    """A compiler relies on the results' strides, which a backend that allocates for itself is free to choose."""
    library = library_of(operands[0])
    prepared = dispatch.prepare(op, library, operands, options, backend)
    if prepared.follows_layouts:
        return prepared
    layouts = op.layouts(library, operands, options)

    def run(operands: Sequence[Any]) -> Results:
        return tuple([y and _laid_out(x, y[2]) for x, y in zip(prepared.run(operands), layouts, strict=True)])

    return prepared._replace(run=run)


def _kernel(op: Op, schema: Schema) -> Callable[..., Any]:
    count, is_single = len(op.operands), len(op.results) == 1

    def kernel(*arguments: Any) -> Any:
        if _is_dynamo_compiling():  # Dynamo gave up on the caller, and tries each function below it
            return untraced(*arguments)
        key: Key | None
        operands = schema.operands(arguments) if arguments[count] else arguments[:count]
        try:
            signature = [x if x is None else signature_of_tensor(x) for x in arguments[:count]]
            run = plans.get(key := ((schema, backend_setting(), *schema.settings(arguments)), tuple(signature)))
        except RuntimeError:  # a sparse tensor: the facade will name it
            key = run = None
        if run is None and (run := dispatch.resized(op, key, operands)) is None:
            run = dispatch.remember(op, key, _plan(op, *schema.unpack(arguments)))
        results = run(operands)
        return results[0] if is_single else results

    untraced = torch_private.unseen_by_dynamo(kernel)
    return kernel


def _define(op: Op, schema: Schema, is_dual: bool) -> None:
    """Make `torch.ops.unified_attn.<its name>`, or its overload for calls that were traced in forward mode.

    A graph of Dynamo's enters forward mode without telling Python, so there only the overload can tell.
    """
    name = f"{op.name}.dual" if is_dual else op.name
    _LIBRARY.define(name + schema.text, tags=(torch.Tag.pt2_compliant_tag,))
    overloads, kernel = getattr(torch.ops.unified_attn, op.name), _kernel(op, schema)
    overload = overloads.dual if is_dual else overloads.default

    def returned(results: Sequence[Any]) -> Any:
        return tuple(results) if len(results) > 1 else results[0]

    def fake(*arguments: Any) -> Any:
        layouts = op.layouts(traced_library_of(arguments[0]), *schema.unpack(arguments)[:2])
        return returned([layout and _empty(arguments[0], layout) for layout in layouts])

    def differentiable(keys: Any, *arguments: Any) -> Any:
        if _is_dynamo_compiling():
            return untraced(keys, *arguments)
        if not (_is_grad_enabled() or is_dual or is_in_forward_mode()) and is_only_a_device_below_autograd(keys):
            return kernel(*arguments)  # as in a compiled graph. Redispatching would convert every argument twice more
        _refuse_subclasses(op, arguments)

        def below() -> Results:
            with torch_private.below_autograd(keys) as lower:
                results = overload.redispatch(lower, *arguments)
            return (results,) if isinstance(results, Tensor) else tuple(results)

        return returned(record(apply, below, op, *schema.unpack(arguments)))

    def batched(info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
        operands, options, backend = schema.unpack(arguments)
        mapped = [slot for slot in range(len(operands)) if axes[slot] is not None]
        for slot in mapped:
            operands[slot] = operands[slot].movedim(axes[slot], 0)
        results = batching.vmap(apply, op, operands, options, backend, mapped)
        return returned(results), returned([None if x is None else 0 for x in results])

    untraced = torch_private.unseen_by_dynamo(differentiable)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, differentiable, "Autograd", with_keyset=True)
    torch.library.register_fake(overload, fake, lib=_LIBRARY)
    torch.library.register_vmap(overload, batched, lib=_LIBRARY)


def _register(op: Op) -> None:
    schema = Schema(op)
    _define(op, schema, is_dual=False)
    _define(op, schema, is_dual=True)
    if flops := op.flops:  # last, as each new overload changes the hash of this key
        overloads = getattr(torch.ops.unified_attn, op.name)
        FLOP_FORMULAS[overloads] = lambda *arguments, out_val: flops(*schema.unpack(arguments)[:2])


for _op in OPS:
    _register(_op)
