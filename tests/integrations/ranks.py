"""What each process of test_distributed.py runs: `python -m tests.integrations.ranks RANK SIZE FILE DEVICE`."""

import datetime
import functools
import itertools
import sys
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import unified_attn as ua
from unified_attn.torch import ring

from .tensors import assert_close, float64, randn, torch, with_gradients

LENGTHS = {1: [37], 2: [20, 17], 4: [9, 0, 17, 11]}
OPTIONS = [
    {},
    {"causal": True},
    {"causal": True, "window": (1, None), "layout": "bthd"},
    {"window": (6, 3), "softcap": 2.0, "scale": 0.5},
    {"window": (5, None)},
]


def check_ring(device, options, lengths, dtype=torch.float32, tolerance=5e-6, striped=False, group=None):
    rank, total = dist.get_rank(group), sum(lengths)
    start = sum(lengths[:rank])
    tokens = slice(rank, None, len(lengths)) if striped else slice(start, start + lengths[rank])
    whole = randn((2, total, 4, 16), (2, total, 2, 16), (2, total, 2, 8), (2, total, 4, 8), dtype=dtype, grad=False)
    *qkv, dout = map(float64, whole)
    out, lse = ua.oracle.attention(*qkv, return_lse=True, **{**options, "layout": "bthd"})
    expected = [out, *ua.oracle.attention_backward(dout, *qkv, out, lse, **{**options, "layout": "bthd"})[:3]]

    def in_layout(x):
        return x if "layout" in options else x.swapaxes(1, 2)

    *qkv, dout = (in_layout(x[:, tokens]).to(device).requires_grad_() for x in whole)
    out = ua.torch.ring_attention(*qkv, group=group, striped=striped, **options)
    assert out.dtype == dtype
    actual = [out, *torch.autograd.grad(out, qkv, dout)]
    assert_close(actual, [in_layout(x[:, tokens]) for x in expected], tolerance, str(options))


def check_balance_and_overlap(device):
    """Causal work is the same on every rank, and each block is sent for before the one in hand is used."""
    events, size = [], dist.get_world_size()
    pass_on = ring._Ring.pass_on

    def attention(q, k, v, **options):
        events.append(int(torch.ones(q.shape[1], k.shape[1]).tril(options["q_offset"]).sum()))
        return ua.attention(q, k, v, **options)

    def sending(*args):
        events.append("send")
        return pass_on(*args)

    (x,) = randn((1, 1, 32, 8), device=device)
    with (
        mock.patch.multiple(ring, attention=attention, plan=mock.DEFAULT),
        mock.patch.object(ring._Ring, "pass_on", sending),
    ):
        ua.torch.ring_attention(x, x, x, causal=True)
    assert [event == "send" for event in events] == [True, False] * (size - 1) + [False]
    assert {event for event in events if event != "send"} <= {32 * 31 // 2, 32 * 33 // 2}


def check_mistakes(device):
    (x,) = randn((1, 2, 4, 8), device=device)
    is_first = dist.get_rank() == 0
    with pytest.raises(ValueError, match="same options"):
        ua.torch.ring_attention(x, x, x, causal=is_first)
    with pytest.raises(ValueError, match="head dim" if is_first else "rank 0"):
        ua.torch.ring_attention(x, x[..., :4] if is_first else x, x)
    part = x[:, :, :2] if is_first else x
    with pytest.raises(ValueError, match="striped"):
        ua.torch.ring_attention(part, part, part, striped=True)


class Layer(torch.nn.Linear):
    def forward(self, x):
        return ua.mse_loss(ua.attention(*super().forward(x).chunk(3, -1), num_heads=2, causal=True), x)


def check_ddp(device):
    torch.manual_seed(0)
    layer, (x,) = Layer(32, 96).to(device), randn((dist.get_world_size(), 9, 32), device=device, grad=False)
    expected = torch.autograd.grad(layer(x), layer.weight)[0]
    parallel = torch.nn.parallel.DistributedDataParallel(layer)
    parallel(x[dist.get_rank(), None]).backward()
    assert_close(layer.weight.grad, expected)


def check_dtensors(device, mesh_shape):
    """Three sequences leave the shards unequal. A sharded sequence, and a group of heads that is cut, are gathered."""
    mesh = init_device_mesh(device, mesh_shape)

    def attend(q, k, v, bias, slopes, sinks):
        options = {"layout": "bthd", "kv_lengths": [9, 4, 7], "causal": True, "return_lse": True}
        return ua.attention(q, k, v, bias=bias, alibi_slopes=slopes, sinks=sinks, **options)

    def sharded(axes, function, q, k, v, bias, *plain):
        whole = [DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim) for x in (q, k, v, bias)]
        shards = [x.redistribute(mesh, [Shard(axis) for axis in axes]) for x in whole[:3]]
        out, lse = function(*shards, whole[3], *plain)
        assert [p.is_shard() for p in out.placements] == [axis == 0 or (axis, k.shape[2]) == (2, 2) for axis in axes]
        return out.full_tensor(), lse.full_tensor()

    for axes in itertools.permutations(range(3), mesh.ndim):
        for kv_heads, bias_shape, slopes_shape in [(2, (4, 9, 9), (4,)), (1, (3, 1, 1, 9), (3, 4))]:
            keys = (3, 9, kv_heads, 8)
            inputs = randn((3, 9, 4, 8), keys, keys, bias_shape, slopes_shape, (4,), device=device)
            expected = with_gradients(attend, *inputs)
            assert_close(with_gradients(functools.partial(sharded, axes, attend), *inputs), expected, 2e-5)

    x = DTensor.from_local(randn((1, 2, 9, 8), device=device)[0], mesh, [Shard(0)] * mesh.ndim)
    sdpa = ua.torch.scaled_dot_product_attention
    compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, x, x).to_local(), sdpa(*[x.to_local()] * 3))
    dropped = ua.attention(x, x, x, dropout=0.5, seed=1).full_tensor()
    assert not torch.equal(dropped[0], dropped[1])


def main(rank, size, file, device):
    backend, timeout = "nccl" if device == "cuda" else "gloo", datetime.timedelta(minutes=3)
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{file}", timeout, size, rank)
    if size > 1:
        check_mistakes(device)
    for options in OPTIONS:
        check_ring(device, options, LENGTHS[size])
    check_ring(device, {"causal": True}, LENGTHS[size], torch.bfloat16, 1e-2, striped=True)
    check_balance_and_overlap(device)
    if size > 1:
        check_dtensors(device, (2,) * (size // 2))
    if size == 4:
        pairs = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        check_ring(device, {"causal": True}, LENGTHS[2], group=pairs[rank % 2])
    else:
        check_ddp(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
