"""A traced function means what NumPy or PyTorch makes of it, and what cannot be traced is named."""

import ctypes
import math
import shutil
import subprocess

import numpy as np
import pytest

import unified_attn as ua
from unified_attn.arrays import NUMPY
from unified_attn.backends.emitter import Dialect, emit
from unified_attn.functions.evaluation import Evaluator
from unified_attn.functions.structures import parse, parse_with_derivatives
from unified_attn.functions.tracer import trace_score_mod
from unified_attn.oracle_functions import ModifiedScores

from .random_expressions import ARRAYS, Clamped, as_function, expression

NAMES = ("score", "b", "h", "i", "j")
SHAPE = (2, 3, 7, 9)
INPUTS = [np.random.default_rng(1).standard_normal(SHAPE), *np.indices(SHAPE, np.int32)]
Q = np.ones((1, 2, 4, 8), np.float32)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def evaluated(function):
    """The values, their slopes by the score, and the gradient of their sum by each array."""
    trace = trace_score_mod(function)
    graph = parse_with_derivatives(trace.structure)
    evaluator = Evaluator(NUMPY, graph, trace.integers, trace.reals, trace.arrays, "float64")
    values = evaluator.run(range(len(graph.nodes)), dict(zip(NAMES, INPUTS, strict=True)), {})
    gradients = {id(x): np.zeros(x.shape) for x in trace.arrays}
    for slot, load, derivative, *_ in graph.dloads:
        *indices, terms = np.broadcast_arrays(
            *evaluator.clamped(load, [values[arg] for arg in graph.nodes[load].args]),
            values[derivative] + 0 * INPUTS[0],
        )
        np.add.at(gradients[id(trace.arrays[slot])], tuple(indices), terms)
    return np.broadcast_to(values[graph.result], SHAPE), np.broadcast_to(values[graph.dscore], SHAPE), gradients


def random_function(seed, kind="f"):
    tree = expression(kind, seed, depth=4)
    return tree, as_function(tree, NAMES, {name: ua.capture(x) for name, x in ARRAYS.items()})


def on_numpy(tree, score=0.0, reals=0.0):
    arrays = {name: Clamped(x + reals if name == "reals" else x) for name, x in ARRAYS.items()}
    return np.broadcast_to(as_function(tree, NAMES, arrays)(INPUTS[0] + score, *INPUTS[1:]), SHAPE)


def test_random_expressions_have_numpys_values_and_slopes():
    step, moved, direction = 1e-6, [0, 0], np.random.default_rng(2).standard_normal(ARRAYS["reals"].shape)
    for seed in range(400):
        tree, function = random_function(seed)
        values, slopes, gradients = evaluated(function)
        np.testing.assert_allclose(values, on_numpy(tree), 1e-11, 1e-11, err_msg=f"seed {seed}")
        expected = (on_numpy(tree, score=step) - on_numpy(tree, score=-step)) / (2 * step)
        np.testing.assert_allclose(slopes, expected, 1e-4, 1e-6, err_msg=f"seed {seed}")
        along = (on_numpy(tree, reals=step * direction) - on_numpy(tree, reals=-step * direction)).sum() / (2 * step)
        found = (gradients.get(id(ARRAYS["reals"]), 0) * direction).sum()
        np.testing.assert_allclose(found, along, 1e-4, 1e-5, err_msg=f"seed {seed}")
        moved = moved[0] + expected.any(), moved[1] + (along != 0)
    assert min(moved) > 40


def test_random_integer_expressions_are_exact():
    for seed in range(400):
        tree, function = random_function(seed, "i")
        assert np.array_equal(evaluated(function)[0], on_numpy(tree)), seed


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_the_emitted_code_has_the_same_values(tmp_path):
    """Undefined behaviour would trap."""
    functions = [random_function(seed, "fi"[seed % 2])[1] for seed in range(160)]
    functions += [lambda s, b, h, i, j: (s * 1e10).astype(int) + np.log(s).astype(int) + s.sigmoid()]
    functions += [lambda s, b, h, i, j: (i + -(2**31)) // (j - 4) + (i << j * 9 - 20)]
    source = ["#include <cmath>"]
    for number, function in enumerate(functions):
        trace = trace_score_mod(function)
        kinds = [{"b": "bool", "i": "int", "f": "double"}[x.dtype.kind] for x in trace.arrays]
        dialect = Dialect(
            "double",
            "std::{}".format,
            "{}s[{}]".format,
            lambda slot, axis, arrays=trace.arrays: str(arrays[slot].shape[axis]),
            lambda slot, offset, kinds=kinds: f"(({kinds[slot]}*)arrays[{slot}])[{offset}]",
        )
        code = emit(parse_with_derivatives(trace.structure), dialect, derivative=True)
        source += [
            f'extern "C" void f{number}(double* x, int* at, int* ints, double* floats, void** arrays) {{',
            f"for (int n = 0, size = {math.prod(SHAPE)}; n < size; ++n) {{",
            "double score = x[n]; int b = at[n], h = at[size + n], i = at[2 * size + n], j = at[3 * size + n];",
            *code.statements,
            f"x[n] = {code.result}; x[size + n] = {code.dscore}; }} }}",
        ]
    (tmp_path / "functions.cpp").write_text("\n".join(source))
    flags = ["-shared", "-fPIC", "-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"]
    subprocess.run(["c++", *flags, "functions.cpp", "-o", "functions.so"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "functions.so"))
    for number, function in enumerate(functions):
        trace, results = trace_score_mod(function), np.stack([INPUTS[0]] * 2)
        addresses = np.array([x.ctypes.data for x in trace.arrays], np.uintp)
        args = results, np.stack(INPUTS[1:]), np.array(trace.integers, np.int32), np.array(trace.reals), addresses
        library[f"f{number}"](*(ctypes.c_void_p(x.ctypes.data) for x in args))
        np.testing.assert_allclose(results, evaluated(function)[:2], 1e-11, 1e-11, err_msg=f"function {number}")


def pytorch_functions(torch):
    F, unary = torch.nn.functional, "abs neg exp exp2 expm1 tanh sigmoid sin cos tan sinh cosh floor ceil trunc round"
    half = torch.tensor(0.5, dtype=torch.float64)
    for name in f"{unary} sign square reciprocal relu erf erfc clone".split():
        yield lambda s, i, j, name=name: getattr(torch, name)(s) + getattr(s * 2, name)()
    for name in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt"):
        yield lambda s, i, j, name=name: getattr(torch, name)(s.abs() + 1)
    for name in ("add", "sub", "mul", "div", "remainder", "fmod", "minimum", "maximum", "min", "max"):
        yield (
            lambda s, i, j, name=name: (
                getattr(torch, name)(s, half) + getattr((i - 4).double() if name == "div" else i - 4, name)(2 * j - 7)
            )
        )
    for name in ("lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or", "logical_xor", "bitwise_and"):
        yield lambda s, i, j, name=name: s * getattr(torch, name)(i, j)
    for function in (F.gelu, F.silu, F.relu, F.softplus, F.logsigmoid):
        yield lambda s, i, j, function=function: function(3 * s)
    yield lambda s, i, j: F.gelu(s, approximate="tanh") + torch.pow(2, s) + s.pow(2) + half**s
    yield lambda s, i, j: s.where(i > j, half) + half.where(i > 2, s) + torch.where(j > 1, s, 3.0)
    yield lambda s, i, j: s.clamp(min=-half, max=1) + torch.clip(s, 0) + s.clamp_min(0.1) + s.clamp_max(0.2)
    yield lambda s, i, j: s + torch.div(i - 4, 3, rounding_mode="trunc") + torch.div(i - 4, 3, rounding_mode="floor")
    yield lambda s, i, j: s.masked_fill(i < j, -2.0) + (half - s) / half + (half < s) + s.isnan() + s.isfinite()
    yield (
        lambda s, i, j: s + (s * 3).to(torch.int32) + (i - j).to(s.dtype) + j.to(s.device).type_as(s) + s.bool().long()
    )
    yield lambda s, i, j: s + torch.zeros_like(s) + torch.full_like(i, 2.5) + j.new_ones(()) + s.new_full((), 0.25)


def test_pytorchs_functions_have_its_values_and_slopes():
    torch = pytest.importorskip("torch")
    score, _, _, i, j = map(torch.from_numpy, INPUTS)
    for number, function in enumerate(pytorch_functions(torch)):
        expected = function(score.requires_grad_(), i, j)
        (slopes,) = torch.autograd.grad(expected.sum(), score)

        def score_mod(s, b, h, i, j, function=function):
            return function(s, i, j)

        q, name = torch.zeros(1, 1, 1, 1, dtype=torch.float64), f"function {number}"
        trace = trace_score_mod(score_mod, q)
        graph = parse_with_derivatives(trace.structure)
        evaluator = Evaluator(NUMPY, graph, *trace[1:3], [x.numpy() for x in trace.arrays], "float64")
        values = evaluator.run([graph.result, graph.dscore], dict(zip(NAMES, INPUTS, strict=True)), {})
        oracle = ModifiedScores(score_mod, INPUTS[0], 0)
        for found in ((values[graph.result], values[graph.dscore]), (oracle.logits, oracle.dscores(np.ones(SHAPE)))):
            np.testing.assert_allclose(found[0], expected.detach(), 1e-12, 2e-8, err_msg=name)  # erf is a fit
            np.testing.assert_allclose(np.broadcast_to(found[1], SHAPE), slopes, 1e-6, 1e-6, err_msg=name)


def test_the_structure_holds_no_number_and_no_name():
    def made(slope, window, table):
        return trace_score_mod(lambda s, b, h, i, j: s * slope + (i - j < window) * 3 + ua.capture(table)[h])

    first, second = made(0.5, 3, np.zeros(2, np.float32)), made(3.0, 4096, np.ones(9, np.float16))
    assert first.structure == second.structure
    assert (second.integers, second.reals) == ((4096, 3), (3.0,))
    with pytest.raises(ValueError, match="no operation"):
        parse(first.structure.replace("mul", "exit"))


@pytest.mark.parametrize(
    ("index", "follows"),
    [
        (lambda s, h, i, j: abs(i + 3 - j) // 4 + h, True),
        (lambda s, h, i, j: np.where(i < j, -j + i, 7), True),
        (lambda s, h, i, j: i + j, False),
        (lambda s, h, i, j: i // 2 - j // 2, False),
        (lambda s, h, i, j: i - j + s, False),
    ],
)
def test_what_depends_on_the_distance_alone(index, follows):
    graph = parse(trace_score_mod(lambda s, b, h, i, j: index(s, h, i, j)).structure)
    assert graph.follows_distance(graph.result) == follows


def chain(length):
    def score_mod(score, b, h, i, j):
        for _ in range(length):
            score = score + 0.5
        return score

    return score_mod


def test_a_thousand_operations():
    assert np.allclose(ua.attention(Q, Q, Q, score_mod=chain(1000), return_lse=True, backend="cpu")[1], 504.2147)


TABLE = np.zeros((4, 4), np.float32)


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, i, j: s if i > j else 0, "truth value"),
        (lambda s, b, h, i, j: s + (0 < i < 3), "chained comparison"),
        (lambda s, b, h, i, j: max(s, 0), "`max`"),
        (lambda s, b, h, i, j: s - s.max(), "max cannot be traced"),
        (lambda s, b, h, i, j: np.sum(s), "sum cannot be traced"),
        (lambda s, b, h, i, j: np.add.reduce(s), "add.reduce cannot be traced"),
        (lambda s, b, h, i, j: np.arctan2(s, i), "arctan2 cannot be traced"),
        (lambda s, b, h, i, j: np.exp(s, out=TABLE), r"exp cannot be traced with 1 arguments and \['out'\]"),
        (lambda s, b, h, i, j: s.add_(1), "add_ cannot be traced"),
        (lambda s, b, h, i, j: math.exp(s), "`math`"),
        (lambda s, b, h, i, j: s + TABLE[i, j], r"ua\.capture"),
        (lambda s, b, h, i, j: s + TABLE[i], r"ua\.capture"),
        (lambda s, b, h, i, j: s + [1, 2][h], "list's index"),
        (lambda s, b, h, i, j: s + TABLE, "one element at a time"),
        (lambda s, b, h, i, j: s + ua.capture(TABLE)[i], "one element at a time"),
        (lambda s, b, h, i, j: ua.capture(TABLE)[:, i], "slice"),
        (lambda s, b, h, i, j: ua.capture(TABLE)[h, i, j], "3 indices"),
        (lambda s, b, h, i, j: ua.capture(TABLE)[i / 2, j], "index must be an integer"),
        (lambda s, b, h, i, j: ua.capture(TABLE * 1j)[i, j], "complex"),
        (lambda s, b, h, i, j: ua.capture([1.0])[i], "array must be"),
        (lambda s, b, h, i, j: sum(ua.capture(TABLE + n)[i, j] for n in range(9)), "at most 8 arrays"),
        (lambda s, b, h, i, j: ua.capture(np.zeros((1,) * 7))[(i,) * 7], "at most 6 axes"),
        (lambda s, b, h, i, j: s + sum(i * n for n in range(300)), "at most 256 Python numbers"),
        (lambda s, b, h, i, j: s & 1, "brackets"),
        (lambda s, b, h, i, j: s + "1", "got str"),
        (lambda s, b, h, i, j: i > j, "must return a number"),
        (lambda s, b, h, i, j: None, "must return one value"),
        (chain(1001), "at most 1,000 operations"),
        (TABLE, "score_mod must be a function"),
    ],
)
def test_what_cannot_be_traced_is_named(score_mod, message):
    with pytest.raises(TypeError, match=message):
        ua.attention(Q, Q, Q, score_mod=score_mod)


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, i, j: s + (i + 2**31), "32 bits"),
        (lambda s, b, h, i, j: s + ua.capture(np.array([2**40]))[i], "32 bits"),
        (lambda s, b, h, i, j: s + ua.capture(TABLE[:0])[i, j], "between 1 and"),
    ],
)
def test_values_that_do_not_fit(score_mod, message):
    with pytest.raises(ValueError, match=message):
        ua.attention(Q, Q, Q, score_mod=score_mod, backend="cpu")


def test_symbols_serve_only_within_their_call():
    kept = []
    trace_score_mod(lambda s, *_: kept.append(s) or s)
    with pytest.raises(TypeError, match="only inside"):
        kept[0] + 1
    with pytest.raises(TypeError, match="from one call"):
        trace_score_mod(lambda s, *_: s + kept[0])


def test_an_mlx_array_must_be_captured():
    table = pytest.importorskip("mlx.core").zeros(4)
    for score_mod in (lambda s, b, h, i, j: s + table[i], lambda s, b, h, i, j: table[0] * s):
        with pytest.raises(TypeError, match=r"ua\.capture"):
            trace_score_mod(score_mod)


def test_each_call_reads_the_arrays_and_numbers_anew():
    table, gain = np.zeros(4, np.float32), 1.0

    def lse():
        options = {"score_mod": lambda s, b, h, i, j: gain + ua.capture(table)[i], "backend": "cpu"}
        return ua.attention(Q, Q, Q, return_lse=True, **options)[1] - np.log(4)

    assert np.allclose(lse(), 1)
    table += 2
    gain = 5.0
    assert np.allclose(lse(), 7)


def test_gradients_still_unpack_into_five():
    unused, ints = ua.capture(TABLE), ua.capture(np.arange(4))

    def score_mod(s, b, h, i, j):
        return s + ints[j] + (unused[i, j] > 0)

    for keys in (Q, Q[:, :, :0]):
        out, lse = ua.attention(Q, keys, keys, score_mod=score_mod, return_lse=True, backend="cpu")
        gradients = ua.attention_backward(Q, Q, keys, keys, out, lse, score_mod=score_mod, backend="cpu")
        assert len(gradients) == 5 and gradients.dcaptured[0] is None
        assert np.array_equal(gradients.dcaptured[1], np.zeros((4, 4)))
    assert ua.attention_backward(Q, Q, Q, Q, out, lse, backend="cpu").dcaptured == ()
