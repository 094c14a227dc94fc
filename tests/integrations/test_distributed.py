"""`ring_attention` and DistributedDataParallel, with a real process for each rank."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance import checks, inputs

from .tensors import randn, torch

pytestmark = pytest.mark.one_in(3)


@pytest.mark.parametrize(("device", "size"), [("cpu", 2), ("cpu", 4), ("cuda", 1), ("cuda", 2)])
def test_ranks(device, size, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} CUDA device(s)")
    command = [sys.executable, "-m", "tests.integrations.ranks"]
    root, rendezvous = Path(__file__).parents[2], tmp_path / "rendezvous"
    ranks = [subprocess.Popen([*command, str(rank), str(size), rendezvous, device], cwd=root) for rank in range(size)]
    try:
        assert [rank.wait(240) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.every_path
@pytest.mark.parametrize("dtype", [inputs.FLOAT32, inputs.BFLOAT16], ids=str)
@pytest.mark.parametrize("tokens", [16, 150])
def test_backward_on_one_block_of_keys_gives_its_share(target, dtype, tokens):
    """The ring relies on it: the weights come from the given `lse`, which counts keys that are not there."""
    q, dout, k, v = inputs.normal(dtype, *[(2, 2, tokens, 64)] * 2, *[(2, 2, 2 * tokens, 64)] * 2)
    out, lse = ua.oracle.attention(q, k, v, return_lse=True)
    expected = ua.oracle.attention_backward(dout, q, k, v, out, lse)
    first, second = (
        target.call(ua.attention_backward, dout, q, keys, values, out.astype(dtype), lse.astype(np.float32))
        for keys, values in zip(np.split(k, 2, -2), np.split(v, 2, -2), strict=True)
    )
    checks.assert_close(first.dq.astype(np.float32) + second.dq.astype(np.float32), expected.dq, checks.GRADIENT[dtype])
    checks.assert_close(np.concatenate([first.dk, second.dk], -2), expected.dk, checks.GRADIENT[dtype])
    checks.assert_close(np.concatenate([first.dv, second.dv], -2), expected.dv, checks.GRADIENT[dtype])


def test_a_ring_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ua.torch.ring_attention(*randn(*[(1, 2, 4, 8)] * 3))
