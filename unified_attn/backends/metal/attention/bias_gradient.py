"""dbias or its tangent: a tiled launch, and where that leaves partial sums, one of `passes/dbias_sum.metal`."""

import math
from collections.abc import Mapping

import numpy as np

from ....integers import ceil_div
from ....problems import AttentionProblem, entries
from ..gpu import Gpu
from ..plan import LANES, Array, Kernel, Step, Table
from . import pieces
from .arguments import TiledArguments
from .passes import RowTerms
from .tiling import Tiling, tiling_of

_DBIAS = Kernel("attention/backward_dbias.metal", "attention_dbias", shared="Shared")
_SUM = Kernel("attention/passes/dbias_sum.metal", "attention_sum_dbias")

_BUSY_GROUPS = 256  # threadgroups that give each of the 80 cores of the largest Apple GPU a few
_MIN_STRIPE_TERMS = 8  # with fewer tiles for a threadgroup to visit, adding up the stripes costs more than it gains
_MAX_STRIPE_TERMS = 4096  # as many as in a row of 128K keys: no piece can be shorter than one threadgroup
_SUMMED = "summed_batch", "summed_heads", "summed_query_tiles", "summed_key_tiles"


def dbias_steps(problem: AttentionProblem, gpu: Gpu, arguments: TiledArguments, row_terms: RowTerms) -> list[Step]:
    """The last step's one output is dbias."""
    tiling = tiling_of("dbias", problem, gpu)
    return bias_steps(_DBIAS, problem, gpu, arguments, tiling, 3, row_terms.constants, row_terms._asdict())


def bias_steps(
    kernel: Kernel,
    problem: AttentionProblem,
    gpu: Gpu,
    arguments: TiledArguments,
    tiling: Tiling,
    products: int,
    constants: Mapping[str, bool],
    buffers: Mapping[str, Array | None],
) -> list[Step]:
    """For a kernel whose threadgroups each own a `BiasTile`, and take as long over a term as so many `products`."""
    bias = problem.operands.bias
    batch, heads, queries, keys = bias.shape
    bias_tiles = batch, heads, ceil_div(queries, tiling.rows), ceil_div(keys, tiling.columns)
    tiles_of_a_head = ceil_div(problem.q_len, tiling.rows), ceil_div(problem.kv_len, tiling.columns)
    score_tiles = problem.batch, problem.heads, *tiles_of_a_head
    summed = [of_scores // of_bias for of_scores, of_bias in zip(score_tiles, bias_tiles, strict=True)]
    terms = math.prod(summed)
    stripes = max(min(_BUSY_GROUPS // math.prod(bias_tiles), terms // _MIN_STRIPE_TERMS), 1)
    stripes = max(stripes, ceil_div(terms, _MAX_STRIPE_TERMS))
    rows = min(problem.q_len, tiling.rows) if queries == 1 else queries
    columns = min(problem.kv_len, tiling.columns) if keys == 1 else keys

    partials = Array("dbias_partials", (stripes * batch, heads, rows, columns), "float32")
    is_whole = partials.shape == bias.shape
    dbias = Array("dbias", bias.shape, bias.dtype if is_whole else "float32")
    sizes = {"bias_batch": batch, "bias_heads": heads, "stripes": stripes}
    walk = {"terms": terms, **dict(zip(_SUMMED, summed, strict=True))}
    flops = math.prod(score_tiles) * tiling.rows * tiling.columns * pieces.score_flops(problem, tiling, products)
    first = arguments.step(
        kernel,
        tiling,
        constants=constants,
        buffers={**buffers, "sequences_by_entry": _sequences_by_entry(problem)},
        outputs={"dbias": dbias if is_whole else partials},
        scalars={**sizes, **walk, "dbias_rows": rows, "dbias_columns": columns},
        pieces=pieces.of_bias(gpu, tiling, partials.shape, flops),
    )
    if is_whole:
        return [first]
    second = _SUM.step(
        constants={},
        views={"partials": partials},
        outputs={"dbias": dbias},
        scalars={**sizes, "summed_rows": rows // queries, "summed_columns": columns // keys},
        groups=(keys, queries, batch * heads),
        threads=LANES,
    )
    return [first, second]


def _sequences_by_entry(problem: AttentionProblem) -> Table | None:
    """The sequences in an order that puts those which read one entry of the bias side by side."""
    if not problem.bias_repeats:
        return None
    read = entries(np.arange(problem.batch), problem.bias_repeats)
    return Table.of(read.argsort(kind="stable").astype(np.int32))
