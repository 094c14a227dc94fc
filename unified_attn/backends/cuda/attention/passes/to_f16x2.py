"""The pass that converts float32 operands to f16x2 (`cuda/attention/passes/to_f16x2.cu`)."""

from .....problems import Shape, dense_strides
from ...plan import View
from ...structs import Argument
from ..common.arguments import F16X2_INPUTS
from ..common.blocks import key_order, query_order
from ..common.builder import AttentionBuilder
from ..common.f16x2 import F16X2_TOKENS, part_columns

_THREADS = 512  # which leaves a thread 64 elements of the widest tile
_NOTE_WORDS = 17  # of `HeadNotes`


def add_to_f16x2(builder: AttentionBuilder, for_wgmma: bool = False) -> Argument:
    """Returns the argument that locates the parts. The SIMT kernel must follow, for heads that f16x2 cannot hold."""
    problem, device, inputs = builder.problem, builder.device, F16X2_INPUTS()
    by_key, by_query = key_order(problem, device, F16X2_TOKENS), query_order(problem, device, F16X2_TOKENS)

    def new_view(shape: Shape, dtype: str) -> View:
        return View(builder.workspace(shape, dtype), dense_strides(shape))

    converts_q = problem.backward or not for_wgmma  # that forward kernel converts its own
    for name in ("k", "v", *["q"] * converts_q, *["dout"] * problem.backward):
        *rows, dim = getattr(problem.operands, name).shape
        parts = new_view((*rows, 2 * part_columns(dim)), "float16")
        inputs.value[name] = {"parts": parts, "descales": new_view((*rows, 1), "float32")}
    heads = (problem.batch + problem.packed) * problem.kv_heads
    builder.params["head_notes"] = builder.workspace((1 + heads, _NOTE_WORDS), "int32", cleared=True)
    blocks = 2 * by_key.blocks + (1 + problem.backward) * by_query.blocks
    module = builder.module(
        "passes/to_f16x2.cu",
        HEAD_DIM=problem.head_dim,
        VALUE_DIM=problem.value_dim,
        THREADS=_THREADS,
        NOTES_CHANNELS=for_wgmma,
    )
    builder.with_params(module, "to_f16x2", blocks, _THREADS, [by_key.argument, by_query.argument, inputs])
    return inputs
