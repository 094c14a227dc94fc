"""Every op, for the bindings that must declare theirs in advance."""

from .attention_op import (
    ATTENTION,
    ATTENTION_BACKWARD,
    ATTENTION_TANGENT,
    BACKWARD_TANGENT,
    CACHED_ATTENTION,
    FLEX_ATTENTION,
    FLEX_ATTENTION_BACKWARD,
    SLOPES_GRADIENT,
)
from .merge import MERGE, MERGE_BACKWARD
from .mse import MSE, MSE_BACKWARD
from .quantize import QUANTIZE
from .rope import ROPE
from .softmax import SOFTMAX, SOFTMAX_BACKWARD

OPS = (
    ATTENTION,
    ATTENTION_BACKWARD,
    ATTENTION_TANGENT,
    BACKWARD_TANGENT,
    CACHED_ATTENTION,
    FLEX_ATTENTION,
    FLEX_ATTENTION_BACKWARD,
    MERGE,
    MERGE_BACKWARD,
    MSE,
    MSE_BACKWARD,
    QUANTIZE,
    ROPE,
    SLOPES_GRADIENT,
    SOFTMAX,
    SOFTMAX_BACKWARD,
)
