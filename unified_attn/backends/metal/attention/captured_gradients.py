"""The gradients of what `score_mod` reads: `backward_dcaptured.metal`, and then `passes/dcaptured_sum.metal`."""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from ....errors import UnsupportedError
from ....integers import ceil_div
from ....problems import AttentionProblem
from ..gpu import Gpu
from ..plan import Array, Kernel, Step
from . import pieces
from .arguments import TiledArguments
from .passes import RowTerms
from .tiling import MAX_THREADS, Tiling, tiling_of

_DCAPTURED = Kernel("attention/backward_dcaptured.metal", "attention_dcaptured", shared="Shared")
_ADD = Kernel("attention/passes/dcaptured_sum.metal", "add_exact_sums")
_ROUND = Kernel("attention/passes/dcaptured_sum.metal", "round_exact_sums")

_SUM_WORDS = 11  # of an `ExactSum`


def dcaptured_steps(
    problem: AttentionProblem, gpu: Gpu, arguments: TiledArguments, terms: RowTerms
) -> tuple[list[Step], list[Array]]:
    """The steps, and a gradient for each of `wants_dcaptured`."""
    tiling = tiling_of("dbias", problem, gpu)
    return captured_sums(_DCAPTURED, problem, gpu, arguments, tiling, 2, terms.constants, terms._asdict())


def captured_sums(
    kernel: Kernel,
    problem: AttentionProblem,
    gpu: Gpu,
    arguments: TiledArguments,
    tiling: Tiling,
    products: int,
    constants: Mapping[str, bool | int],
    buffers: Mapping[str, Array | None],
) -> tuple[list[Step], list[Array]]:
    """The same, of any kernel that is built on `pending_sum.h`."""
    slots = problem.wants_dcaptured
    shapes = [problem.operands.captured[slot].shape for slot in slots]
    *firsts, count = itertools.accumulate(map(math.prod, shapes), initial=0)
    if count >= 2**31:
        raise UnsupportedError(f"Metal has no gradient for {count} captured elements: pass the largest array as bias")
    sums, total = (Array(name, (count, _SUM_WORDS), "uint32") for name in ("piece_sums", "exact_sums"))
    flops = pieces.score_flops(problem, tiling, products, atomics=arguments.load_gradients(slots))

    steps: list[Step] = []
    for piece in pieces.of_queries(problem, gpu, tiling, flops):
        step = arguments.step(
            kernel,
            tiling,
            constants=constants,
            buffers=buffers,
            outputs={"sums": sums if steps else total},
            scalars={f"first_sum_{slot}": np.int64(first) for slot, first in zip(slots, firsts, strict=True)},
            pieces=[piece._replace(window=())],
            gradients_of=slots,
        )._replace(starts_from_zero=True)
        steps += [step, _for_each(_ADD, {"earlier": total, "sums": sums}, {"total": total}, 0)] if steps else [step]

    gradients = []
    for slot, shape, first in zip(slots, shapes, firsts, strict=True):
        gradient = Array(f"dcaptured_{slot}", (math.prod(shape),), "float32")
        steps.append(_for_each(_ROUND, {"sums": total}, {"gradient": gradient}, first))
        gradients.append(gradient.reshaped(*shape))
    return steps, gradients


def _for_each(kernel: Kernel, views: dict[str, Array], outputs: dict[str, Array], first: int) -> Step:
    """A thread for each element of the one output."""
    (count,) = (output.shape[0] for output in outputs.values())
    return kernel.step(
        constants={"kThreads": MAX_THREADS},
        views=views,
        outputs=outputs,
        scalars={"first": first, "count": count},
        groups=(1, ceil_div(count, MAX_THREADS), 1),
        threads=MAX_THREADS,
    )
