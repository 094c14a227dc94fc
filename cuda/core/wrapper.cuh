// For a launcher that passes only pointers and 32-bit words, as MLX's does. This comes before a module's source and
// makes device functions of its kernels. A generated wrapper (wrappers.py) builds the arguments of one, and calls it.
#pragma once
#include "core/operands.cuh"

#define WRAPPED
#undef KERNEL
#define KERNEL static INLINE void
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __cluster_dims__
#define __cluster_dims__(...)
#undef __grid_constant__
#define __grid_constant__

namespace wrapper {

struct AnyPointer {
  u8* at;
  static INLINE AnyPointer null(u32 zero) { return {static_cast<u8*>(__cvta_global_to_generic(zero))}; }
  template <class T> INLINE operator T*() const { return reinterpret_cast<T*>(at); }
};

template <class T> INLINE T from_words(u32 word) { return __builtin_bit_cast(T, word); }
template <class T> INLINE T from_words(u32 low, u32 high) { return __builtin_bit_cast(T, u64(high) << 32 | low); }

// A tensor map that the host encoded without its address. Each block finishes a copy of its own, with one thread.
struct UnfinishedMap {
  uint4 pieces[8];

  static INLINE u8* place(u8* scratch, int maps, int map) {
    const u64 block = blockIdx.x + gridDim.x * (blockIdx.y + u64(gridDim.y) * blockIdx.z);
    return scratch + (block * maps + map) * sizeof(UnfinishedMap);
  }

  INLINE void finish(u8* map, const u8* address) const {
    UNROLL for (int n = 0; n < 8; ++n) reinterpret_cast<uint4*>(map)[n] = pieces[n];
    asm volatile("tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;" ::"l"(map), "l"(address)
                 : "memory");
  }

  // The map's axes are those of the rows, innermost first.
  INLINE void finish(u8* map, const Rows& rows) const {
    finish(map, rows.data);
    set_stride<0>(map, rows.strides[2] * rows.element_bytes);
    set_stride<1>(map, rows.strides[1] * rows.element_bytes);
    set_stride<2>(map, rows.strides[0] * rows.element_bytes);
  }

  template <int AXIS> static INLINE void set_stride(u8* map, u64 bytes) {
    constexpr int SHIFT = 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ < 1205 ? 4 : 0;  // then it counted 16 bytes
    asm volatile("tensormap.replace.tile.global_stride.global.b1024.b64 [%0], %1, %2;" ::"l"(map), "n"(AXIS),
                 "l"(bytes >> SHIFT) : "memory");
  }

  // The copy engine reads maps past the usual caches, so the writer fences them before the block's barrier.
  template <class... Map> static INLINE void publish(Map... maps) {
    asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");
    (acquire(maps), ...);
    // ptxas does not wait for those fences to end. Waiting for an empty group of copies does.
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
  }

  static INLINE void acquire(const u8* map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
  }
};

}  // namespace wrapper
