// Thread-block clusters (Hopper and later): blocks that run at the same time and reach each other's shared memory.
#pragma once
#include "core/ring.cuh"

// Where a variable in this block's shared memory is in another block.
INLINE u32 in_block(int rank, const void* variable) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(variable)), "r"(rank));
  return remote;
}

// Once in a kernel, each of BLOCKS blocks hands EACH values to all. Values are pushed, so no block has to outlive a
// reader, and counted by the receiver's barrier, which spares the fence that a barrier over the cluster would need.
template <class T, int BLOCKS, int EACH> struct Exchange {
  T values[BLOCKS * EACH];
  Barrier arrived;

  // By all threads, as early as they can.
  INLINE void open() {
    if (threadIdx.x == 0) arrived.init(1), arrived.arrive_expecting(sizeof values), publish_barriers();
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }

  // By all threads. Thread t holds value t % EACH.
  INLINE void complete(T own) {
    struct Words { u64 at[sizeof(T) / 8]; };
    const Words words = __builtin_bit_cast(Words, own);
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    for (int i = threadIdx.x; i < BLOCKS * EACH; i += blockDim.x) {
      const u32 slot = in_block(i / EACH, values + blockIdx.x % BLOCKS * EACH + i % EACH);
      UNROLL for (int w = 0; w < sizeof(T) / 8; ++w)
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                     ::"r"(slot + 8 * w), "l"(words.at[w]), "r"(in_block(i / EACH, &arrived)) : "memory");
    }
    arrived.wait(0);
  }
};
