"""`block_mask` in each array library: what it holds, what that costs, and what it refuses."""

import copy
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance import libraries
from unified_attn.arrays import NUMPY, library_of
from unified_attn.backends.cpu.attention.query_tile import QueryTile
from unified_attn.masks import build

from .random_expressions import ARRAYS, Clamped, as_function, expression

SHAPE = (2, 3, 150, 270)
Q = np.ones((2, 3, 150, 8), np.float32)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["numpy", "torch", "torch-cuda", "mlx", "cupy"])
def library(request):
    name, _, device = request.param.partition("-")
    module = pytest.importorskip(name)
    if (device or name == "cupy") and not (module.cuda.is_available() and "cuda" in ua.available_backends()):
        pytest.skip("there is no CUDA device")
    kinds = {"numpy": libraries.NumPy, "cupy": libraries.CuPy, "mlx": libraries.MLX}
    return libraries.Torch(device or "cpu") if name == "torch" else kinds[name]()


def causal(b, h, i, j):
    return j <= i


def tables(mask, like=Q):
    return mask._operands(like)[0]


def check_random_masks(library, seeds):
    arrays = {name: ua.capture(library.upload(x)) for name, x in ARRAYS.items() if name != "reals"}
    clamped, like, varied = {name: Clamped(x) for name, x in ARRAYS.items()}, library.upload(Q), 0
    for seed in seeds:
        tree = expression("b", seed, depth=1 + seed % 4)
        expected = np.broadcast_to(as_function(tree, "bhij", clamped)(*np.indices(SHAPE, np.int32, sparse=True)), SHAPE)
        mask = ua.block_mask(as_function(tree, "bhij", arrays), *SHAPE[2:], batch=2, heads=3, like=like)
        assert np.array_equal(library.download(mask.to_dense()), expected), seed
        assert mask.density == pytest.approx(expected.mean()), seed

        padded = np.pad(expected, [(0, 0), (0, 0), (0, 42), (0, 50)], "edge").reshape(2, 3, 3, 64, 5, 64)
        kinds = np.where(padded.all((3, 5)), 1, 2 * padded.any((3, 5)))
        assert (np.minimum(library.download(tables(mask, like).blocks), 2) == kinds).all(), seed
        varied += len(np.unique(kinds)) > 1
    assert varied > len(seeds) / 4


def test_random_functions(library):
    check_random_masks(library, range(700 if library.module == "numpy" else 120))


def test_random_functions_in_many_pieces(library, monkeypatch):
    for name in ("_BOUNDED_AT_ONCE", "_FILLED_AT_ONCE", "_FILLED_AT_ONCE_ON_A_CPU"):
        monkeypatch.setattr(build, name, 11)
    check_random_masks(library, range(700, 730))


def test_random_functions_without_waiting(library, monkeypatch):
    monkeypatch.setattr(type(library_of(library.upload(Q))), "can_wait_for", lambda *_: False)
    monkeypatch.setattr(type(library_of(library.upload(Q))), "nonzero", lambda *_: pytest.fail("it waited"))
    check_random_masks(library, range(730, 760))
    with pytest.raises(ua.UnsupportedError, match="at most 524,288 blocks"):
        ua.block_mask(causal, 2**16, 2**16, like=library.upload(Q))


DOCUMENT = ua.capture(np.arange(4096) // 700)


@pytest.mark.parametrize(
    "keep",
    [
        causal,
        lambda b, h, i, j: (j < 64) | ((j <= i) & (i - j < 1024)),
        lambda b, h, i, j: (DOCUMENT[i] == DOCUMENT[j]) & (i >= j),
        lambda b, h, i, j: (abs(i // 64 - j // 64) <= 6) & (abs(i % 64 - j % 64) <= 6),
        lambda b, h, i, j: ua.capture(np.eye(32, dtype=bool))[i // 128, j // 128] & (i >= j),
    ],
)
def test_only_partly_visible_blocks_are_computed(keep):
    with mock.patch.object(build._Builder, "_words", autospec=True, side_effect=build._Builder._words) as words:
        bits = tables(ua.block_mask(keep, 4096, 4096)).bits
    assert sum(len(call.args[1]) for call in words.call_args_list) == len(bits)


def test_a_long_mask_is_small():
    tracemalloc.start()
    try:
        blocks, bits = tables(ua.block_mask(lambda b, h, i, j: (j < 64) | (abs(i - j) < 999), 2**18, 2**18, heads=16))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert blocks.nbytes + bits.nbytes < peak < 120e6


def test_hidden_tiles_are_not_visited_on_the_cpu():
    x = np.ones((1, 1, 2048, 8), np.float32)
    options = {"mask": lambda b, h, i, j: i // 512 == j // 512, "backend": "cpu", "return_lse": True}
    with mock.patch.object(QueryTile, "logits", autospec=True, side_effect=QueryTile.logits) as logits:
        out, lse = ua.attention(x, x, x, **options)
        ua.attention_backward(x, x, x, x, out, lse, **options)
    tiles = [call.args[1] for call in logits.call_args_list]
    assert sum((t.queries.stop - t.queries.start) * (t.keys.stop - t.keys.start) for t in tiles) == 2 * 4 * 512**2
    assert not any(tile.is_partial for tile in tiles)


def test_a_mask_is_built_once_for_each_library(library):
    q, expected = library.upload(Q), ua.attention(Q, Q, Q, causal=True, backend="cpu")
    for mask in (ua.block_mask(causal, 150, 150), ua.block_mask(np.tri(150, dtype=bool), 150, 150)):
        assert np.allclose(library.download(ua.attention(q, q, q, mask=mask, backend="cpu")), expected)
        assert library.owns(tables(mask, q).blocks) and tables(mask, q) is tables(mask, q)


def test_a_mask_keeps_the_values_that_it_was_built_from():
    limit, chosen = np.array(100), np.ones((3, 3), bool)
    masks = ua.block_mask(lambda b, h, i, j: j < limit, 150, 150), ua.block_mask(chosen, 150, 150, block_size=64)
    limit[...], chosen[...] = 0, False
    assert [copy.deepcopy(mask).density for mask in masks] == pytest.approx([2 / 3, 1])


def test_descriptions():
    mask = ua.block_mask(causal, 192, 150, batch=2)
    assert mask.shape == mask.to_dense().shape == (2, 1, 192, 150)
    assert repr(mask).splitlines() == ["BlockMask(shape=(2, 1, 192, 150), density=61.2%)", "▒▒····", "██▒▒··", "████▓▓"]
    assert len(repr(ua.block_mask(causal, 9000, 9000)).splitlines()) == 17
    empty = ua.block_mask(causal, 0, 5, like=Q)
    assert (empty.density, empty.to_dense().shape, len(repr(empty).splitlines())) == (0, (1, 1, 0, 5), 1)
    assert library_of(empty.to_dense()) is NUMPY


def test_no_keys():
    assert not ua.attention(Q, Q[:, :, :0], Q[:, :, :0], mask=causal).any()


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "must return a bool", lambda: ua.block_mask(lambda b, h, i, j: i - j, 9, 9)),
        (TypeError, "keep must be a function", lambda: ua.block_mask("causal", 9, 9)),
        (TypeError, "bool array, got dtype float", lambda: ua.block_mask(np.ones((9, 9)), 9, 9)),
        (TypeError, "scattered", lambda: ua.block_mask(np.ones((1, 1), int), 9, 9, block_size=16)),
        (TypeError, "one entry for each block", lambda: ua.block_mask(causal, 9, 9, block_size=16)),
        (TypeError, "q_len must be an integer", lambda: ua.block_mask(causal, 9.0, 9)),
        (TypeError, "like must be", lambda: ua.block_mask(causal, 9, 9, like="cuda")),
        (TypeError, "a pair", lambda: ua.block_mask([[True]], 9, 9, block_size=(16, 16, 16))),
        (ValueError, "kv_len must be between", lambda: ua.block_mask(causal, 9, -1)),
        (ValueError, "multiple of 16", lambda: ua.block_mask([[True]], 9, 9, block_size=(16, 24))),
        (ValueError, "multiple of 16", lambda: ua.block_mask([[True]], 9, 9, block_size=0)),
        (ValueError, "against the blocks", lambda: ua.block_mask(np.ones((2, 2), bool), 33, 32, block_size=16)),
        (ValueError, "against the scores", lambda: ua.block_mask(np.ones((3, 1, 9, 9), bool), 9, 9, batch=2)),
        (ValueError, "not be empty", lambda: ua.block_mask(lambda b, h, i, j: ua.capture(Q[0, 0, :0, 0])[i] > 0, 9, 9)),
        (ValueError, "made for scores", lambda: ua.attention(Q, Q, Q, mask=ua.block_mask(causal, 150, 149))),
        (ValueError, "made for scores", lambda: ua.attention(Q, Q, Q, mask=ua.block_mask(causal, 150, 150, batch=3))),
        (ValueError, "as many axes", lambda: ua.attention(Q, Q[0], Q[0], mask=causal)),
        (TypeError, "'mask'", lambda: ua.varlen_attention(Q[0], Q[0], Q[0], [0, 3], [0, 3], mask=causal)),
    ],
)
def test_mistakes_are_named(error, message, call):
    with pytest.raises(error, match=message):
        call()
