"""Every private name of PyTorch that we use. When a release of PyTorch moves one, this is the file to change."""

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

__all__ = ["enable_single_level_autograd_function", "tree_map_only"]

_C = torch._C

# Transforms and tracers

count_dispatch_modes, is_jit_tracing = _C._len_torch_dispatch_stack, _C._is_tracing
is_in_torch_func = _C._are_functorch_transforms_active
is_in_autocast = _C._is_any_autocast_enabled  # on any device but MPS


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether anything is watching that sees ops, and would miss a launch."""
    return count_dispatch_modes() or is_jit_tracing() or is_in_torch_func() or forward_ad._current_level >= 0


def without_torch_function() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_no_memory(x: Tensor) -> bool:
    """Whether `x` only stands for values: a wrapper that a transform made, or autograd's zeros without storage."""
    functorch = _C._functorch
    return functorch.is_functorch_wrapped_tensor(x) or functorch.is_legacy_batchedtensor(x) or x._is_zerotensor()


def is_recording_a_graph() -> bool:
    """Whether `make_fx`, `torch.export` or `torch.jit.trace` is at work."""
    modes = _C._TorchDispatchModeKey.PROXY, _C._TorchDispatchModeKey.FAKE
    return is_jit_tracing() or any(_C._get_dispatch_mode(mode) is not None for mode in modes)


def is_differentiated_or_mapped(x: Tensor) -> bool:
    """By `torch.func`, at any level."""
    functorch = _C._functorch
    while functorch.is_functionaltensor(x):
        x = functorch.get_unwrapped(x)
    return functorch.is_functorch_wrapped_tensor(x)


def add_to_flop_counters(formulas: dict[Any, Callable[..., int]]) -> None:
    """To each active `FlopCounterMode`. The public registry imports Triton, and is read only as a counter is made."""
    for index in range(count_dispatch_modes()):
        counter = getattr(_C._get_dispatch_stack_at(index), "counter", None)
        if isinstance(registry := getattr(counter, "flop_registry", None), dict):
            registry.update(formulas | registry)


def unseen_by_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, but it imports Dynamo only when it is called."""
    return torch._disable_dynamo(function)


def run_while_dynamo_traces(*functions: Any) -> None:
    """`torch.compiler.assume_constant_result` for each, without importing Dynamo."""
    for function in functions:
        function._dynamo_marked_constant = True


def script_as(function: Callable[..., Any], op: str) -> None:
    """Make TorchScript compile a call of `function` as this op. It notes the address, which may be used again."""
    torch.jit._builtins._register_builtin(function, op)
    weakref.finalize(function, torch.jit._builtins._get_builtin_table().pop, id(function), None)


def encoder_blocks(layer: Any) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The attention and the feed-forward half of an `nn.TransformerEncoderLayer`, without norms and residuals."""
    return layer._sa_block, layer._ff_block


_call_unseen = unseen_by_dynamo(lambda function, *args: function(*args))


def call_unseen_by_dynamo(function: Callable[..., Any], *args: Any) -> Any:
    """It does not load Dynamo, which takes a second."""
    return _call_unseen(function, *args) if "torch._dynamo" in sys.modules else function(*args)


def autograd_functions_being_traced() -> int:
    """Within how many `autograd.Function`s Dynamo now is. It may inline their `forward`, and leave no other sign."""
    return sum(frame.f_code.co_name == "call_apply" for frame, _ in traceback.walk_stack(None))


def with_passing_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """For a function that undoes what it changes. Within a checkpoint, Dynamo would refuse the change."""
    from torch._dynamo import utils

    allowing = getattr(utils, "_disable_side_effect_safety_checks_for_current_subtracer", None)
    return function(*args) if allowing is None else allowing(function, *args)


def spelled(reals: Any) -> str:
    """Floats as one argument of an op, as `torch.jit.trace` takes no list of them. Dynamo fixes each at its value."""
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        reals = [guard_scalar(x) for x in reals]
    return " ".join([f"{x}" for x in reals])


def configure_compiler_for_benchmarks() -> None:
    """Otherwise it gives up on a function after eight shapes, and frees saved tensors that a benchmark uses again."""
    import torch._dynamo.config
    import torch._functorch.config

    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    torch._functorch.config.donated_buffer = False


# Autograd

SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction  # may be applied inside an op's kernel
forward_mode, is_forward_mode_enabled = forward_ad._set_fwd_grad_enabled, _C._is_fwd_grad_enabled


def quick_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without the 4 µs in which it prepares for torch.func. Its node calls `backward` directly."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


def layout_guard(tensors: Any) -> Callable[..., bool] | None:
    """Tells in one call whether tensors are like these in all but their addresses. It refuses one that comes twice."""
    guards = getattr(_C._dynamo.guards, "TensorGuards", None)
    return guards and guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def version_of(x: Tensor) -> int:
    """It rises with each write in place. An inference tensor has none."""
    return x._version


def without_views(results: tuple[Any, ...]) -> tuple[Any, ...]:
    """Autograd would forbid writing in place to a view that was made inside a node."""
    return tuple([x if x is None or x._base is None else x.detach() for x in results])


# The dispatcher

_DEVICE_KEYS = (_C.DispatchKey.CPU, _C.DispatchKey.CUDA, _C.DispatchKey.MPS)
_only_devices: dict[int, bool] = {}


def is_only_a_device_below_autograd(keys: Any) -> bool:
    """Whether redispatching with these keys would go straight to an op's own kernel."""
    answer = _only_devices.get(raw := keys.raw_repr())
    if answer is None:
        answer = _only_devices[raw] = (keys & _C._after_autograd_keyset).highestPriorityTypeId() in _DEVICE_KEYS
    return answer


@contextlib.contextmanager
def below_autograd(keys: Any) -> Iterator[Any]:
    """Gives the keys to redispatch with."""
    with _C._AutoDispatchBelowAutograd():
        yield keys & _C._after_autograd_keyset


def may_change_its_operands(op: Any) -> bool:
    return op.is_view or op._schema.is_mutable


# Subclasses

no_torch_function = _C._disabled_torch_function_impl
without_torch_functions = _C.DisableTorchFunction
make_wrapper_subclass = Tensor._make_wrapper_subclass


# CUDA


def stream_getter(index: int) -> Callable[[], int]:
    """The public `current_stream` takes 5 µs."""
    raw = getattr(_C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
    return functools.partial(raw, index)


def empty_strided_on(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """Compiled graphs allocate with a function that takes half the time, but knows no GPU besides the current one."""
    on_current_gpu = getattr(_C._dynamo.guards, "_empty_strided_cuda", None) if device.type == "cuda" else None
    current: Any = getattr(_C, "_cuda_getDevice", None)
    index = device.index or 0

    def empty_strided(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        if on_current_gpu and current() == index:
            return on_current_gpu(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return empty_strided
