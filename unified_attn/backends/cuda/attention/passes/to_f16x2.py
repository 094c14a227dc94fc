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
    converts_q = builder.problem.backward or not for_wgmma  # that forward kernel converts its own
    names = ("k", "v", *["q"] * converts_q, *["dout"] * builder.problem.backward)
    inputs = F16X2_INPUTS(**{name: new_f16x2_array(builder, name) for name in names})
    add_head_notes(builder)
    add_pass(builder, inputs, notes_channels=for_wgmma)
    return inputs


def new_f16x2_array(builder: AttentionBuilder, like: str) -> dict[str, View]:
    """Dense, for an array of that operand's shape."""
    *rows, dim = getattr(builder.problem.operands, like).shape

    def new_view(shape: Shape, dtype: str) -> View:
        return View(builder.workspace(shape, dtype), dense_strides(shape))

    return {"parts": new_view((*rows, 2 * part_columns(dim)), "float16"), "descales": new_view((*rows, 1), "float32")}


def add_head_notes(builder: AttentionBuilder) -> None:
    heads = (builder.problem.batch + builder.problem.packed) * builder.problem.kv_heads
    builder.params["head_notes"] = builder.workspace((1 + heads, _NOTE_WORDS), "int32", cleared=True)


def add_pass(builder: AttentionBuilder, inputs: Argument, notes_channels: bool, **instead: View) -> None:
    """It reads the operands, or by their names the arrays to read `instead`, and adds to the notes of the heads."""
    problem, device = builder.problem, builder.device
    by_key, by_query = key_order(problem, device, F16X2_TOKENS), query_order(problem, device, F16X2_TOKENS)
    blocks = 2 * by_key.blocks + (1 + ("dout" in inputs.value)) * by_query.blocks
    module = builder.module(
        "passes/to_f16x2.cu",
        HEAD_DIM=problem.head_dim,
        VALUE_DIM=problem.value_dim,
        THREADS=_THREADS,
        NOTES_CHANNELS=notes_channels,
    )
    arguments = [builder.params_with(**instead), by_key.argument, by_query.argument, inputs]
    builder.kernel(module, "to_f16x2", blocks, _THREADS, arguments)
