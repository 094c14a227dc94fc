"""The families of models whose code `patch` knows."""

from typing import Any

_GEMMAS = ("gemma", "gemma2", "gemma3")
_OTHERS = ("llama", "mistral", "ministral", "mixtral", "phi", "phi3", "smollm3")
_QWENS = ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_FAMILIES = {f"transformers.models.{name}.modeling_{name}": name for name in (*_GEMMAS, *_OTHERS, *_QWENS)}


def family_of(module: Any) -> str | None:
    """By where its `forward` was written, so a subclass with one of its own has none."""
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return _FAMILIES.get(owner.__module__)


def is_gemma(module: Any) -> bool:
    return family_of(module) in _GEMMAS
