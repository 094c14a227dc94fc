"""`linear_cross_entropy` on any backend: its cross-entropy on chunks of rows, between the array library's products."""

from typing import Any

from ..arrays import Library
from ..dtypes import accumulator, itemsize
from ..integers import ceil_div
from ..problems import CrossEntropyOperands, CrossEntropyProblem, LinearLossOperands, LinearLossProblem, Spec
from . import backend_named
from .base import Launch

# Logits in a chunk. Each chunk also passes over the weight and its gradient, so a GPU with the room takes more:
# with 152,000 classes on Hopper, chunks of 1,640 rows take 1% longer than those of 2,048, and of 1,368 rows 6%.
CHUNK_ELEMENTS = {"cuda": 2**28, "other": 2**24}
_ROW_MULTIPLE = 8  # chunks start on 16-byte boundaries


def chunks(library: Library, rows: int, classes: int) -> list[slice]:
    """Of nearly equal sizes, so that the last is no sliver."""
    most = CHUNK_ELEMENTS.get(library.device, CHUNK_ELEMENTS["other"]) // classes
    most = max(most // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
    step = max(ceil_div(ceil_div(rows, max(ceil_div(rows, most), 1)), _ROW_MULTIPLE), 1) * _ROW_MULTIPLE
    return [slice(start, min(start + step, rows)) for start in range(0, max(rows, 1), step)]


class _Results:
    """So far."""

    def __init__(self) -> None:
        self.losses: list[Any] = []  # of each chunk
        self.dhidden: list[Any] = []  # likewise
        self.sums: dict[int, Any] = {}  # the gradients of the weight and the bias, by slot

    def latest(self) -> list[Any]:
        return [*self.losses[-1:], *self.dhidden[-1:], *self.sums.values()]


class _Chunks:
    def __init__(self, backend: str, problem: LinearLossProblem, library: Library) -> None:
        self.problem, self.library = problem, library
        self.dtype, self.wide = library.product_dtype(problem.dtype), accumulator(problem.dtype)
        classes, target = problem.operands.weight.shape[0], problem.operands.target
        self.spans = chunks(library, target.shape[0], classes)
        terms = problem.terms._replace(reduction="none")
        self.in_place = backend == "cuda" and library.name != "mlx"

        def launch(rows: int, backward: bool) -> Launch:
            logits = library.dense_spec(Spec((rows, classes), self.dtype))
            dloss = library.dense_spec(Spec((rows,), self.wide)) if backward else None
            specs = CrossEntropyOperands(logits, target._replace(shape=(rows,)), dloss)
            of_chunk = CrossEntropyProblem(specs, backward, self.dtype, terms, in_place=backward and self.in_place)
            return backend_named(backend).prepare(of_chunk, library)

        sizes = {span.stop - span.start for span in self.spans}
        loss_comes_along = self.in_place and any(problem.wanted) and not terms.label_smoothing
        directions = [False] * (not problem.backward and not loss_comes_along) + [True] * any(problem.wanted)
        self.launches = {(rows, backward): launch(rows, backward) for rows in sizes for backward in directions}

    def _add_chunk(self, operands: LinearLossOperands, span: slice, results: _Results) -> None:
        """Its logits are local to this method, so they are gone before the next chunk's are made."""
        library, wanted, rows = self.library, self.problem.wanted, span.stop - span.start
        hidden = library.astype(library.after(operands.hidden[span], results.latest()), self.dtype)
        logits, target = library.dense(library.linear(hidden, operands.weight, operands.bias)), operands.target[span]
        if (rows, False) in self.launches:
            results.losses += self.launches[rows, False].run(CrossEntropyOperands(logits, target))
        if not any(wanted):
            return
        (dlogits,) = self.launches[rows, True].run(CrossEntropyOperands(logits, target, operands.dloss[span]))
        if self.in_place:
            losses, dlogits = dlogits, logits
            results.losses += [] if losses is None else [losses]
        del logits
        if wanted[0]:
            results.dhidden.append(library.astype(library.matmul(dlogits, operands.weight), self.problem.dtype))
        if wanted[1]:
            self._add(results.sums, 1, dlogits.T, hidden)
        if wanted[2]:
            self._add(results.sums, 2, library.full((1, rows), 1, self.dtype), dlogits)

    def _add(self, sums: dict[int, Any], slot: int, a: Any, b: Any) -> None:
        is_whole = len(self.spans) == 1
        sums[slot] = self.library.matmul(a, b) if is_whole else self.library.add_product(sums.get(slot), a, b)

    def run(self, operands: LinearLossOperands) -> tuple[Any, ...]:
        library, problem, terms, target = self.library, self.problem, self.problem.terms, operands.target
        divisor, dloss = 1, None
        if terms.reduction == "mean":
            count = (target != terms.ignore_index).sum(0, keepdims=True)
            divisor = library.clip(library.astype(count, self.wide), 1, float("inf"))
        if any(problem.wanted):
            dloss = operands.dloss if problem.backward else library.full((1,), 1, self.wide)
            dloss = library.dense(library.broadcast_to(dloss / divisor, tuple(target.shape)))
        weight, bias = (x if x is None else library.astype(x, self.dtype) for x in (operands.weight, operands.bias))
        operands, results = operands._replace(weight=weight, bias=bias, dloss=dloss), _Results()
        for span in self.spans:
            self._add_chunk(operands, span, results)

        dhidden = library.xp.concatenate(results.dhidden) if results.dhidden else None
        sums = {slot: library.astype(x, problem.dtype) for slot, x in results.sums.items()}
        dbias = sums[2][0] if 2 in sums else None
        if problem.backward:
            return dhidden, sums.get(1), dbias
        loss = library.xp.concatenate(results.losses)
        if terms.reduction != "none":
            loss = library.reshape(loss.sum(0, keepdims=True) / divisor, ())
        return loss, dhidden, sums.get(1), dbias

    def workspace_bytes(self) -> int:
        """A chunk's logits and any second array for their gradient, the weight's with a term, and a widened weight."""
        (classes, width), (rows, backward) = self.problem.operands.weight.shape, max(self.launches)
        size = itemsize(self.dtype)
        of_weight = size if self.dtype != self.problem.dtype else 0
        if self.problem.wanted[1] and len(self.spans) > 1:
            of_weight += size + itemsize(self.wide)
        own = classes * (rows * size * (1 + (backward and not self.in_place)) + width * of_weight)
        return int(own + self.launches[rows, backward].workspace_bytes)


def prepare(backend: str, problem: LinearLossProblem, library: Library) -> Launch:
    work = _Chunks(backend, problem, library)
    kernel = f"linear_{work.launches[max(work.launches)].kernel}"
    return Launch(work.run, kernel, work.wide, work.workspace_bytes())
