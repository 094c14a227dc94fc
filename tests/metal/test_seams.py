"""The attention kernels leave options, the walk and the place of keys to their seams."""

import re
from pathlib import Path

import pytest

from tests.metal_standin.rules import without_comments

METAL = Path(__file__).parents[2] / "metal"
SOURCES = {
    str(path.relative_to(METAL)): path.read_text(encoding="utf-8") for path in METAL.rglob("*") if path.is_file()
}
WALKS = ["forward", "backward_dq", "backward_dkv", "backward_dbias", "backward_dcaptured", "passes/lse_residual"]
TANGENT_WALKS = ["tout", "statistics", "tdq", "tdkv", "tdbias", "tdcaptured"]


def files_with(pattern):
    return {
        name for name, text in SOURCES.items() if "attention/" in name and re.search(pattern, without_comments(text))
    }


def test_softcap_is_named_in_at_most_three_files():
    assert 1 <= sum("softcap" in text.lower() for text in SOURCES.values()) <= 3


@pytest.mark.parametrize(
    ("pattern", "owner"),
    [
        (r"kSoftcap|kAlibi|kBias\b|args\.(bias|scale|softcap|alibi_slopes)\b", "score_function.h"),
        (r"KV_STORAGE|keys_of\(args", "kv_source.h"),
        (r"kAlignedTiles", "tile_walk.h"),
        (r"args\.mask\b", "mask.h"),
        (r"args\.(mask_blocks|mask_bits)\b|kMaskBits", "block_mask.h"),
        (r"kScoreMod|score_mod\(", "score_function.h"),
        (r"kDropout|args\.(seed|keep_scale|drop_below)\b", "dropout.h"),
        (r"args\.(window_left|window_right|kv_lengths)\b", "sequence.h"),
    ],
)
def test_each_option_has_one_owner(pattern, owner):
    assert files_with(pattern) == {f"attention/common/{owner}"}


@pytest.mark.parametrize(
    ("pattern", "owners"),
    [
        (r"args\.[kv]\b", ["dense.h", "unquantized.h", "affine.h", "fp8.h"]),
        (r"args\.[kv]_(scales|biases)\b|kKvBits|e4m3", ["affine.h", "fp8.h"]),
        (r"args\.t[kv]\b", ["tangents.h"]),
        (r"kPaged|args\.(block_table|page_size)\b", ["pages.h"]),
    ],
)
def test_only_the_storage_of_the_kv_source_knows_how_keys_are_kept(pattern, owners):
    assert files_with(pattern) == {f"attention/kv/{owner}" for owner in owners}


@pytest.mark.parametrize("seam", ["TileWalk", "KvSource", "ScoreFunction", "Mask"])
def test_every_kernel_that_makes_scores_uses_each_seam(seam):
    kernels = files_with(r"stage\.first\.dot")
    assert kernels == {f"attention/{name}.metal" for name in WALKS}
    assert kernels <= files_with(rf"\b{seam}\b")


@pytest.mark.parametrize("seam", ["TileWalk", "DualKvSource", "DualScoreFunction", "Mask"])
def test_every_kernel_that_makes_their_tangents_uses_each_seam(seam):
    kernels = files_with(r"stage\.dot_first")
    assert kernels == {f"attention/tangents/{name}.metal" for name in TANGENT_WALKS}
    assert kernels <= files_with(rf"\b{seam}\b")
