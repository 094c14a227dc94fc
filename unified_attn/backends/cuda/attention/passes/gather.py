"""The pass that copies a paged or quantized cache into plain arrays (`cuda/attention/passes/gather.cu`)."""

import math
from dataclasses import replace

from .....dtypes import itemsize
from .....errors import UnsupportedError
from .....integers import ceil_div
from .....problems import MAX_POSITION, AttentionProblem, Spec, dense_strides
from ...builder import PlanBuilder
from ...compiler import Module
from ...plan import View
from ...structs import Argument
from ..common import kv_cache
from ..common.arguments import GATHERING, KV_CACHE
from ..common.builder import AttentionBuilder
from .repack import padded

_THREADS, _TOKENS = 256, 32


def gathered(problem: AttentionProblem) -> AttentionProblem:
    """The problem that the kernels behind the pass get. Its copy has room for each sequence's whole table."""
    changes = dict.fromkeys(("block_table", "k_scales", "k_biases", "v_scales", "v_biases"))
    batch, tokens = 1 if problem.packed else problem.batch, problem.kv_len
    if problem.packed and problem.paged:
        tokens *= problem.batch
        changes |= {"cu_seqlens_k": problem.operands.cu_seqlens_q, "kv_lengths": None}
    for name, dim in (("k", problem.head_dim), ("v", problem.value_dim)):
        shape = (batch, problem.kv_heads, tokens, padded(dim, problem.dtype))
        changes[name] = Spec(shape, problem.dtype, dense_strides(shape))
    return replace(problem, operands=problem.operands._replace(**changes), kv_len=tokens, kv_format=None)


def gathered_bytes(problem: AttentionProblem) -> int:
    return sum(math.prod(spec.shape) for spec in gathered(problem).operands[1:3]) * itemsize(problem.dtype)


def add_gather(builder: AttentionBuilder, given: AttentionProblem) -> None:
    """The builder's problem is `gathered(given)`."""
    if builder.problem.kv_len > MAX_POSITION:
        raise UnsupportedError(f"the block table has room for more than {MAX_POSITION} keys in all: make it narrower")
    stand_in, batch = PlanBuilder(given.operands, 0, builder.device).operand, builder.problem.operands.k.shape[0]
    gathering = GATHERING(
        lengths=stand_in("kv_lengths"),
        batch=given.batch if given.paged else batch,
        heads=given.kv_heads,
        capacity=given.kv_len,
        head_dim=given.head_dim,
        value_dim=given.value_dim,
    )
    for name in ("k", "v"):
        shape = getattr(builder.problem.operands, name).shape
        gathering.value[name] = View(builder.workspace(shape, given.dtype), dense_strides(shape))
        builder.params[name] = builder.params[name]._replace(address=gathering.value[name].address)
    constants = {"IN_VECTORS": kv_cache.is_in_vectors(given), "THREADS": _THREADS, "TOKENS": _TOKENS}
    module = Module.of(
        "attention/passes/gather.cu", KV_CACHE, GATHERING, Element=given.dtype, **kv_cache.constants(given), **constants
    )
    if given.packed and given.paged:
        gathering.value["starts"] = builder.params["cu_seqlens_k"] = builder.workspace((given.batch + 1,), "int32")
        builder.kernel(module, "sum_lengths", 1, 32, [gathering])
    blocks = gathering.value["batch"] * given.kv_heads * ceil_div(given.kv_len, _TOKENS)
    builder.kernel(
        module, "gather", blocks, _THREADS, [Argument(KV_CACHE, kv_cache.fields(given, stand_in)), gathering]
    )
