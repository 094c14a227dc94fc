"""What is particular to the cpu backend: its blocks, tiles and groups of sequences, and its memory."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance import targets
from tests.conformance.checks import FORWARD, assert_close, check_attention, check_mse, check_rope, check_softmax
from tests.conformance.inputs import FLOAT32, FLOAT64, OPTIONS, VARLEN_OPTIONS, Shape, int32, normal, option_values
from unified_attn import oracle
from unified_attn.backends.cpu import blocks
from unified_attn.backends.cpu.attention import tiling
from unified_attn.backends.cpu.attention.score_function import ScoreFunction


@pytest.fixture
def cpu():
    with targets.opened("cpu-numpy") as target:
        yield target


@pytest.fixture(params=[1, 150, 600], ids=lambda elements: f"blocks-of-{elements}")
def small_blocks(request, monkeypatch):
    """From one KV head to several sequences in a group, and many tiles in each."""
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", request.param)
    monkeypatch.setattr(tiling, "TILE_KEYS", 4)
    monkeypatch.setattr(tiling, "TILE_ROWS", 6)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("seed", range(12))
def test_options_across_tiles_and_groups(cpu, seed):
    shape, rng = Shape(5, 6, 3, 11, 17, 4, 3), np.random.default_rng(seed)
    options = option_values([name for name in OPTIONS if seed == 0 or rng.random() < 0.5], shape, FLOAT64, seed)
    for name in {"q_lengths", "kv_lengths", "q_offset"} & set(options):
        options[name] = options[name][[0, 1, 0, 0, 1]]  # alike sequences that are not neighbours share a group
    if "bias" in options and seed % 2:
        (options["bias"],) = normal(FLOAT64, (5, 1, 1, 17))
    check_attention(cpu, *shape.arrays(FLOAT64, seed), **options)


@pytest.mark.usefixtures("small_blocks")
def test_packed_sequences_across_tiles_and_groups(cpu):
    starts = int32(np.cumsum([0, 7, 2, 7, 7, 0, 2]))
    options = option_values(VARLEN_OPTIONS, Shape(6, 4, 2, 25, 7, 4), FLOAT64)
    options.update(dlse=options["dlse"][0], q_offset=1)
    check_attention(cpu, *normal(FLOAT64, (25, 4, 4), (25, 2, 4), (25, 2, 3), (25, 4, 3)), starts, starts, **options)


@pytest.mark.usefixtures("small_blocks")
def test_the_other_ops_across_blocks(cpu):
    x, other = normal(FLOAT64, (5, 3, 23, 8), (5, 3, 23, 8))
    check_softmax(cpu, x, 1)
    check_softmax(cpu, x, 3)
    check_rope(cpu, x, np.arange(115).reshape(5, 23), offset=np.arange(5))
    check_rope(cpu, x, cos=other[:, 0, :, :4], sin=other[:, 1, :, :4])
    check_mse(cpu, x, other, "mean")
    check_mse(cpu, x, other, "none")


@pytest.mark.parametrize(
    ("options", "share"),
    [({"causal": True}, 0.6), ({"window": (100, 0)}, 0.1), ({"mask": np.arange(4096) < 512}, 0.13)],
    ids=["causal", "window", "mask"],
)
def test_hidden_tiles_are_not_computed(options, share):
    (x,) = normal(FLOAT32, (4096, 4))
    with mock.patch.object(ScoreFunction, "apply", autospec=True) as apply:
        sizes = []
        apply.side_effect = lambda _, scores, tile: sizes.append(scores.size)
        ua.attention(x, x, x, backend="cpu", **options)
    assert 0 < sum(sizes) < share * 4096**2


def peak_bytes_beyond_results(call):
    tracemalloc.start()
    try:
        results = call()
        return results, tracemalloc.get_traced_memory()[1] - sum(x.nbytes for x in results if x is not None)
    finally:
        tracemalloc.stop()


def test_32768_causal_tokens_need_less_than_300_mb():
    q, k, v = normal(FLOAT32, *[(32768, 64)] * 3)
    (out, _), peak = peak_bytes_beyond_results(
        lambda: ua.attention(q, k, v, causal=True, return_lse=True, backend="cpu")
    )
    assert peak < 300e6
    assert_close(out[-8:], oracle.attention(q[-8:], k, v, causal=True), FORWARD[FLOAT32])


def test_backward_needs_about_the_workspace_that_its_plan_states():
    q, k, v, dout = normal(FLOAT32, *[(4096, 64)] * 4)
    arrays = (dout, q, k, v, *ua.attention(q, k, v, causal=True, return_lse=True, backend="cpu"))
    _, peak = peak_bytes_beyond_results(lambda: ua.attention_backward(*arrays, causal=True, backend="cpu"))
    workspace = ua.plan(ua.attention_backward, *arrays, causal=True, backend="cpu").workspace_bytes
    assert workspace / 2 < peak < 2 * workspace < 4096**2
