// The roles in a Hopper block. Its first warpgroup gives its registers to the consumers and feeds them: one warp
// schedules, one fetches their own rows, and two fetch the other side's. Each waits on its own ring alone, so none
// holds up another.
#pragma once
#include "attention/hopper/schedule.cuh"
#include "core/tma.cuh"

constexpr int THREADS = 128 * (CONSUMERS + 1);

// The register file holds 512 for each thread of one warpgroup.
constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : 40, CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : 232;

// `Shared` has a `queue` and an `init` for its barriers. `fetch` gets the shared memory and 0, 1 or 2, `consume` the
// consumer's number. A kernel that needs nothing of the one before it (not DEPENDENT) moves onto SMs as that one leaves
// them. It waits for it only at its end, so that whatever comes next finds both done.
template <class Shared, bool DEPENDENT = true, class Fetch, class Consume>
INLINE void run_block(const Params& p, const Schedule& schedule, Fetch fetch, Consume consume) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the host must make room for Shared");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.init(), shared.queue.init(), publish_barriers();
  __syncthreads();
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

// A map's axes are (column, row, end, head, batch). For ragged sequences `row` and `end` both step by one token, and
// the map begins `tokens` rows before the array. Setting `end` to the sequence's end then puts that on the map's edge,
// so whatever follows a sequence is read as zeros, NaN or not.
template <bool KEYS> INLINE TileSource rows_of(const Params& p, const TensorMap& map, const Sequence& s, int head, int row) {
  const int tokens = KEYS ? p.kv_len : p.q_len, start = KEYS ? s.k_start : s.q_start, length = KEYS ? s.kv_len : s.q_len;
  return {map, {0, RAGGED ? tokens - length + row : row, RAGGED ? start + length : 0, head, s.batch()}};
}

INLINE TileSource own_rows(const Params& p, const TensorMap& map, const Work& work, int consumer) {
  return rows_of<OWNS_KEYS>(p, map, work.sequence, work.head, work.first + 64 * consumer);
}

INLINE TileSource step_rows(const Params& p, const TensorMap& map, const Steps& step) {
  return rows_of<!OWNS_KEYS>(p, map, step.work.sequence, OWNS_KEYS ? step.head : step.head / p.group, step.row);
}

// Each consumer has a ring of its own for its rows, as they finish with them at different times. A slot holds a tile
// from each of `maps`. With one slot the copy cannot start until it is wanted soon, so L2 is asked for it ahead.
template <class Slot, int STAGES, class... Maps>
INLINE void fetch_own_rows(const Params& p, const Work& work, Ring<STAGES> (&rings)[CONSUMERS], Slot (&slots)[CONSUMERS][STAGES],
                           Cursor<STAGES>& next, const Maps&... maps) {
  if (work.idle()) return;
  if constexpr (STAGES == 1) UNROLL for (int c = 0; c < CONSUMERS; ++c) Slot::prefetch(own_rows(p, maps, work, c)...);
  UNROLL for (int c = 0; c < CONSUMERS; ++c)
    Writer<Slot, STAGES>{rings[c], slots[c], next}.fill([&](Slot& slot, Barrier& full) { slot.load(full, own_rows(p, maps, work, c)...); });
  next.advance();
}

// All that a warp does which fetches one array of the other side.
template <class Tile, int STAGES>
INLINE void fetch_steps(const Params& p, const TensorMap& map, WorkQueue& queue, Ring<STAGES>& ring, Tile (&slots)[STAGES]) {
  prefetch_map(map);
  Writer<Tile, STAGES> writer{ring, slots};
  queue.for_each(p, [&](const Work& work) {
    for_each_step(p, work, [&](const Steps& step) {
      writer.fill([&](Tile& tile, Barrier& full) { tile.load(full, step_rows(p, map, step)); });
    });
  });
}
