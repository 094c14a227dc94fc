"""Faults are planted in two sound kernels, and the stand-in has to report each."""

import mlx.core as mx
import numpy as np
import pytest

from tests.metal_standin import CompileError, KernelError, mlx_front
from unified_attn import oracle

from .helpers import assert_close, normal, standin_only

pytestmark = standin_only

HEADER = "inline float add4(const threadgroup float* p) { return p[0] + p[1] + p[2] + p[3]; }\n"

SOFTMAX = """
  threadgroup float partial[4];
  const uint n = x_shape[1], t = thread_index_in_threadgroup;
  const uint lane = thread_index_in_simdgroup, simdgroup = simdgroup_index_in_threadgroup;
  const size_t start = size_t(threadgroup_position_in_grid.y) * n;
  const device T* row = x + start;
  float top = -INFINITY;
  for (uint i = t; i < n; i += 128) top = max(top, float(row[i]));
  top = simd_max(top);
  if (lane == 0) partial[simdgroup] = top;
  threadgroup_barrier(mem_flags::mem_threadgroup); // 1
  top = simd_max(lane < 4 ? partial[lane] : -INFINITY);
  threadgroup_barrier(mem_flags::mem_threadgroup); // 2
  float sum = 0;
  for (uint j = t; j < n; j += 128) sum += exp(float(row[j]) - top);
  sum = simd_sum(sum);
  if (lane == 0) partial[simdgroup] = sum;
  threadgroup_barrier(mem_flags::mem_threadgroup); // 3
  sum = add4(partial);
  for (uint k = t; k < n; k += 128) y[start + k] = T(exp(float(row[k]) - top) / sum);
"""

SQUARE = """
  threadgroup float tile[64];
  const uint lane = thread_index_in_simdgroup;
  for (uint i = lane; i < 64; i += 32) tile[i] = x[i];
  simdgroup_barrier(mem_flags::mem_threadgroup);
  simdgroup_float8x8 matrix, product = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  simdgroup_load(matrix, tile, 8);
  simdgroup_multiply_accumulate(product, matrix, matrix, product);
  simdgroup_store(product, y, 8);
"""

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
ANYWHERE = "float sum = 0;"


def run(source, x, grid, threads, header=HEADER):
    kernel = mx.fast.metal_kernel("planted", ["x"], ["y"], source, header)
    launch = {"grid": grid, "threadgroup": (threads, 1, 1), "output_shapes": [x.shape], "output_dtypes": [x.dtype]}
    return np.array(kernel(inputs=[x], template=[("T", x.dtype)], **launch)[0].astype(mx.float32))


def softmax(source=SOFTMAX, shape=(2, 300), dtype=mx.bfloat16, threads=128, **options):
    return run(source, mx.array(normal(shape)).astype(dtype), (threads, shape[0], 1), threads, **options)


def square(source=SQUARE):
    return run(source, mx.array(normal((8, 8))), (32, 1, 1), 32)


def planted(source, old, new):
    assert source.count(old) == 1
    return source.replace(old, new)


def test_the_kernels_are_sound_without_a_fault():
    assert_close(softmax(dtype=mx.float32), oracle.softmax(normal((2, 300))))
    assert np.isfinite(softmax()).all()
    assert_close(square(), normal((8, 8)).astype(np.float64) @ normal((8, 8)))


AT_RUN_TIME = {
    "no barrier before a read": (f"{BARRIER} // 1", "", "uninitialised read|race"),
    "no barrier before an overwrite": (f"{BARRIER} // 2", "", "race"),
    "no barrier before a second read": (f"{BARRIER} // 3", "", "race"),
    "barrier for the wrong memory": ("mem_threadgroup); // 3", "mem_device);", "race"),
    "barrier in a branch": (f"{BARRIER} // 2", f"if (simdgroup == 0) {BARRIER}", "divergent|race"),
    "return before a barrier": ("top = simd_max(top);", "if (simdgroup == 3) return;", "divergent barrier"),
    "SIMD function in a branch": ("sum = simd_sum(sum);", "if (lane < 16) sum = simd_sum(sum);", "divergent"),
    "read past the end": ("i < n;", "i <= n;", "out of bounds: byte 1200 of x"),
    "read before the start": ("float(row[i])", "float((row - 1)[i])", "out of bounds: byte -2 of x"),
    "read past threadgroup memory": ("add4(partial)", "add4(partial + 1)", "out of bounds: byte 16 of partial"),
    "read past a private array": (ANYWHERE, "float few[2] = {0, 0}; float sum = few[n % 4 + 2];", "out of bounds"),
    "write to an input": (ANYWHERE, f"{ANYWHERE} ((device T*)x)[0] = T(0);", "write to the input x"),
    "read of an output": (ANYWHERE, "float sum = y[start + t];", "uninitialised read"),
    "unwritten output": ("k < n;", "k < n - 1;", r"y\[299\] was never written"),
    "two threadgroups write one element": ("y[start + k]", "y[k]", "race"),
    "too much threadgroup memory": ("float partial[4]", "float partial[8193]", "threadgroup memory: 32784 bytes"),
    "32-bit overflow": (ANYWHERE, "float sum = x_shape[1] * 100000000;", "signed overflow"),
    "misaligned vector": (ANYWHERE, "float sum = float4(*(const device vec<T, 4>*)(x + 1)).x;", "misaligned"),
}

AT_COMPILE_TIME = {
    "device pointer as threadgroup": ("add4(partial)", "add4((const device float*)x)", "no matching function"),
    "cast between address spaces": ("add4(partial)", "add4((const threadgroup float*)x)", "address space"),
    "reference without address space": (ANYWHERE, f"{ANYWHERE} float& alias = sum;", "needs an address space"),
    "double": (ANYWHERE, "double sum = 0;", "`double`"),
    "keyword as a name": (ANYWHERE, "float fragment = 0, sum = fragment;", "`fragment`"),
    "implicit conversion to bfloat": ("= T(exp", "= (exp", "bfloat"),
    "min of int and uint": ("i < n;", "i < min(n, x_shape[1]);", "ambiguous"),
    "static variable": (ANYWHERE, "static float sum = 0;", "must be `constant`"),
    "array of no elements": (ANYWHERE, f"{ANYWHERE} float none[4 / 8];", "zero size arrays"),
    "lambda": (ANYWHERE, "auto zero = [=]() { return top - top; }; float sum = zero();", "lambda"),
    "shuffle of a 64-bit value": (ANYWHERE, "float sum = simd_shuffle_xor(start, 1);", "no SIMD-group functions"),
}


@pytest.mark.parametrize("fault", AT_RUN_TIME)
def test_fault_at_run_time(fault):
    old, new, message = AT_RUN_TIME[fault]
    with pytest.raises(RuntimeError, match=f"KernelError: ({message})"):
        softmax(planted(SOFTMAX, old, new))


@pytest.mark.parametrize("fault", AT_COMPILE_TIME)
def test_fault_at_compile_time(fault):
    old, new, message = AT_COMPILE_TIME[fault]
    with pytest.raises(CompileError, match=message):
        softmax(planted(SOFTMAX, old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("simdgroup_barrier(mem_flags::mem_threadgroup);", "", "race"),
        ("tile, 8)", "tile, 9)", "out of bounds"),
        ("tile, 8)", "tile + lane / 16, 8)", "different addresses"),
        ("simdgroup_multiply", "if (lane == 5) return; simdgroup_multiply", "all 32 lanes"),
    ],
)
def test_fault_with_matrices(old, new, message):
    with pytest.raises(RuntimeError, match=message):
        square(planted(SQUARE, old, new))


@pytest.mark.parametrize("name", ["quad", "complex", "float16", "int8"])
def test_a_reserved_type_name_is_no_name_for_a_function(name):
    with pytest.raises(CompileError, match=f"redefinition of '{name}'"):
        softmax(header=f"{HEADER}inline float {name}(float x) {{ return x; }}\n")


@pytest.mark.parametrize("use", ["matrix.thread_elements() = float2(1.0f);", "float2 z = matrix.thread_elements();"])
def test_the_elements_of_a_matrix_are_no_vector_of_two(use):
    with pytest.raises(CompileError, match="no viable"):
        square(planted(SQUARE, "simdgroup_multiply", f"{use} simdgroup_multiply"))


@pytest.mark.parametrize(
    ("before", "zeroed", "message"), [("", None, "uninitialised read"), ("if (i == 0) y[0] = 1;", 0, "race")]
)
def test_fault_with_atomics(before, zeroed, message):
    add = "atomic_fetch_add_explicit((device atomic_uint*)y, x[i], memory_order_relaxed);"
    kernel = mx.fast.metal_kernel("atomic", ["x"], ["y"], f"uint i = thread_index_in_threadgroup; {before} {add}")
    launch = {"grid": (8, 1, 1), "threadgroup": (8, 1, 1), "output_shapes": [(1,)], "output_dtypes": [mx.uint32]}
    with pytest.raises(RuntimeError, match=message):
        mx.eval(kernel(inputs=[mx.ones(8, mx.uint32)], init_value=zeroed, **launch))


def test_an_uninitialised_variable_is_nan():
    assert np.isnan(softmax(planted(SOFTMAX, ANYWHERE, "float sum;"))).all()


def test_a_product_and_a_sum_in_one_statement_are_fused():
    """Metal's safe math allows that, so no kernel may count on the product being rounded."""
    x = np.full(8, 1 + 2**-12, np.float32)
    source = "uint i = thread_index_in_threadgroup; y[i] = x[i] * x[i] - 1.0f;"
    assert (run(source, mx.array(x), (8, 1, 1), 8) == 2**-11 + 2**-24).all()


def test_a_program_scope_variable_must_be_constant():
    with pytest.raises(CompileError, match="must be `constant`"):
        softmax(header=HEADER + "constexpr int kThreads = 128;\n")


def test_a_tiny_input_is_not_in_device_memory():
    with pytest.raises(CompileError, match="cannot initialize"):
        softmax(shape=(1, 7))


def test_float64_on_mlxs_default_device():
    x = mx.array([1.0], mx.float64)
    with mlx_front.default_device_without_float64():
        mx.eval(x.astype(mx.float32, stream=mx.cpu) + 1)
        with pytest.raises(ValueError, match="not supported on the GPU"):
            mx.eval(x.astype(mx.float32) + 1)


def test_too_many_threads():
    with pytest.raises(KernelError, match="1056 threads"):
        softmax(threads=1056)


def test_too_many_buffers():
    kernel = mx.fast.metal_kernel("crowded", [f"x{i}" for i in range(31)], ["y"], "y[0] = x0[0];")
    with pytest.raises(CompileError, match="31 buffers"):
        kernel(
            inputs=[mx.ones(8)] * 31,
            output_shapes=[(1,)],
            output_dtypes=[mx.float32],
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
        )


def test_faults_are_caught_through_pytorch_too():
    torch = pytest.importorskip("torch")
    library = torch.mps.compile_shader("""
        #include <metal_stdlib>
        kernel void shift(device float* y, const device float* x, constant long& by,
                          uint i [[thread_position_in_grid]]) {
          y[i] = x[i + by];
        }
    """)
    x, y = torch.arange(9.0), torch.empty(4)
    library.shift(y, x[3:8], 1, threads=[4], group_size=[4])
    assert y.tolist() == [4, 5, 6, 7]
    with pytest.raises(KernelError, match="out of bounds: byte 20 of x"):
        library.shift(y, x[3:8], 2, threads=[4], group_size=[4])
