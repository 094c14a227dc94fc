"""Our ops under each array library's autograd and transforms. A binding is imported once its arrays have been seen."""

from typing import Any

from .. import dispatch
from ..arrays import NUMPY, library_of
from ..dispatch import Prepared, Results
from ..ops.definition import Apply, Op

_bindings: dict[type, Apply] = {}


def apply(op: Op, operands: tuple[Any, ...], options: Any, backend: str | None) -> Results:
    """Run `op` through the binding of its first operand's library."""
    x = operands[0]
    if hasattr(x, "is_mps"):  # a tensor. Dynamo can trace this question, but not a look into `sys.modules`
        import torch

        if torch.compiler.is_dynamo_compiling():  # it must not see the table below: each new entry would recompile
            from .torch.graphs import apply_with_autocast

            return apply_with_autocast(op, operands, options, backend)
    binding = _bindings.get(type(x))
    if binding is None:
        binding = _bindings[type(x)] = _binding_of(library_of(x).name)
    return binding(op, operands, options, backend)


def prepare(op: Op, operands: tuple[Any, ...], options: Any, backend: str | None) -> Prepared:
    """What `apply` would run."""
    library = library_of(operands[0])
    if library.name == "torch":
        from .torch.autocast import cast

        operands = cast(op, operands)
    return dispatch.prepare(op, library, operands, options, backend)


def _binding_of(library: str) -> Apply:
    if library == "torch":
        from .torch import eager

        return eager.apply
    if library == "mlx":
        from . import mlx

        return mlx.apply
    if library == "cupy":
        from . import cupy

        return cupy.apply
    return lambda op, operands, options, backend: dispatch.execute(op, NUMPY, operands, options, backend)
