// The stand-in's GPU: runs one dispatch at a time, and serves the calls of compiled shaders.
// Freestanding, so that it needs no system headers; the C library comes from the Python process.
using ushort = unsigned short;
using uint = unsigned;
using ulong = unsigned long;

extern "C" {
int snprintf(char*, ulong, const char*, ...);
void* aligned_alloc(ulong, ulong);
void* calloc(ulong, ulong);
void free(void*);
}

#include "../include/standin_calls.h"

#pragma GCC visibility push(hidden)
#include "scheduler.h"

#include "memory.h"

namespace standin {

// In the order of ATTRIBUTES in dispatch.py.
enum Attribute {
  kThreadPositionInGrid,
  kThreadPositionInThreadgroup,
  kThreadgroupPositionInGrid,
  kThreadsPerThreadgroup,
  kThreadgroupsPerGrid,
  kThreadsPerGrid,
  kThreadIndexInThreadgroup,
  kThreadIndexInSimdgroup,
  kThreadsPerSimdgroup,
  kSimdgroupIndexInThreadgroup,
  kSimdgroupsPerThreadgroup,
  kAttributes
};

constexpr int kMaxParameters = 31 + kAttributes;

struct Dispatch {
  void (*entry)(const Argument*);
  const int* parameters;  // for each of the kernel's, an Attribute, or kAttributes plus the index of a buffer
  const Buffer* buffers;
  int parameter_count, buffer_count;
  uint grid[3], threadgroup[3];
  long multiplies, tensor_multiplies, threadgroup_bytes, bytes_read[31];  // results
};

const Dispatch* running;
Argument values[kMaxParameters];  // the attributes, then the buffers

Argument position(ulong index, Argument size) {
  return {index % size.x, index / size.x % size.y, index / size.x / size.y};
}

void thread_main() {
  const uint index = current->index;
  const Argument local = position(index, values[kThreadsPerThreadgroup]), group = values[kThreadgroupPositionInGrid];
  const uint* size = running->threadgroup;
  values[kThreadPositionInThreadgroup] = local;
  values[kThreadPositionInGrid] = {group.x * size[0] + local.x, group.y * size[1] + local.y,
                                   group.z * size[2] + local.z};
  values[kThreadIndexInThreadgroup] = {index};
  values[kThreadIndexInSimdgroup] = {index % 32};
  values[kSimdgroupIndexInThreadgroup] = {index / 32};
  Argument arguments[kMaxParameters];
  for (int i = 0; i < running->parameter_count; ++i) arguments[i] = values[running->parameters[i]];
  running->entry(arguments);
  wait(Wait::kFinished, {"the end of the kernel", 0});
}

void run_grid(const uint* grid, const uint* size) {
  auto groups_along = [&](int axis) { return (ulong(grid[axis]) + size[axis] - 1) / size[axis]; };
  auto threads_along = [&](int axis, ulong group) {  // threadgroups at the edge of the grid are smaller
    const ulong left = grid[axis] - group * size[axis];
    return left < size[axis] ? left : size[axis];
  };
  const Argument groups = values[kThreadgroupsPerGrid] = {groups_along(0), groups_along(1), groups_along(2)};
  values[kThreadsPerGrid] = {grid[0], grid[1], grid[2]};
  values[kThreadsPerSimdgroup] = {32};
  const ulong count = groups.x * groups.y * groups.z;
  const bool backwards = shuffle >> 24 & 1;
  for (ulong i = 0; i < count && !*error; ++i) {
    const ulong index = backwards ? count - 1 - i : i;
    const Argument group = values[kThreadgroupPositionInGrid] = position(index, groups);
    const Argument shape = {threads_along(0, group.x), threads_along(1, group.y), threads_along(2, group.z)};
    const uint threads = shape.x * shape.y * shape.z;
    values[kThreadsPerThreadgroup] = shape;
    values[kSimdgroupsPerThreadgroup] = {(threads + 31) / 32};
    threadgroup_number = index + 1;
    run_threadgroup(threads, thread_main);
  }
}

}  // namespace standin
#pragma GCC visibility pop

using namespace standin;

extern "C" {

// Gives a message, which is empty if the kernel did nothing wrong.
const char* standin_dispatch(Dispatch* dispatch) {
  running = dispatch;
  *error = 0;
  multiplies = tensor_multiplies = 0;
  for (int i = 0; i < dispatch->buffer_count; ++i) values[kAttributes + i] = {add_region(dispatch->buffers[i])};
  constexpr uint kFlushDenormals = 0x8040;  // Metal may flush float denormals to zero
  const uint mode = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(mode | kFlushDenormals);
  run_grid(dispatch->grid, dispatch->threadgroup);
  __builtin_ia32_ldmxcsr(mode);
  dispatch->multiplies = multiplies;
  dispatch->tensor_multiplies = tensor_multiplies;
  dispatch->threadgroup_bytes = threadgroup_bytes_used;
  for (int i = 0; i < dispatch->buffer_count; ++i) dispatch->bytes_read[i] = regions[i].bytes_read;
  release_regions();
  return error;
}

void standin_use_other_layout(bool other) { has_other_layout = other; }
void standin_use_other_tensor_layout(bool other) { has_other_tensor_layout = other; }

char* standin_read(ulong address, long bytes, ulong alignment, Site site) {
  return translate(address, bytes, alignment, false, site);
}

// A constant at program scope lives in the shader's own library, at a real address.
char* standin_read_constant(ulong address, long bytes, ulong alignment, Site site) {
  return address >> 48 == 0 && address >> 32 != 0 ? (char*)address : standin_read(address, bytes, alignment, site);
}

char* standin_write(ulong address, long bytes, ulong alignment, Site site) {
  return translate(address, bytes, alignment, true, site);
}

uint* standin_atomic(ulong address, Site site) { return (uint*)translate_atomic(address, site); }

ulong standin_threadgroup_variable(int id, ulong bytes, int item_bytes, const char* name) {
  return threadgroup_variable(id, bytes, item_bytes, name);
}

const Lanes* standin_share(Bytes16 value, Site site) { return &meet(Wait::kShare, value, site); }

Pair standin_multiply_accumulate(Pair a, Pair b, Pair c, Site site) {
  const Lanes& lanes = meet(Wait::kMultiply, MatrixOperands{a, b, c}, site);
  return ((const MatrixOperands*)lanes.values[lanes.caller])->c;
}

void standin_tensor_multiply(TensorOperands* operands, Site site) { meet(Wait::kTensorMultiply, operands, site); }

uint standin_lane() { return current->index % 32; }

uint standin_matrix_access(ulong address, ulong stride, Site site) {
  const Lanes& lanes = meet(Wait::kMatrixAccess, Argument{address, stride}, site);
  const auto& first = *(const Argument*)lanes.values[0];
  if (first.x != address || first.y != stride)
    fail(site, "divergent matrix operation: %s", "the lanes give different addresses");
  return lanes.caller;
}

void standin_simdgroup_barrier(int, Site site) { wait(Wait::kSimdBarrier, site); }

void standin_threadgroup_barrier(int flags, Site site) {
  current->flags = flags;
  wait(Wait::kBarrier, site);
}

// What clang's checks for undefined behaviour call.
#define UNDEFINED(NAME, MESSAGE)                                                                 \
  void __ubsan_handle_##NAME##_minimal_abort() {                                                 \
    fail(current->site.file ? current->site : Site{"start", 0}, "%s, somewhere after", MESSAGE); \
  }
UNDEFINED(out_of_bounds, "out of bounds: an index into an array")
UNDEFINED(add_overflow, "signed overflow in a sum")
UNDEFINED(sub_overflow, "signed overflow in a difference")
UNDEFINED(mul_overflow, "signed overflow in a product")
UNDEFINED(negate_overflow, "signed overflow in a negation")
UNDEFINED(divrem_overflow, "integer division by zero")

// float to bfloat, to the nearest even. clang expects its own runtime library to have this.
__bf16 __truncsfbf2(float value) {
  const uint bits = __builtin_bit_cast(uint, value);
  return __builtin_bit_cast(__bf16,
                            ushort(value != value ? bits >> 16 | 64 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}
}
