"""A transformers model's whole training step as a benchmark's case: as it comes, with Liger's kernels, and patched."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

import unified_attn as ua

from ...errors import UnsupportedError
from ..accuracy import on_host, relative_error
from .contest import OURS, Contest, Entry
from .machines import Machine

STEP, STOCK, LIGER = "training step", "stock", "Liger"
_TOLERANCES = 5  # the reference is the stock model, which rounds in every layer as we do

QWEN3_06B = (
    ("vocab_size", 151936),
    ("hidden_size", 1024),
    ("intermediate_size", 3072),
    ("num_hidden_layers", 28),
    ("num_attention_heads", 16),
    ("num_key_value_heads", 8),
    ("head_dim", 128),
)

Forward = Callable[..., Any]


def _twin(model: Any) -> Any:
    """Modules of its own around the same weights, so that no contender's memory counts for another."""
    return copy.deepcopy(model, {id(x): x for x in model.parameters()})


def _with_liger(model: Any) -> Forward:
    """Liger also replaces globals of the model's module. They are in place only during its own calls."""
    namespace = vars(import_module(type(model).__module__))
    before = dict(namespace)
    with mock.patch.dict(namespace):
        import_module("liger_kernel.transformers").apply_liger_kernel_to_qwen3(model=model)
        replaced = {name: x for name, x in namespace.items() if x is not before.get(name)}
    return mock.patch.dict(namespace, replaced)(lambda **inputs: model(**inputs))


def _missing() -> Any:
    raise UnsupportedError("it needs PyTorch and transformers")


@dataclass(frozen=True)
class Qwen3Step:
    """Both passes and fused AdamW, from random weights. The learning rate is 0, so all contenders get the same ones."""

    name: str
    sizes: tuple[tuple[str, int], ...]
    batch: int
    tokens: int
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        return f"{self.name}, {self.batch} x {self.tokens} tokens {self.dtype}"

    def _model(self, machine: Machine) -> Any:
        import transformers

        config = transformers.Qwen3Config(**dict(self.sizes), tie_word_embeddings=True, use_cache=False)
        with machine.xp.device(machine.library.device):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(machine.xp, self.dtype)).train()

    def contests(self, machine: Machine) -> Iterator[Contest]:
        if machine.library.name != "torch" or not find_spec("transformers"):
            yield Contest(STEP, {OURS: _missing}, (), lambda name, call: None, str)
            return
        torch, model = machine.xp, self._model(machine)
        weights = list(model.parameters())
        optimizer = torch.optim.AdamW(weights, lr=0.0, fused=True)
        ids = torch.randint(model.config.vocab_size, (self.batch, self.tokens), device=machine.library.device)

        def step(forward: Forward, with_norms: bool = False) -> list[Any]:
            """It ends by reading the loss, so its time includes any waiting for the host."""
            optimizer.zero_grad()
            loss = forward(input_ids=ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            norms = [torch.stack([x.grad.float().norm() for x in weights])] if with_norms else []
            return [loss.detach().cpu(), *norms]

        expected = list(map(on_host, step(model, with_norms=True)))

        def error(name: str, call: Callable[..., Any]) -> float | None:
            return None if name == STOCK else relative_error(call(with_norms=True), expected)

        with contextlib.ExitStack() as patches:

            def ours() -> Callable[..., Any]:
                patches.enter_context(ua.transformers.patch(twin := _twin(model)))
                return functools.partial(step, twin)

            entries: dict[str, Entry] = {
                OURS: ours,
                STOCK: lambda: functools.partial(step, model),
                LIGER: lambda: functools.partial(step, _with_liger(_twin(model))),
            }
            yield Contest(STEP, entries, (), error, str, tolerances=_TOLERANCES)
