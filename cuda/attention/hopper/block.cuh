// The roles in a Hopper block. Its first warpgroup gives its registers to the consumers and feeds them: one warp
// schedules, one fetches their own rows, and two fetch the other side's. Each waits on its own ring alone, so none
// holds up another.
#pragma once
#include "attention/hopper/schedule.cuh"
#include "core/cluster.cuh"
#include "core/tma.cuh"

constexpr int THREADS = 128 * (CONSUMERS + 1);

// The register file holds 512 for each thread of one warpgroup.
constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : 40, CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : 232;

// `Shared` has a `queue` and an `init` for its barriers. `fetch` gets the shared memory and 0, 1 or 2, `consume` the
// consumer's number. A kernel that needs nothing of the one before it (not DEPENDENT) moves onto SMs as that one leaves
// them. It waits for it only at its end, so that whatever comes next finds both done.
template <class Shared, bool DEPENDENT = true, bool IN_CLUSTER = false, class Fetch, class Consume>
INLINE void run_block(const Params& p, const Schedule& schedule, Fetch fetch, Consume consume) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the host must make room for Shared");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.init(), shared.queue.init(), publish_barriers();
  __syncthreads();
  if constexpr (IN_CLUSTER) open_to_cluster();
  if constexpr (DEPENDENT) wait_for_earlier_grid();
  else __threadfence();  // for what earlier grids wrote, which the one before has waited for
  let_next_grid_start();

  if (warp < 4) {
    if constexpr (CONSUMERS > 1) shrink_registers<PRODUCER_REGISTERS>();
    if (warp > 0) return fetch(shared, warp - 1);
    shared.queue.run_scheduler(p, schedule);
    if constexpr (!DEPENDENT) wait_for_earlier_grid();
  } else {
    if constexpr (CONSUMERS > 1) grow_registers<CONSUMER_REGISTERS>();
    consume(shared, warp / 4 - 1);
  }
}

template <bool KEYS>
INLINE TileSource rows_of(const TensorMap& map, const Sequence& sequence, int head, int row) {
  return {map, 0, (KEYS ? sequence.k_start : sequence.q_start) + row, head, sequence.batch()};
}

// Own rows past the sequence's end may hold anything: they reach only their own results, which are not kept.
INLINE TileSource own_rows(const TensorMap& map, const Work& work, int consumer) {
  return rows_of<OWNS_KEYS>(map, work.sequence, work.head, work.first + 64 * consumer);
}

// A ring for the other side's rows.
template <int STAGES> struct StepRing : Ring<STAGES> {
  Barrier landed;  // for the fetching warp alone

  INLINE void init(int writers) { Ring<STAGES>::init(writers, CONSUMER_WARPS), landed.init(1); }
};

// The other side's rows are summed over, and a weight of 0 does not cancel a NaN. So those past the sequence's end must
// be zeros. The copy engine sees to that at the array's end; elsewhere the tile is cleared before it is handed over.
// (Moving the map's edge onto the sequence's end would need a base outside the array, which the copy engine faults on.)
struct StepLoader {
  const Params& p;
  const TensorMap& map;
  Barrier& landed;
  u32 phase = 0;

  template <class Tile> INLINE void load(Tile& tile, Barrier& full, const Steps& step) {
    const Sequence& sequence = step.work.sequence;
    const TileSource source = rows_of<!OWNS_KEYS>(map, sequence, OWNS_KEYS ? step.head : step.head / p.group, step.row);
    const int rows = (OWNS_KEYS ? sequence.q_len : sequence.kv_len) - step.row;
    if (!RAGGED || rows >= STEP) return tile.load(full, source);
    tile.load(landed, source);
    landed.wait(phase);
    phase ^= 1;
    tile.clear_from(rows);
    fence_async_accesses();
    __syncwarp();
    if (elected()) full.arrive();
  }
};

// Each consumer has a ring of its own for its rows, as they finish with them at different times. A slot holds a tile
// from each of `maps`. With one slot the copy cannot start until it is wanted soon, so L2 is asked for it ahead.
template <class Slot, int STAGES, class... Maps>
INLINE void fetch_own_rows(const Work& work, Ring<STAGES> (&rings)[CONSUMERS], Slot (&slots)[CONSUMERS][STAGES],
                           Cursor<STAGES>& next, const Maps&... maps) {
  if (work.idle()) return;
  if constexpr (STAGES == 1) UNROLL for (int c = 0; c < CONSUMERS; ++c) Slot::prefetch(own_rows(maps, work, c)...);
  UNROLL for (int c = 0; c < CONSUMERS; ++c)
    Writer<Slot, STAGES>{rings[c], slots[c], next}.fill(
        [&](Slot& slot, Barrier& full) { slot.load(full, own_rows(maps, work, c)...); });
  next.advance();
}

// All that a warp does which fetches one array of the other side.
template <class Tile, int STAGES>
INLINE void fetch_steps(const Params& p, const TensorMap& map, WorkQueue& queue, StepRing<STAGES>& ring,
                        Tile (&slots)[STAGES]) {
  prefetch_map(map);
  Writer<Tile, STAGES> writer{ring, slots};
  StepLoader loader{p, map, ring.landed};
  queue.for_each(p, [&](const Work& work) {
    for_each_step(p, work, [&](const Steps& step) {
      writer.fill([&](Tile& tile, Barrier& full) { loader.load(tile, full, step); });
    });
  });
}
