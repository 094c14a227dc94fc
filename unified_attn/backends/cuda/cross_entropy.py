"""Cross-entropy on CUDA (`cuda/cross_entropy.cu`). Rows are spread over threads as softmax's are."""

from typing import Any

from ...dtypes import accumulator
from ...integers import ceil_div
from ...problems import CrossEntropyProblem, SoftmaxOperands, SoftmaxProblem
from . import softmax
from .builder import PlanBuilder
from .compiler import Module
from .device import Device
from .packets import strides_of
from .plan import LaunchPlan, View
from .softmax import SMALL_BLOCK, WALK_FIELDS, WARP, Layout
from .structs import Struct

_REDUCING_THREADS = 1024  # the kernel's MAX_THREADS
_ITEMS = 4  # packets of a thread
_CLUSTERS = (320, 2, 8), (512, 2, 8), (640, 2, 8), (1024, 16, 16)  # most threads, fewest and most blocks; best first

_PARAMS = Struct(
    "Params",
    **WALK_FIELDS,
    target="const i64*",
    dloss="const Wide*",
    losses="Wide*",  # [rows]
    smoothings="Wide*",  # like summaries
    reduced="Wide*",  # the loss. Backward: the divisor, if the loss is a mean
    dloss_stride="i64",
    ignore_index="i64",
    softcap="double",
    inverse_softcap="double",
    uniform="double",  # the smoothed distribution, at each class but the target
    at_target="double",
    z_loss="double",
    is_mean="int",
)


def _in_full_blocks(layout: Layout, packets: int, device: Device) -> Layout:
    """A cluster of any size, so that none of its blocks is nearly empty."""
    for threads, fewest, most in _CLUSTERS:
        pieces = max(ceil_div(packets, _ITEMS * threads), fewest)
        if pieces <= min(most, device.cluster_blocks):
            team = ceil_div(packets, _ITEMS * pieces * WARP) * WARP
            return layout._replace(items=_ITEMS, team=team, pieces=pieces, two_pass=False)
    return layout


def choose(problem: CrossEntropyProblem, device: Device) -> Layout:
    """The forward pass writes no row, so its pieces need no cluster, and its packets follow the logits alone."""
    logits = problem.operands.logits
    x = logits._replace(shape=(*logits.shape, 1), strides=(*strides_of(logits), 0))
    walk = SoftmaxOperands(x, out=None if problem.backward else x)
    layout = softmax.choose(SoftmaxProblem(walk, False, problem.dtype), device)
    packets, is_long = logits.shape[1] // layout.width, layout.pieces > 1 and layout.width > 1
    if problem.backward:
        return _in_full_blocks(layout, packets, device) if is_long and device.arch == 90 else layout
    if is_long:  # many small blocks on an SM hide each other's reductions
        pieces = ceil_div(packets, _ITEMS * SMALL_BLOCK)
        return layout._replace(items=_ITEMS, team=SMALL_BLOCK, pieces=pieces, two_pass=True)
    if layout.width > 1 and not layout.ragged and layout.items < _ITEMS and layout.in_warp and layout.team >= 16:
        return layout._replace(items=2 * layout.items, team=layout.team // 2)  # each lane repeats a row's last steps
    return layout._replace(two_pass=layout.pieces > 1)


def _fills_sms(problem: CrossEntropyProblem, layout: Layout, device: Device) -> bool:
    """Whether the gradient keeps to the 32 registers that 2,048 threads get. With more, fewer loads are under way.

    Ragged rows then spill a few words, and in clusters are up to 28% faster all the same.
    """
    is_lean = layout.width > 1 and layout.items <= _ITEMS and problem.terms.softcap is None
    is_lean = is_lean and (not layout.ragged or layout.name == "cluster")
    return problem.backward and is_lean and problem.dtype != "float64" and device.arch in (80, 90)


def plan(problem: CrossEntropyProblem, device: Device) -> LaunchPlan:
    layout, specs, terms, backward = choose(problem, device), problem.operands, problem.terms, problem.backward
    (rows, length), wide = specs.logits.shape, accumulator(problem.dtype)
    smooths = terms.label_smoothing > 0 and not backward
    with_loss = problem.in_place and not terms.label_smoothing
    module = Module.of(
        "cross_entropy.cu",
        _PARAMS,
        **layout.constants(problem.dtype),
        BACKWARD=False,
        STASH=False,
        GRADIENT=backward,
        SOFTCAP=terms.softcap is not None,
        SMOOTHS=smooths,
        WITH_LOSS=with_loss,
        BLOCKS=2 if _fills_sms(problem, layout, device) else 0,
    )
    builder = PlanBuilder(specs, 1, device)
    x = View(builder.operand("logits"), (*strides_of(specs.logits), 0, 0))
    arrays: dict[str, Any] = {"x": x, "dy": x, "out": x, "target": builder.operand("target")}
    if backward:
        if not problem.in_place:
            arrays["out"] = View(builder.result(0, (rows, length), problem.dtype), (length if rows > 1 else 0, 1, 0, 0))
        elif with_loss:
            arrays["losses"] = builder.result(0, (rows,), wide)
        arrays |= {"dloss": builder.operand("dloss"), "dloss_stride": strides_of(specs.dloss)[0]}
        if terms.reduction == "mean":
            arrays["reduced"] = builder.workspace((), wide)
    elif terms.reduction == "none":
        arrays["losses"] = builder.result(0, (rows,), wide)
    else:
        arrays |= {"losses": builder.workspace((rows,), wide), "reduced": builder.result(0, (), wide)}
    if layout.two_pass:
        arrays["summaries"] = builder.workspace((rows, layout.pieces, 2), wide)
        arrays["smoothings"] = builder.workspace((rows, layout.pieces), wide) if smooths else None
    params = _PARAMS(
        **arrays,
        rows=rows,
        length=length,
        inner=1,
        pieces=layout.pieces,
        alignment=layout.alignment(problem.dtype),
        ignore_index=terms.ignore_index,
        softcap=terms.softcap or 1.0,
        inverse_softcap=1 / (terms.softcap or 1.0),
        uniform=terms.label_smoothing / length,
        at_target=1 - terms.label_smoothing + terms.label_smoothing / length,
        z_loss=terms.z_loss,
        is_mean=int(terms.reduction == "mean"),
    )

    grid = ceil_div(rows, layout.threads // layout.team) * layout.pieces, layout.threads
    if layout.two_pass:
        kernels = [("summarise_pieces", *grid), ("merge_pieces", ceil_div(rows * WARP, SMALL_BLOCK), SMALL_BLOCK)]
        kernels += [("finish_pieces", *grid)] if backward else []
    else:
        kernels = [("gradient_in_clusters" if layout.pieces > 1 else "cross_entropy", *grid)]
    if "reduced" in arrays:
        kernels.insert(0 if backward else len(kernels), ("reduce_rows", 1, _REDUCING_THREADS))
    for kernel in kernels:
        builder.kernel(module, *kernel, [params], early=kernel[0] == "merge_pieces")
    return builder.finish(f"cross_entropy_{layout.name}", wide)
