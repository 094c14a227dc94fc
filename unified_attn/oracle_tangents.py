"""The oracle's tangents of attention and of its gradients, by the product rule on whole matrices of scores."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_Array = NDArray[Any]


class Tangents:
    """Of an `_Attention`. `t` before a name is its tangent. The last three broadcast against the scores."""

    def __init__(
        self,
        call: Any,
        v: _Array,
        tq: _Array,
        tk: _Array,
        tv: _Array,
        tbias: Any = 0,
        tslopes: Any = 0,
        tsinks: Any = 0,
    ) -> None:
        self._call, self._tsinks = call, tsinks
        self._tq, self._tk, self._v, self._tv = call.of_queries(tq), *map(call.of_keys, (tk, v, tv))
        self._slope, self._curvature = map(self._seen, call.modified.slopes() if call.modified else (1.0, 0.0))
        self._sink = 0 if call.sink_probability is None else call.sink_probability

        self._tproducts = call.scale * (self._tq @ _transposed(call.k) + call.q @ _transposed(self._tk))
        self._tscores = self._seen(call.softcap_slope * self._tproducts + tbias - tslopes * call.distances)
        tlogits = self._slope * self._tscores
        self.tlse = _summed(call.probabilities * tlogits) + self._sink * tsinks
        self._tprobabilities = call.probabilities * (tlogits - self.tlse)
        self._tweights = self._tprobabilities * call.dropout_factor
        self.tout = self._tweights @ self._v + call.weights @ self._tv

    def _seen(self, x: Any) -> _Array:
        return np.where(self._call.visible, x, 0)

    def of_gradients(self, dout: _Array, dlse: Any = 0) -> dict[str, _Array]:
        """With `dout` and `dlse` fixed. `tdscores` and `dscores` are those of a bias, and `tdsinks` is for each row."""
        call, dout = self._call, self._call.of_queries(dout)
        p, tp = call.probabilities, self._tprobabilities
        dp, tdp = (dout @ _transposed(v) * call.dropout_factor for v in (self._v, self._tv))
        delta, tdelta = _summed(p * dp) - np.where(call.in_length, dlse, 0), _summed(tp * dp + p * tdp)
        dlogits, tdlogits = p * (dp - delta), tp * (dp - delta) + p * (tdp - tdelta)
        dscores = dlogits * self._slope
        tdscores = tdlogits * self._slope + dlogits * self._curvature * self._tscores
        dproducts = self._seen(call.scale * dscores * call.softcap_slope)
        curved = dscores * call.softcap_curvature * self._tproducts
        tdproducts = self._seen(call.scale * (tdscores * call.softcap_slope + curved))
        return {
            "tdq": tdproducts @ call.k + dproducts @ self._tk,
            "tdk": call.sum_groups(_transposed(tdproducts) @ call.q + _transposed(dproducts) @ self._tq),
            "tdv": call.sum_groups(_transposed(self._tweights) @ dout),
            "dscores": dscores,
            "tdscores": tdscores,
            "tdsinks": -self._sink * ((self._tsinks - self.tlse) * delta + tdelta),
        }


def _transposed(x: _Array) -> _Array:
    return x.swapaxes(-1, -2)


def _summed(x: _Array) -> _Array:
    total: _Array = x.sum(-1, keepdims=True)
    return total
