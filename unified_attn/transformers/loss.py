"""A causal language model's loss. In training, its head hands over lazy logits, and the loss never reads them."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..api import cross_entropy, linear_cross_entropy
from ..bindings.torch.autocast import cast
from ..ops.linear_loss import LINEAR_LOSS
from ..switching import report
from ..torch_private import has_hooks, has_own_dispatch, is_transformed
from .logits import LazyLogits, lazy_linear


class _Thread(threading.local):
    head: Any = None  # whose logits go to a loss


_thread = _Thread()


def is_plain_head(head: Any) -> bool:
    """Adapters, quantization and sharding each change its class, or hook into it."""
    return type(head) is torch.nn.Linear and not has_hooks(head) and not has_own_dispatch(type(head.weight))


def _is_training(model: Any) -> bool:
    return bool(model.training) and not torch.is_inference_mode_enabled()


@functools.cache
def model_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or kwargs.get("labels") is None or not _is_training(self):
            return original(self, *args, **kwargs)
        before, _thread.head = _thread.head, self.lm_head
        try:
            return original(self, *args, **kwargs)
        finally:
            _thread.head = before

    signed: Any = forward
    signed.__signature__ = inspect.signature(original)  # `Trainer` and `generate` read it
    return forward


def forward(self: Any, input: Tensor) -> Tensor:
    """Of the head."""
    if torch.compiler.is_dynamo_compiling() or _thread.head is not self or is_transformed() or not is_plain_head(self):
        return torch.nn.functional.linear(input, self.weight, self.bias)
    return lazy_linear(*cast(LINEAR_LOSS, (input, self.weight, self.bias)))


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """With the arguments of transformers' `ForCausalLMLoss`."""
    if shift_labels is None:
        shift_labels = torch.cat([labels[..., 1:], torch.full_like(labels[..., :1], ignore_index)], -1)
    target = shift_labels.to(logits.device).reshape(logits.shape[:-1])
    options: dict[str, Any] = {
        "ignore_index": ignore_index,
        "reduction": "mean" if num_items_in_batch is None else "sum",
    }
    if isinstance(logits, LazyLogits) and (head := logits.head()):
        report.count_served("linear_cross_entropy")
        loss = linear_cross_entropy(head.hidden, head.weight, target, bias=head.bias, softcap=head.softcap, **options)
    else:
        report.count_served("cross_entropy, of stored logits")
        loss = cross_entropy(logits.read() if isinstance(logits, LazyLogits) else logits, target, **options)
    if num_items_in_batch is None:
        return loss
    return loss / (num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch)
