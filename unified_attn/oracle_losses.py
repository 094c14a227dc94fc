"""The oracle's cross-entropy. A target that is out of range makes its row NaN, as it does on a device."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_Array = NDArray[Any]


class _LinearGradients(NamedTuple):
    dhidden: _Array
    dweight: _Array | None
    dbias: _Array | None


def _float64(x: Any) -> _Array:
    return np.asarray(x).astype(np.float64)


@np.errstate(all="ignore")
def _rows(
    logits: Any,
    target: Any,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    backend: str | None = None,
) -> tuple[_Array, _Array]:
    """Each row's share of the loss, and the gradient of that."""
    x, target = _float64(logits), np.asarray(target)[..., None]
    u = x if softcap is None else softcap * np.tanh(x / softcap)
    peak = u.max(-1, keepdims=True)
    log_total = np.log(np.exp(u - peak).sum(-1, keepdims=True))
    log_p, lse = u - peak - log_total, peak + log_total

    is_target = np.arange(x.shape[-1]) == target
    wanted = (1 - label_smoothing) * is_target + label_smoothing / x.shape[-1]
    losses = -np.where(wanted > 0, wanted * log_p, 0).sum(-1, keepdims=True) + (z_loss * lse**2 if z_loss else 0)
    gradient = (np.exp(log_p) * (1 + 2 * z_loss * lse) - wanted) * (1 if softcap is None else 1 - (u / softcap) ** 2)

    counted, in_range = target != ignore_index, is_target.any(-1, keepdims=True)
    divisor = max(counted.sum(), 1) if reduction == "mean" else 1
    losses, gradient = (np.where(counted, np.where(in_range, y, np.nan), 0) / divisor for y in (losses, gradient))
    return losses[..., 0], gradient


def cross_entropy(logits: Any, target: Any, *, reduction: str = "mean", **options: Any) -> _Array:
    """-log(softmax(logits)) at the smoothed target, plus z_loss * logsumexp^2, over the rows that are counted."""
    losses = _rows(logits, target, reduction=reduction, **options)[0]
    return np.asarray(losses if reduction == "none" else losses.sum())


def cross_entropy_backward(dloss: Any, logits: Any, target: Any, **options: Any) -> _Array:
    """The gradient of `cross_entropy` with respect to `logits`."""
    return np.asarray(_rows(logits, target, **options)[1] * _float64(dloss)[..., None]).reshape(np.shape(logits))


def _logits(hidden: Any, weight: Any, bias: Any) -> _Array:
    return np.asarray(_float64(hidden) @ _float64(weight).T + (0 if bias is None else _float64(bias)))


def linear_cross_entropy(hidden: Any, weight: Any, target: Any, *, bias: Any = None, **options: Any) -> _Array:
    """`cross_entropy` of hidden @ weight.T + bias."""
    return cross_entropy(_logits(hidden, weight, bias), target, **options)


def linear_cross_entropy_backward(
    dloss: Any, hidden: Any, weight: Any, target: Any, *, bias: Any = None, weight_grad: bool = True, **options: Any
) -> _LinearGradients:
    """The gradients of `linear_cross_entropy`."""
    dlogits = cross_entropy_backward(dloss, _logits(hidden, weight, bias), target, **options)
    classes, width = np.shape(weight)
    rows = dlogits.reshape(-1, classes)
    dweight = rows.T @ _float64(hidden).reshape(-1, width) if weight_grad else None
    return _LinearGradients(dlogits @ _float64(weight), dweight, None if bias is None else rows.sum(0))
