// Threads working together: reductions in a fixed order, and the hand-over between grids.
#pragma once

constexpr u32 ALL_LANES = 0xffffffff;

INLINE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the value is the same across the warp, so it may live in a uniform register.
template <class T> INLINE T from_first_lane(T x) { return __shfl_sync(ALL_LANES, x, 0); }
INLINE int warp_index() { return from_first_lane(int(threadIdx.x / 32)); }

struct Sum { template <class T> INLINE T operator()(T a, T b) const { return a + b; } };
struct Max { template <class T> INLINE T operator()(T a, T b) const { return max(a, b); } };
struct Min { template <class T> INLINE T operator()(T a, T b) const { return min(a, b); } };

// Over each aligned group of LANES lanes; all of them get the result.
template <int LANES = 32, class T, class Combine> INLINE T reduce_lanes(T x, Combine combine) {
  UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2)
    x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

// Of numbers that are not negative, which compare as their bits do.
INLINE float largest_in_warp(float x) {
#if ARCH >= 80
  return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(x)));
#else
  return reduce_lanes(x, Max());
#endif
}

// Over the block; all threads get the result.
template <int THREADS, class T, class Combine> INLINE T reduce_block(T x, Combine combine) {
  constexpr int WARPS = THREADS / 32;
  static_assert((WARPS & (WARPS - 1)) == 0);
  __shared__ T partial[WARPS];
  x = reduce_lanes(x, combine);
  __syncthreads();  // an earlier reduction may still be reading
  if (lane_index() == 0) partial[threadIdx.x / 32] = x;
  __syncthreads();
  return reduce_lanes<WARPS>(partial[lane_index() % WARPS], combine);
}

// A count in global memory. Later reads see what was written before it reached this value.
INLINE int acquired(const int* count) {
  int seen;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
  return seen;
}

// A kernel launched `early` calls this before it touches global memory.
INLINE void wait_for_earlier_grid() {
#if ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once all blocks have said so, an `early` kernel behind this one may begin to occupy what is free.
INLINE void let_next_grid_start() {
#if ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
