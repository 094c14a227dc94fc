// Thread-block clusters (Hopper and later): blocks that run at the same time and reach each other's shared memory.
//
// Values are pushed, so no block has to outlive a reader, and counted by the receiver's barrier, which spares the fence
// that a barrier over the cluster would need. That one only says that the receivers' barriers are ready.
#pragma once
#include "core/ring.cuh"

// By all threads of a block, once its barriers are published, and as early as they can.
INLINE void open_to_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }

// By a whole warp, before it sends anything.
INLINE void wait_for_open_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Where a variable in this block's shared memory is in another block.
INLINE u32 in_block(int rank, const void* variable) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(variable)), "r"(rank));
  return remote;
}

// Sets block `rank`'s `slot`, and tells its barrier of the bytes.
template <class T> INLINE void send(int rank, T& slot, T value, Barrier& arrived) {
  struct Words { u64 at[sizeof(T) / 8]; };
  const Words words = __builtin_bit_cast(Words, value);
  const u32 to = in_block(rank, &slot), barrier = in_block(rank, &arrived);
#define SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
  if constexpr (sizeof(T) == 16 && alignof(T) == 16)
    asm volatile(SEND ".v2.b64 [%0], {%1, %2}, [%3];" ::"r"(to), "l"(words.at[0]), "l"(words.at[1]), "r"(barrier)
                 : "memory");
  else
    UNROLL for (int w = 0; w < sizeof(T) / 8; ++w)
      asm volatile(SEND ".b64 [%0], %1, [%2];" ::"r"(to + 8 * w), "l"(words.at[w]), "r"(barrier) : "memory");
#undef SEND
}

// Once in a kernel, each of BLOCKS blocks hands EACH values to all.
template <class T, int BLOCKS, int EACH> struct Exchange {
  T values[BLOCKS * EACH];
  Barrier arrived;

  // By all threads, as early as they can.
  INLINE void open() {
    if (threadIdx.x == 0) arrived.init(1), arrived.arrive_expecting(sizeof values), publish_barriers();
    __syncwarp();
    open_to_cluster();
  }

  // By all threads. Thread t holds value t % EACH.
  INLINE void complete(T own) {
    wait_for_open_cluster();
    for (int i = threadIdx.x; i < BLOCKS * EACH; i += blockDim.x)
      send(i / EACH, values[blockIdx.x % BLOCKS * EACH + i % EACH], own, arrived);
    arrived.wait(0);
  }
};
