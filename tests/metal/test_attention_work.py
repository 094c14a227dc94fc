"""What Metal's attention kernels read and multiply, as counted by the stand-in."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.inputs import FLOAT16, Shape, int32, one_head
from tests.metal_standin import dispatch
from unified_attn.backends.metal.attention.tiling import Footprint, default_tiling
from unified_attn.backends.metal.gpu import Gpu

from .attention_counts import our_decoding_row, our_rows, work_of
from .helpers import gpu_named, standin_only

pytestmark = standin_only

BLOCKS = np.arange(128)[:, None] // 32 == np.arange(128) // 32
WALKS = ("forward", "dq", "dkv")


@pytest.mark.parametrize(
    ("options", "tiles"),
    [
        ({"causal": True}, 10),
        ({"window": (32, 0)}, 7),
        ({"kv_lengths": int32([32])}, 4),
        ({"mask": BLOCKS[::-1].copy()}, 4),
        ({"bias": np.where(BLOCKS | BLOCKS[::-1], 0, -np.inf).astype(FLOAT16)}, 8),
    ],
    ids=["causal", "window", "kv_lengths", "mask", "bias"],
)
def test_hidden_tiles_are_neither_read_nor_multiplied(options, tiles):
    arrays = one_head(128, 128).arrays(FLOAT16)
    with gpu_named("Apple M3"):  # whose tiles are all 32 x 32
        full, sparse = work_of(*arrays), work_of(*arrays, **options)
    for kernel in WALKS:
        streamed = "in_q" if kernel == "dkv" else "in_k"
        assert 16 * sparse[kernel].multiplies == tiles * full[kernel].multiplies
        assert 16 * sparse[kernel].bytes_read[streamed] == tiles * full[kernel].bytes_read[streamed]


@pytest.mark.parametrize(("group", "queries"), [(1, 1), (7, 1), (4, 3), (8, 8)])
def test_decoding_reads_the_cache_once(group, queries):
    q, k, v, _ = Shape(2, 2 * group, 2, queries, 1100).arrays(FLOAT16)
    reads = work_of(q, k, v, causal=True)["forward"].bytes_read
    assert (reads["in_k"], reads["in_v"]) == (k.nbytes, v.nbytes)


def test_decoding_reads_only_its_window():
    q, k, v, _ = Shape(1, 2, 1, 1, 1100).arrays(FLOAT16)
    assert work_of(q, k, v, window=(199, 0))["forward"].bytes_read["in_k"] == k[:, :, :200].nbytes


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_the_host_knows_the_threadgroup_memory(head_dim):
    work = work_of(*one_head(9, 9, head_dim).arrays(FLOAT16))
    for kernel in WALKS:
        footprint = Footprint.of(kernel, "float16", head_dim, head_dim)
        assert (
            0 <= footprint.shared_bytes(default_tiling(kernel, footprint, Gpu())) - work[kernel].threadgroup_bytes <= 64
        )


@pytest.mark.parametrize(
    ("keys", "options", "launches"), [(1, {}, 1), (128, {}, 1), (129, {}, 2), (1100, {"window": (127, 0)}, 1)]
)
def test_decoding_over_one_split_is_one_launch(keys, options, launches):
    arrays = [mx.array(x) for x in Shape(1, 4, 1, 1, keys).arrays(FLOAT16)[:3]]
    out = ua.attention(*arrays, **options)
    with dispatch.counted() as found:
        mx.eval(out)
    assert len(found) == launches


def test_the_docs_have_our_counts():
    docs = (Path(__file__).parents[2] / "docs" / "metal-kernels.md").read_text(encoding="utf-8").splitlines()
    rows = [*our_rows(64), *our_rows(128), *our_rows(256), our_decoding_row()]
    assert [row for row in rows if row not in docs] == []
