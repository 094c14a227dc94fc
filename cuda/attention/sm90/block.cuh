// The roles in a Hopper block. Its first warpgroup, the producer, gives its registers to the consumers and feeds them:
// one warp schedules, one fetches their own rows, and two fetch the other side's. Each waits on its own ring alone, so
// none holds up another.
#pragma once
#include "attention/sm90/schedule.cuh"
#include "core/cluster.cuh"

constexpr int THREADS = 128 * (CONSUMERS + 1);

// The register file holds 512 for each thread of one warpgroup, and a block starts with equal shares, in eights.
constexpr int PRODUCER_REGISTERS = CONSUMERS > 2 ? 32 : 40;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 4 ? 112 : CONSUMERS == 3 ? 160 : 232;

// Each is given the shared memory: `init` for the barriers, `produce` with its warp's number, and `consume` with the
// consumer's. A kernel that needs nothing of the one before it (not DEPENDENT) moves onto SMs as that one leaves them.
template <class Shared, bool DEPENDENT = true, bool IN_CLUSTER = false, class Init, class Produce, class Consume>
INLINE void run_roles(Init init, Produce produce, Consume consume) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the host must make room for Shared");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const int warp = warp_index();
  if (threadIdx.x == 0) init(shared), publish_barriers();
  __syncthreads();
  if constexpr (IN_CLUSTER) open_to_cluster();
  if constexpr (DEPENDENT) wait_for_earlier_grid();
  else __threadfence();  // for what earlier grids wrote, which the one before has waited for
  let_next_grid_start();

  if (warp < 4) {
    if constexpr (CONSUMERS > 1) shrink_registers<PRODUCER_REGISTERS>();
    produce(shared, warp);
  } else {
    if constexpr (CONSUMERS > 1) grow_registers<CONSUMER_REGISTERS>();
    consume(shared, warp / 4 - 1);
  }
}

// The same with the usual scheduler, for a `Shared` that has a `queue` and an `init`. `fetch` gets 0, 1 or 2. A kernel
// that is not DEPENDENT waits for the one before it at its end, so that whatever comes next finds both done.
template <class Shared, bool DEPENDENT = true, bool IN_CLUSTER = false, class Fetch, class Consume>
INLINE void run_block(const Params& p, const Schedule& schedule, Fetch fetch, Consume consume) {
  auto produce = [&](Shared& shared, int warp) {
    if (warp > 0) return fetch(shared, warp - 1);
    shared.queue.run_scheduler(p, schedule);
    if constexpr (!DEPENDENT) wait_for_earlier_grid();
  };
  auto init = [](Shared& shared) { shared.init(), shared.queue.init(); };
  run_roles<Shared, DEPENDENT, IN_CLUSTER>(init, produce, consume);
}

// Of a consumer's warp, within the block's tile.
INLINE int warp_row(int consumer) { return 64 * consumer + threadIdx.x / 32 % 4 * 16; }
