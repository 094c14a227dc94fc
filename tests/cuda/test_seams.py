"""Attention kernels leave options and the addresses of K and V to their seams."""

import re

import pytest

from unified_attn.sources import KERNELS

FILES = sorted((KERNELS / "cuda").rglob("*.cu*"))
FAMILIES = ("sm80", "sm90", "simt", "decode", "panels", "tangents")
SEAMS = ("score_function.cuh", "kv_source.cuh")
KERNEL_FILES = [path for path in FILES if path.parent.name in FAMILIES and path.name not in SEAMS]

OPTIONS = r"\b(SOFTCAP|BIAS|ALIBI|DROPOUT|SINKS|MASK|SPANS)\b|\bp\.(softcap|bias|alibi|mask|sinks|drop|keep|window)"
KV_ADDRESSES = r"\b(p|in)\.t?[kv]\b"


def test_softcap_is_named_in_at_most_three_files():
    assert 1 <= sum("softcap" in path.read_text("utf-8").lower() for path in FILES) <= 3


@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_name_no_option_and_address_neither_k_nor_v(family):
    paths = [path for path in KERNEL_FILES if path.parent.name == family]
    assert {"forward.cu", "keys.cu" if family == "tangents" else "backward.cu"} <= {path.name for path in paths}
    for path in paths:
        assert not re.search(f"{OPTIONS}|{KV_ADDRESSES}", path.read_text("utf-8")), path.name
