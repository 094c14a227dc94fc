"""Patching one model: each change is an attribute of one of its modules, and none is a parameter or a buffer."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any

from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from ..switching.changes import Changes
from ..switching.report import add_note
from ..torch import counted  # noqa: F401  (it lets torch.compile trace the counting)
from . import layers, loss
from .families import family_of, is_gemma

_OURS = "unified_attn"


class _ModelPatch:
    def __init__(self, changes: Changes, keep_logits: bool) -> None:
        self.changes, self.keep_logits = changes, keep_logits
        self.left: dict[str, None] = {}

    def leave(self, what: str, module: Any, reason: str = "its code is not known") -> None:
        self.left[f"Left alone: {what} of {type(module).__name__}, as {reason}."] = None

    def set(self, module: Any, name: str, value: Any) -> None:
        """Whatever has wrapped it since then keeps it."""
        own = vars(module)
        own[name] = value
        self.changes.on_undo(lambda: own.pop(name) if own.get(name) is value else None)

    def set_forward(self, what: str, module: Any, forward: Callable[..., Any]) -> None:
        if "forward" in vars(module):
            self.leave(what, module, "its forward has been replaced already")
        else:
            self.set(module, "forward", MethodType(forward, module))

    def attention(self, model: Any) -> None:
        before, copies = model.config._attn_implementation, dict[int, Any]()
        if before == _OURS:
            return
        if not getattr(model, "_supports_attention_backend", False):
            return self.leave("the attention", model, "it does not call transformers' attention interface")
        copy.deepcopy(model.config, copies)  # the choice is kept in the config, which other models may share
        for module in model.modules():
            if id(config := vars(module).get("config")) in copies and config is not None:
                module.config = copies[id(config)]
        model.set_attn_implementation(_OURS)
        self.changes.on_undo(lambda: model.set_attn_implementation(before))

    def layer(self, module: Any) -> None:
        name, forward, is_known = type(module).__name__, type(module).forward, family_of(module) is not None
        if name.endswith("RMSNorm") and is_known:
            self.set_forward("the norm", module, layers.norm_forward(forward, is_gemma(module)))
        elif name.endswith("RMSNorm"):
            self.leave("the norm", module)
        elif name.endswith("Attention") and is_known and layers.rotates(forward):
            self.set_forward("the RoPE", module, layers.attention_forward(forward))
        elif name.endswith("Attention"):
            self.leave("any RoPE", module)

    def loss(self, model: Any) -> None:
        if family_of(model) is None or not type(model).__name__.endswith("ForCausalLM"):
            return self.leave("the loss", model, "it is no causal language model whose code is known")
        if "_loss_function" in vars(model) or model.loss_function is not ForCausalLMLoss:
            return self.leave("the loss", model, "its loss_function has been replaced already")
        self.set(model, "_loss_function", loss.causal_loss)
        if self.keep_logits:
            return
        if not loss.is_plain_head(model.lm_head):
            return self.leave("the logits", model, "its lm_head is no plain nn.Linear")
        self.set_forward("the logits", model, loss.model_forward(type(model).forward))
        self.set_forward("the logits", model.lm_head, loss.forward)


def patch_model(model: Any, keep_logits: bool) -> Callable[[], None]:
    """Returns what undoes it. `model` may be a wrapper, such as peft's."""
    modules = list(model.modules()) if hasattr(model, "modules") else []
    outermost = next((x for x in modules if isinstance(x, PreTrainedModel)), None)
    if outermost is None:
        raise TypeError(f"model must be a PreTrainedModel of transformers or hold one, got {type(model).__name__}")
    patch = _ModelPatch(Changes(), keep_logits)
    try:
        patch.attention(outermost)
        for module in outermost.modules():
            patch.layer(module)
        patch.loss(outermost)
    except BaseException:
        patch.changes.undo()
        raise
    for note in patch.left:
        add_note(note)
    return patch.changes.undo
