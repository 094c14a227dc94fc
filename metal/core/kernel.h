// What every kernel is given. The launcher puts this file first, then the kernel's constants and its `Arguments`.
#pragma once

#include <metal_stdlib>

// The kernels rely on infinities and NaN, which PYTORCH_MPS_FAST_MATH=1 would otherwise let the compiler assume away.
#if __METAL_VERSION__ >= 320
#pragma METAL fp math_mode(safe)
#endif

#define UA_INLINE inline __attribute__((always_inline))
#define UA_UNROLL _Pragma("clang loop unroll(full)")
#define UA_ROLLED _Pragma("clang loop unroll(disable)")

using namespace metal;

namespace ua {

constant constexpr int kLanes = 32;  // threads in a SIMD group

// Where a thread stands. Threadgroups are one-dimensional and always whole.
struct Thread {
  uint3 group;    // the threadgroup's position in the grid
  int index;      // in the threadgroup
  int simdgroup;  // in the threadgroup
  int lane;       // in the SIMD group
};

// An array of up to four axes. Strides count elements, and may be zero or negative.
template <class T>
struct View {
  device T* data;
  long strides[4];

  UA_INLINE device T* at(long i, long j = 0, long k = 0, long l = 0) const thread {
    return data + (i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3]);
  }
};

}  // namespace ua
