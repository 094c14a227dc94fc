"""What the launchers promise: views are read in place, new lengths compile nothing, and float64 is refused."""

import contextlib
import dataclasses
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.inputs import Shape
from tests.metal_standin import ON_A_MAC, dispatch, mlx_front
from unified_attn.backends import metal
from unified_attn.backends.metal import mlx_launcher
from unified_attn.backends.metal.gpu import Gpu
from unified_attn.cli.bench import peers, runner, suites
from unified_attn.cli.bench.host import NewLength, OnMps
from unified_attn.cli.bench.machines import Machine
from unified_attn.ops import attention_form
from unified_attn.plans import prepared

from .helpers import assert_close, graph_of, normal, standin_only
from .test_plans import problem_of

ROOT = Path(__file__).parents[2]
VIEWS = {"Slice", "Transpose", "Broadcast", "ExpandDims", "Squeeze", "StopGradient", "CustomTransforms"}


def decode_step(ops, x, cache, length):
    q = ops.rope(x, offset=length - 1)
    out = ops.attention(q, cache[0, :, :, :length], cache[1, :, :, :length], causal=True)
    return (
        out,
        ops.softmax(cache[0, 0, 0, :length, 0]),
        ops.mse_loss(cache[0, 0, 0, :length, 0], cache[1, 0, 0, :length, 1]),
    )


def test_a_growing_length_compiles_nothing_new():
    x, cache = normal((1, 4, 1, 32)), normal((2, 1, 2, 200, 32), seed=1)
    for length in (1, 129):  # one launch, and KV splits
        decode_step(ua, mx.array(x), mx.array(cache), length)
    compiled = mlx_launcher.compiled.cache_info().misses
    for length in (2, 7, 8, 9, 33, 64, 65, 199):
        for got, want in zip(
            decode_step(ua, mx.array(x), mx.array(cache), length), decode_step(ua.oracle, x, cache, length), strict=True
        ):
            assert_close(got, want)
    assert mlx_launcher.compiled.cache_info().misses == compiled


def test_a_growing_cache_is_planned_once_in_128_keys(metal_target, monkeypatch):
    planned, choose = [], metal.choose
    monkeypatch.setattr(metal, "choose", lambda problem, gpu: planned.append(problem.kv_len) or choose(problem, gpu))
    q, k, v = normal((1, 4, 1, 32)), *normal((2, 1, 2, 257, 32), seed=1)
    for length in (129, 130, 200, 256, 257):
        arrays = q, k[:, :, :length].copy(), v[:, :, :length].copy()
        out = metal_target.call(ua.attention, *arrays, causal=True, scale=0.123)
        assert_close(out, ua.oracle.attention(*arrays, causal=True, scale=0.123))
    assert planned == [256, 384]


def test_the_benchmark_has_a_new_length_beside_mlxs_attention():
    case = NewLength(decodes=True)
    (row,) = runner.rows_of(suites.Suite("", [case]), case, Machine("metal"), budget=0)
    assert (list(row.errors), row.absent) == (["ours", "mx.fast"], {})


def test_the_benchmark_has_pytorchs_launcher_too():
    pytest.importorskip("torch")
    case = OnMps(NewLength(decodes=True))
    (row,) = runner.rows_of(suites.Suite("", [case]), case, Machine("metal"), budget=0)
    assert (list(row.errors), row.absent) == (["ours", peers.PYTORCH], {})


@pytest.mark.parametrize("layout", ["bhtd", "bthd"])
def test_a_growing_cache_is_analysed_once_in_128_keys(metal_target, monkeypatch, layout):
    analysed, read_call = [], attention_form.read_call
    monkeypatch.setattr(attention_form, "read_call", lambda *x: analysed.append(length) or read_call(*x))
    q, k, v = normal((1, 4, 1, 32)), *normal((2, 1, 2, 257, 32), seed=1)
    for length in (200, 129, 256, 257, 128, 1, 130):
        arrays = [x[:, :, :length].swapaxes(1, 1 + (layout == "bthd")).copy() for x in (q, k, v)]
        options = {"causal": True, "scale": 0.321, "layout": layout}
        assert_close(metal_target.call(ua.attention, *arrays, **options), ua.oracle.attention(*arrays, **options))
    assert analysed == [200, 257, 128]


@pytest.mark.parametrize(
    ("shapes", "kv_lengths", "message"),
    [
        ([(1, 4, 1, 32), (1, 2, 21, 32), (1, 2, 20, 32)], None, "v must match k"),
        ([(1, 4, 1, 32), (1, 2, 21, 16), (1, 2, 21, 32)], None, "k must have the head dim"),
        ([(1, 3, 1, 32), (1, 2, 21, 32), (1, 2, 21, 32)], None, "must be a multiple"),
        ([(1, 4, 1, 32), (32,), (1, 2, 21, 32)], None, "as many axes"),
        ([(1, 4, 1, 32), (1, 2, 19, 32), (1, 2, 19, 32)], [20], "kv_lengths must be between 0 and 19"),
    ],
)
def test_a_mistake_at_a_new_length_is_named(shapes, kv_lengths, message):
    ua.attention(mx.zeros((1, 4, 1, 32)), *[mx.zeros((1, 2, 20, 32))] * 2, kv_lengths=kv_lengths)
    with pytest.raises(ValueError, match=message):
        ua.attention(*map(mx.zeros, shapes), kv_lengths=kv_lengths)


def test_a_new_length_with_another_last_stride_gets_its_own_plan():
    torch = pytest.importorskip("torch")
    q, cache = normal((1, 4, 1, 32)), normal((1, 2, 21, 64), seed=1)
    for part in (np.s_[:, :, :20, :32], np.s_[..., ::2]):
        x, kv = (torch.tensor(array, device="mps" if ON_A_MAC else "cpu") for array in (q, cache))
        out = ua.attention(x, kv[part], kv[part], backend="metal")
        assert_close(out.cpu(), ua.oracle.attention(q, cache[part], cache[part]))


@pytest.mark.parametrize("step", [1, 2])
def test_pytorchs_unit_strides_are_compiled_in(step):
    torch = pytest.importorskip("torch")
    x, v = normal((1, 2, 9, 32)), normal((1, 2, 9, 32 * step), seed=1)
    q, values = (torch.tensor(array, device="mps" if ON_A_MAC else "cpu") for array in (x, v))
    arrays = q, q, values[..., ::step]
    (forward,) = metal.choose(prepared(ua.attention, *arrays, backend="metal").problem, Gpu()).steps
    assert dict(forward.shader.constants)["kUnitStrides"] is (step == 1)
    assert_close(ua.attention(*arrays, backend="metal").cpu(), ua.oracle.attention(x, x, v[..., ::step]))


@pytest.mark.parametrize(
    ("queries", "pitch", "offset"), [(9, 2**22, "int32"), (9, 2**24, "int64"), (9, None, "int64"), (1, 64, "int64")]
)
def test_offsets_have_32_bits_where_all_of_a_heads_tokens_are_known_to_be_near(queries, pitch, offset):
    """A decoding plan also serves caches with other strides."""
    problem = problem_of(Shape(1, 1, 1, queries, 128))
    q, k, v = (x._replace(strides=(0, 0, 64, 1)) for x in problem.operands[:3])
    specs = problem.operands._replace(q=q, k=k, v=v._replace(strides=pitch and (0, 0, pitch, 1)))
    (forward,) = metal.choose(dataclasses.replace(problem, operands=specs), Gpu()).steps
    assert dict(forward.shader.constants)["TokenOffset"] == offset


@standin_only
def test_mlx_writes_one_shader_for_arrays_on_both_sides_of_eight_elements():
    with dispatch.counted() as launches:
        for length in (1, 7, 8):
            x = normal((length,))
            assert_close(ua.softmax(mx.array(x)), ua.oracle.softmax(x))
    assert [launch.name for launch in launches] == [launches[0].name] * 3


def test_mlx_views_reach_the_kernels_without_a_copy():
    fused, cache = mx.array(normal((1, 5, 8, 32))), mx.array(normal((2, 1, 2, 64, 32), seed=1))
    q, k, v = fused[:, :, 2:6].swapaxes(1, 2), cache[0, :, :, :40], cache[1, :, :, :40]
    mx.eval(q, k, v)
    for result in (ua.attention(q, k, v), ua.rope(q)):
        assert set(graph_of(result)) - VIEWS == {"CustomKernel"}


def test_pytorch_views_reach_the_kernels_without_a_copy_or_a_sync():
    torch = pytest.importorskip("torch")
    device = "mps" if ON_A_MAC else "cpu"
    fused, cache = (torch.tensor(normal(shape), device=device) for shape in [(1, 5, 8, 32), (2, 1, 2, 64, 32)])
    q, k, v = fused[:, :, 2:6].transpose(1, 2), cache[0, :, :, :40], cache[1, :, :, :40]
    calls = [
        lambda: ua.attention(q, k, v, backend="metal"),
        lambda: ua.rope(q, out=q, backend="metal"),
        lambda: ua.softmax(k[0, 0], backend="metal"),
        lambda: ua.mse_loss(k[0, 0], v[0, 0], backend="metal"),
    ]
    for call in calls:
        call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for call in calls:
            call()
    operators = {event.name for event in profile.events()}
    assert "aten::empty_strided" in operators
    assert not operators & {"aten::copy_", "aten::clone", "aten::_to_copy", "aten::item"}


@pytest.mark.parametrize("upload", [np.asarray, lambda x: mx.array(x, mx.float64)], ids=["numpy", "mlx"])
@pytest.mark.parametrize(("op", "count"), [(ua.softmax, 1), (ua.rope, 1), (ua.mse_loss, 2), (ua.attention, 3)])
def test_float64_is_refused_with_what_would_work(upload, op, count):
    arrays = [upload(normal((4, 8), np.float64))] * count
    with pytest.raises(ua.UnsupportedError, match=r"float64.*use float32.*backend='cpu'"):
        op(*arrays, backend="metal")
    assert op(*arrays, backend="cpu").dtype == arrays[0].dtype


WITH_FLOAT64 = {
    "mse-target": lambda ops, x, wide, cpu: ops.mse_loss(x, wide((2, 5, 8)), **cpu),
    "bias-and-sinks": lambda ops, x, wide, cpu: ops.attention(x, x, x, bias=wide((5, 5)), sinks=wide((2,))),
    "tables": lambda ops, x, wide, cpu: ops.rope(x, cos=wide((5, 4)), sin=wide((5, 4))),
    "parts": lambda ops, x, wide, cpu: ops.merge_attention([wide((2, 5, 8))] * 2, [wide((2, 5))] * 2, **cpu)[0],
    "weights": lambda ops, x, wide, cpu: ops.attention_weights(wide((2, 5, 8)), wide((2, 5, 8)), **cpu),
}


@pytest.mark.parametrize("name", WITH_FLOAT64)
def test_mlx_float64_stays_off_the_gpu_whichever_operand_it_is(name):
    call, x, wide = WITH_FLOAT64[name], normal((2, 5, 8)), lambda shape: normal(shape, np.float64, seed=1)
    with contextlib.nullcontext() if ON_A_MAC else mlx_front.default_device_without_float64():
        result = call(ua, mx.array(x), lambda shape: mx.array(wide(shape), mx.float64), {"backend": "cpu"})
        mx.eval(result)
    np.testing.assert_allclose(np.array(result), call(ua.oracle, x, wide, {}), atol=1e-5)


def test_a_seed_for_mps_is_drawn_within_32_bits():
    """PyTorch draws int32 there whatever the dtype."""
    torch = pytest.importorskip("torch")
    from unified_attn.arrays.torch import TorchTensors

    library = TorchTensors(torch.device("mps"))
    if not ON_A_MAC:
        library.torch_device = torch.device("cpu")
    seeds = {library.draw_seed().item() for _ in range(20)}
    assert len(seeds) > 1 and all(0 <= seed < 2**31 for seed in seeds)


def test_numpy_float64_goes_to_another_backend_unless_metal_was_asked_for():
    assert ua.plan(ua.softmax, np.zeros(3)).backend != "metal"
    assert ua.plan(ua.softmax, mx.zeros(3)).backend == "metal"


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=False)


def test_the_command_runs_a_script_with_its_arguments(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, numpy, unified_attn as ua\n"
        "print(ua.softmax(numpy.zeros(int(sys.argv[1]), 'float32'), backend='metal').tolist())\n"
        "sys.exit(3)\n"
    )
    result = run_python("-m", "tests.metal_standin", script, "4")
    assert (result.returncode, result.stdout) == (3, "[0.25, 0.25, 0.25, 0.25]\n")


@standin_only
def test_the_standin_undoes_itself():
    program = """
import mlx.core as mx, unified_attn as ua
from tests.metal_standin import installed
with installed():
    print(ua.plan(ua.softmax, mx.ones(3)).backend, ua.softmax(mx.ones(1)).item())
print(ua.plan(ua.softmax, mx.ones(3)).backend, ua.softmax(mx.ones(1)).item(), "metal" in ua.available_backends())
"""
    assert run_python("-c", program).stdout == "metal 1.0\ncpu 1.0 False\n"
