"""Seeded random functions in NumPy's own words. Each runs on plain arrays as well as on symbols."""

import operator
import random

import numpy as np

_rng = np.random.default_rng(0)
ARRAYS = {
    "reals": _rng.standard_normal((3, 17)),
    "ints": _rng.integers(-20, 200, 90).astype(np.int32),
    "runs": np.sort(_rng.integers(0, 4, (2, 300))).astype(np.int32),
    "flags": _rng.random((5, 6)) < 0.5,
    "extremes": np.array([-(2**31), 2**31 - 1, 2**31 - 70, 1 - 2**31], np.int32),
}


class Clamped:
    """A plain array, with the contract's meaning of an index."""

    def __init__(self, array):
        self.array = array

    def __getitem__(self, indices):
        pairs = zip(indices, self.array.shape, strict=True)
        return self.array[tuple(np.clip(np.where(x < 0, x + np.int64(n), x), 0, n - 1) for x, n in pairs)]


def _real(x):
    return x.astype(np.float64)


def _load(name):
    return lambda arrays, *indices: arrays[name][indices]


# By the type of the result: the types of the arguments, and the function. "n" is a Python int, "p" a positive one, "r"
# a Python float, and "a" the arrays.
RULES = {
    "i": [
        *(("ii", f) for f in (operator.add, operator.sub, operator.sub, operator.mul, np.minimum, np.maximum)),
        *(("ii", f) for f in (operator.floordiv, operator.mod, operator.and_, operator.or_, operator.xor, np.fmod)),
        *(("in", f) for f in (operator.add, operator.mul, operator.floordiv, operator.mod)),
        *(("ip", f) for f in (operator.floordiv, operator.floordiv, operator.mod, operator.mod)),
        *(("i", f) for f in (abs, operator.neg, operator.invert, np.sign, np.square)),
        ("ni", operator.sub),
        ("ip", lambda x, n: x >> n % 8),
        ("ip", lambda x, n: x << n % 32),
        ("inp", lambda x, low, size: np.clip(x, low, low + size)),
        ("bii", np.where),
        ("b", lambda x: x.astype(np.int32)),
        ("ai", _load("ints")),
        ("ai", lambda arrays, x: arrays["extremes"][(x % 4,)]),
        ("aii", _load("runs")),
    ],
    "b": [
        *(("ii", f) for f in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)),
        *(("in", f) for f in (operator.lt, operator.ge, operator.eq)),
        *(("bb", f) for f in (operator.and_, operator.or_, operator.and_, operator.or_, operator.xor, operator.eq)),
        ("b", operator.invert),
        ("ib", np.logical_and),
        ("i", lambda x: x.astype(bool)),
        ("bbb", np.where),
        ("aii", _load("flags")),
        ("ip", lambda x, n: np.clip(x, -999, 999) / 4 < n),
    ],
    "f": [
        *(("ff", f) for f in (operator.add, operator.sub, operator.mul, np.minimum, np.maximum)),
        *(("fr", f) for f in (operator.add, operator.mul, operator.truediv, operator.mod, operator.floordiv)),
        *(("f", f) for f in (abs, operator.neg, np.tanh, np.sin, np.cos, np.floor, np.ceil, np.trunc, np.rint)),
        *(("f", lambda x, f=f: f(np.tanh(x))) for f in (np.exp, np.exp2, np.expm1, np.tan, np.sinh, np.cosh)),
        *(("f", lambda x, f=f: f(1.5 + np.sin(x))) for f in (np.log, np.log2, np.log10, np.log1p, np.sqrt)),
        ("ff", lambda x, y: x / (2 + np.cos(y))),
        ("ff", lambda x, y: (2 + np.sin(x)) ** np.tanh(y)),
        ("f", lambda x: np.tanh(x) ** 3),
        ("f", lambda x: np.sqrt(np.maximum(x, 0.0))),
        ("fr", lambda x, r: np.clip(x, -abs(r), 1.0)),
        ("fi", lambda x, n: x * np.sin(_real(n))),
        ("f", lambda x: _real((x * 3).astype(np.int32))),
        ("bff", np.where),
        ("aii", _load("reals")),
        ("afii", lambda arrays, x, *indices: x * arrays["reals"][indices]),
    ],
}


def expression(kind, seed, depth):
    """A function of a dict that has the inputs and, as "arrays", whatever indexes `ARRAYS`."""
    rng = random.Random(seed)

    def grow(kind, depth):
        if kind in "npr":
            number = {"n": rng.randint(-70, 200), "p": rng.choice([2, 7, 64, 100]), "r": rng.uniform(-3, 3)}[kind]
            return lambda _: number
        if kind == "a" or (kind != "b" and (depth <= 0 or rng.random() < 0.15)):
            return operator.itemgetter({"a": "arrays", "f": "score", "i": rng.choice("bhiiijjj")}[kind])
        kinds, function = rng.choice(RULES[kind] if depth > 0 else RULES[kind][:6])
        args = [grow(each, depth - 1) for each in kinds]
        return lambda inputs: function(*(arg(inputs) for arg in args))

    return grow(kind, depth)


def as_function(tree, names, arrays):
    return lambda *inputs: tree({**dict(zip(names, inputs, strict=True)), "arrays": arrays})
