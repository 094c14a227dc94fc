"""A user's score function on a tile of scores, and its gradients."""

from collections.abc import Mapping

import numpy as np

from ....arrays import NUMPY
from ....dtypes import accumulator
from ....expressions import LoadDerivative, ScoreMod
from ....functions.evaluation import Evaluator
from ..blocks import Array
from .sequence_group import SequenceGroup
from .tile_walk import Tile


class TracedFunction:
    def __init__(self, score_mod: ScoreMod, captured: tuple[Array, ...], dtype: str, group: SequenceGroup) -> None:
        self._graph, self._group = score_mod.graph, group
        self._evaluator = Evaluator(NUMPY, *score_mod, captured, accumulator(dtype))

    def logits(self, scores: Array, tile: Tile) -> Array:
        """They broadcast against `scores`."""
        return self._run([self._graph.result], scores, tile)[self._graph.result]

    def backward(self, dlogits: Array, scores: Array, tile: Tile, dcaptured: Mapping[int, Array]) -> None:
        """The gradients of logits become those of scores, in place. Adds the tile's share to `dcaptured`, by slot."""
        graph = self._graph
        dloads = [entry for entry in graph.dloads if entry.slot in dcaptured]
        roots = [index for entry in dloads for index in (entry.derivative, *graph.nodes[entry.load].args)]
        dscore = [] if graph.dscore is None or graph.keeps_slope else [graph.dscore]
        if not roots + dscore:
            return
        values, counts = self._run(roots + dscore, scores, tile), dlogits != 0  # a hidden key's slope may be NaN
        for entry in dloads:
            self._add_to(dcaptured[entry.slot], entry, np.where(counts, dlogits * values[entry.derivative], 0), values)
        if dscore:
            np.multiply(dlogits, values[dscore[0]], out=dlogits, where=counts)

    def slopes(self, scores: Array, tile: Tile) -> list[Array | float]:
        """The first and second derivative by the score, and the drifts of the result and of the first."""
        nodes = self._graph.dscore, self._graph.d2score, self._graph.drift, self._graph.slope_drift
        values = self._run([node for node in nodes if node is not None], scores, tile)
        return [0.0 if node is None else values[node] for node in nodes]

    def add_tangents_of_gradients(
        self, tdcaptured: Mapping[int, Array], dz: Array, tdz: Array, tu: Array, scores: Array, tile: Tile
    ) -> None:
        """The tile's share, by slot. Names are those of `TangentProblem`."""
        for entry in [entry for entry in self._graph.dloads if entry.slot in tdcaptured]:
            nodes = entry.derivative, entry.curvature, entry.drift
            roots = [node for node in (*nodes, *self._graph.nodes[entry.load].args) if node is not None]
            values = self._run(roots, scores, tile)
            derivative, curvature, drift = (0.0 if node is None else values[node] for node in nodes)
            terms = np.where((dz != 0) | (tdz != 0), tdz * derivative + dz * (curvature * tu + drift), 0)
            self._add_to(tdcaptured[entry.slot], entry, terms, values)

    def _add_to(self, gradient: Array, entry: LoadDerivative, terms: Array, values: Mapping[int, Array]) -> None:
        """Each score's term goes to the element that was read for it."""
        indices = self._evaluator.clamped(entry.load, [values[arg] for arg in self._graph.nodes[entry.load].args])
        offsets = np.asarray(np.ravel_multi_index(indices, gradient.shape) if indices else 0)
        offsets = offsets.reshape((1,) * (4 - offsets.ndim) + offsets.shape)
        shared = tuple(axis for axis, size in enumerate(offsets.shape) if size == 1)
        np.add.at(gradient.reshape(-1), offsets.ravel(), terms.sum(shared, np.float64).ravel())

    def _run(self, roots: list[int], scores: Array, tile: Tile) -> dict[int, Array]:
        h, i, j = (np.arange(x.start, x.stop, dtype=np.int32) for x in (self._group.heads, tile.queries, tile.keys))
        b = self._group.sequences.astype(np.int32)
        inputs = {"score": scores, "b": b[:, None, None, None], "h": h[:, None, None], "i": i[:, None], "j": j}
        return self._evaluator.run(roots, inputs, {})
