"""An op's schema in `torch.ops.unified_attn`, and the way between its arguments and those of the op's definition.

The arguments are the operands as tensors; those that are Python ints, as `integers` and their `slots`; the options; and
the backend. Saved graphs depend on their names and order.
"""

import typing
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ops.attention_form import Window
from ...ops.definition import Op
from ...ops.scalars import refuse_array
from ...problems import MAX_POSITION
from ...tile_sizes import TileSizes
from ...torch_private import spelled

_TYPES: dict[Any, str] = {bool: "bool", int: "int", float: "float", str: "str", Window: "SymInt[]", TileSizes: "int[]"}
_TYPES |= {tuple[int, ...]: "SymInt[]", tuple[float, ...]: "str"}
_SCHEMA_TYPES = _TYPES | {kind | None: f"{name}?" for kind, name in _TYPES.items()}
_OPEN_SIDE = 4 * MAX_POSITION  # of a window: the facade reads a side beyond every key as none


class Schema:
    def __init__(self, op: Op) -> None:
        self._count, self._options = len(op.operands), op.options
        types = typing.get_type_hints(op.options)
        self._tiles = [index for index, kind in enumerate(types.values()) if TileSizes in typing.get_args(kind)]
        self._reals = [index for index, kind in enumerate(types.values()) if kind == tuple[float, ...]]
        arguments = [f"Tensor? {name}" for name in op.operands] + ["SymInt[] integers", "int[] slots"]
        arguments += [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in types.items()] + ["str? backend"]
        self._lists = [index for index, text in enumerate(arguments[self._count + 1 :]) if "[]" in text]
        results = ", ".join(["Tensor"] * len(op.results))  # one that is not wanted is None all the same
        self.text = f"({', '.join(arguments)}) -> ({results})"

    def operands(self, arguments: Sequence[Any]) -> list[Any]:
        count = self._count
        operands = list(arguments[:count])
        for slot, integer in zip(arguments[count + 1], arguments[count], strict=True):
            operands[slot] = integer
        return operands

    def settings(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments from `slots` on, each of them hashable."""
        settings = list(arguments[self._count + 1 :])
        for index in self._lists:
            if settings[index] is not None:
                settings[index] = tuple(settings[index])
        return settings

    def unpack(self, arguments: Sequence[Any]) -> tuple[list[Any], Any, str | None]:
        """The operands, the options and the backend."""
        options: list[Any] = [tuple(x) if isinstance(x, list) else x for x in arguments[self._count + 2 : -1]]
        for index in self._tiles:
            options[index] = options[index] and TileSizes(*options[index])
        for index in self._reals:
            options[index] = tuple(map(float, options[index].split()))
        return self.operands(arguments), self._options(*options), arguments[-1]


def pack(op: Op, operands: Sequence[Any], options: Any, backend: str | None) -> list[Any]:
    """The arguments of a graph op. Dynamo traces this function."""
    slots = [slot for slot, x in enumerate(operands) if _is_integer(x)]
    tensors = [None if x is None or _is_integer(x) else _tensor(x) for x in operands]
    settings = [_setting(name, x) for name, x in zip(op.options._fields, options, strict=True)]
    return [*tensors, [_signed(operands[slot]) for slot in slots], slots, *settings, backend]


def _setting(name: str, option: Any) -> Any:
    """An option as a schema can hold it. A list with None in it could not be saved with its graph."""
    if isinstance(option, Tensor):  # the dispatcher would read its value, and lose its derivative
        refuse_array(name)
    if isinstance(option, TileSizes):
        return [x for x in (option.block_q, option.block_kv, option.threads) if x is not None]
    if name.endswith("_reals"):
        return spelled(option)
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
