"""What symbols need under `torch.compile`, which cannot read a function's name and misses a symbol in a tuple index."""

from collections.abc import Sequence
from typing import Any

import torch

from .symbols import Symbol, called_by_torch, torch_name

_name = torch.compiler.assume_constant_result(lambda function: torch_name(function))


class SymbolMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), options: Any = None) -> Any:
        options = options or {}
        for x in (*args, *options.values()):
            if isinstance(x, Symbol) or (isinstance(x, tuple) and any(isinstance(item, Symbol) for item in x)):
                return called_by_torch(_name(function), args, options)
        return function(*args, **options)
