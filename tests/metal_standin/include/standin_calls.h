// What a compiled shader asks of the runtime. Both sides include this file.
#pragma once

namespace standin {

// A place in the shader. As a default argument, `Site::here()` is the place of the call.
struct Site {
  const char* file;
  int line;
  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }
};

// What the lanes of a SIMD group handed in when they last met.
struct Lanes {
  alignas(32) char values[32][32];
  unsigned active;  // a bit for each lane that was there
  unsigned caller;
};

// One argument of a kernel: the address of a buffer in `x`, or a thread attribute.
struct Argument {
  unsigned long x, y, z;
};

// Lane `i` holds columns `column(i)` and `column(i) + 1` of row `row(i)` of a simdgroup_matrix.
// Apple does not document this layout; MLX's kernels rely on it.
constexpr unsigned row(unsigned lane) { return (lane >> 1 & 3) | (lane >> 2 & 4); }
constexpr unsigned column(unsigned lane) { return (lane & 1) << 1 | (lane >> 1 & 4); }

// A lane's share of a 16 x 32 x 16 tensor operation. Of each 16 x 16 block it holds, on M5, four columns from
// `2 * column(lane)` on: first of row `row(lane)`, then of the row eight below. MLX's kernels rely on that too.
struct TensorOperands {
  float left[8], right[16];
  float* sum;  // 16
  bool transposes_right;
};

using Pair = float __attribute__((ext_vector_type(2)));
using Bytes16 = unsigned __attribute__((ext_vector_type(4)));

}  // namespace standin

extern "C" {
const standin::Lanes* standin_share(standin::Bytes16 value, standin::Site);
standin::Pair standin_multiply_accumulate(standin::Pair a, standin::Pair b, standin::Pair c, standin::Site);
void standin_tensor_multiply(standin::TensorOperands*, standin::Site);
unsigned standin_lane();
unsigned standin_matrix_access(unsigned long address, unsigned long stride, standin::Site);  // gives the caller's lane
unsigned* standin_atomic(unsigned long address, standin::Site);  // gives the real address
void standin_threadgroup_barrier(int flags, standin::Site);
void standin_simdgroup_barrier(int flags, standin::Site);
unsigned long standin_threadgroup_variable(int id, unsigned long bytes, int item_bytes, const char* name);
}
