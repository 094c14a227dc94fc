// A team is the WARPS warps that share a piece of work and its shared memory. It is a whole block, except that TEAMS
// teams of one warp may make up a block: that many blocks fewer have to be started.
#pragma once
#include "core/threads.cuh"

template <int WARPS> struct Team {
  static_assert(WARPS == 1 || TEAMS == 1);
  static constexpr int THREADS = 32 * WARPS;

  static INLINE int in_block() { return TEAMS == 1 ? 0 : warp_index(); }
  static INLINE u32 index() { return blockIdx.x * TEAMS + in_block(); }
  static INLINE int thread() { return threadIdx.x % THREADS; }
  static INLINE int warp() { return WARPS == 1 ? 0 : warp_index(); }

  static INLINE void barrier() {
    if constexpr (WARPS == 1) __syncwarp();
    else __syncthreads();
  }

  template <class Shared> static INLINE Shared& shared() {
    static_assert(TEAMS * sizeof(Shared) == SHARED_BYTES, "the host must know the size");
    extern __shared__ __align__(128) u8 team_memory[];
    return reinterpret_cast<Shared*>(team_memory)[in_block()];
  }
};
