// The tile scheduler of the Hopper kernels. They are persistent: a block stays on its SM and takes one piece of work
// after another. That is a tile of queries, which then walks keys, or (OWNS_KEYS) a tile of keys, which walks queries.
// Each of the block's CONSUMERS warpgroups owns 64 rows of the tile, and meets the other side STEP rows at a time.
#pragma once
#include "attention/common/tile_walk.cuh"
#include "attention/common/transposed_walk.cuh"
#include "core/divisor.cuh"
#include "core/ring.cuh"

#ifdef CONSUMERS_SHARE_ROWS
constexpr int OWN_TILE = 64;
#else
constexpr int OWN_TILE = 64 * CONSUMERS;
#endif
constexpr int CONSUMER_WARPS = 4 * CONSUMERS, FETCHING_WARPS = 3;

// Steps start on a multiple of this: a tile of the bias on a 16-byte boundary, a part of a page within it, and f16x2
// where its descale changes.
constexpr int STEP_ALIGNMENT = PAGED ? PAGE_ROWS : sizeof(Element) == 2 ? 8 : STEP;

constexpr int MOST_LONG_WORKS = 1024;

struct Schedule {
  SCHEDULE_FIELDS

  INLINE u32 count_one(const Params& p) const {
    return from_first_lane(lane_index() == 0 ? atomicAdd(p.tile_counters + counter, 1) : 0);
  }
};

template <class Walk> struct WorkOn {
  Sequence sequence;
  int head;        // a KV head if OWNS_KEYS; negative when nothing is left
  int first, end;  // own rows
  int split;
  Walk walk;
};
using WalkOverQueries = Choose<SPLIT_KV && !SPARSE, TransposedSplit<STEP>, TransposedTileWalk<STEP>>;
using Work = WorkOn<Choose<OWNS_KEYS, WalkOverQueries, TileWalk<STEP>>>;
using Step = decltype(Work::walk.begin());

// The query head that a step is for.
INLINE int head_of(const Work& work, const KeyTile<STEP>&) { return work.head; }
INLINE int head_of(const Work&, const QueryTile<STEP>& tile) { return tile.head; }

INLINE void find_walk(const Params& p, const Schedule& schedule, WorkOn<TileWalk<STEP>>& work) {
  work.walk = TileWalk<STEP>::of<STEP_ALIGNMENT>({p, work.sequence, work.head}, work.first, work.end - work.first);
  if (SPLIT_KV && !work.walk.is_empty())
    work.walk = work.walk.splits(work.split, work.split + 1, schedule.splits.value);
}
INLINE void find_walk(const Params& p, const Schedule&, WorkOn<TransposedIntervalWalk<STEP>>& work) {
  work.walk = TransposedIntervalWalk<STEP>::of<STEP_ALIGNMENT>(p, work.sequence, work.head, work.first, OWN_TILE);
}
INLINE void find_walk(const Params& p, const Schedule& schedule, WorkOn<SparseQueryTile<STEP>>& work) {
  work.walk = SparseQueryTile<STEP>::of<STEP_ALIGNMENT>(p, work.sequence, work.head, work.first, OWN_TILE, work.split,
                                                        SPLIT_KV ? schedule.splits.value : 1);
}
INLINE void find_walk(const Params& p, const Schedule& schedule, WorkOn<TransposedSplit<STEP>>& work) {
  const auto whole =
      TransposedIntervalWalk<STEP>::of<STEP_ALIGNMENT>(p, work.sequence, work.head, work.first, OWN_TILE);
  work.walk = TransposedSplit<STEP>::of(p, whole, work.split, schedule.splits.value);
}

// `head` counts through the whole batch.
struct TileOfHead {
  u32 head;
  int tile;

  // Work is numbered head by head, so that few heads are in L2 at a time and long and short tiles run side by side.
  // Only at the end does the order decide how evenly the blocks finish.
  static INLINE TileOfHead of_work(const Schedule& schedule, u32 index) {
    const u32 number = SPLIT_KV ? schedule.splits.quotient(index) : index;
    const u32 early = schedule.early_heads * schedule.tiles.value;
    const u32 head = number < early ? schedule.tiles.quotient(number)
                                    : schedule.early_heads + schedule.tail_heads.remainder(number - early);
    const u32 rank = number < early ? schedule.tiles.remainder(number) : schedule.tail_heads.quotient(number - early);
    return {head, int(OWNS_KEYS ? rank : schedule.tiles.value - 1 - rank)};  // causal work is longest there
  }

  // The cells of a sparse mask that it visits, roughly.
  INLINE int cells(const Params& p, const Schedule& schedule) const {
    const BlockMask& mask = *p.block_mask;
    const int query_head = schedule.heads.remainder(head) * (OWNS_KEYS ? p.group : 1);
    const int rows = OWNS_KEYS ? mask.key_cells : mask.query_cells;
    const int* counts = (OWNS_KEYS ? mask.visits_by_keys : mask.visits) +
                        mask.head_for(schedule.heads.quotient(head), query_head) * rows;
    int most = 0;
    UNROLL for (int c = 0; c < CONSUMERS; ++c) most = max(most, counts[min(tile * CONSUMERS + c, rows - 1)]);
    return most;
  }
};

// A sparse mask's longest tiles can lie anywhere, as those of global tokens do. One that started late would keep all
// other SMs waiting, so a pass lists them, and they go out before the rest.
struct LongWorks {
  int count, least_cells;
  u32 indices[MOST_LONG_WORKS];
};

KERNEL __launch_bounds__(1024)
    list_long_works(const __grid_constant__ Params p, const __grid_constant__ Schedule schedule) {
  if constexpr (SPARSE) {
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    wait_for_earlier_grid();
    let_next_grid_start();
    auto cells_of = [&](u32 index) { return TileOfHead::of_work(schedule, index).cells(p, schedule); };
    i64 total = 0;
    _Pragma("unroll 4") for (u32 index = threadIdx.x; index < schedule.works; index += 1024) total += cells_of(index);
    total = reduce_block<1024>(total, Sum());
    const int least = 1 + max(total / MOST_LONG_WORKS, 5 * total / 2 / schedule.works);  // no causal tile is so long
    _Pragma("unroll 4") for (u32 index = threadIdx.x; index < schedule.works; index += 1024)
      if (cells_of(index) >= least) schedule.long_works->indices[atomicAdd(&count, 1)] = index;
    __syncthreads();
    if (threadIdx.x == 0) schedule.long_works->count = count, schedule.long_works->least_cells = least;
  }
}

// Of the block's work in that round. Past the last work there is none.
INLINE u32 index_for(const Params& p, const Schedule& schedule, u32 round) {
  if (!p.tile_counters) return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  if (!SPARSE || !schedule.long_works) return schedule.count_one(p);
  const LongWorks& listed = *schedule.long_works;
  while (true) {
    const u32 number = schedule.count_one(p), index = number - listed.count;
    if (number < listed.count) return listed.indices[number];
    if (index >= schedule.works || TileOfHead::of_work(schedule, index).cells(p, schedule) < listed.least_cells)
      return index;
  }
}

INLINE Work work_of(const Params& p, const Schedule& schedule, u32 index) {
  const auto [head, tile] = TileOfHead::of_work(schedule, index);
  TilePlace place{int(schedule.heads.quotient(head)), tile * OWN_TILE};
  if constexpr (PACKED)
    place = locate_tile<OWN_TILE>(p, OWNS_KEYS ? p.cu_seqlens_k : p.cu_seqlens_q, OWNS_KEYS ? p.kv_len : p.q_len, tile);
  Work work{Sequence::of(p, place.sequence), int(schedule.heads.remainder(head)), place.first};
  const int rows = OWNS_KEYS ? work.sequence.kv_rows : work.sequence.q_rows;
  // Where the last queries see the most keys, it is the first tile that is left short, unless that would move the
  // tiles off a mask's blocks.
  constexpr bool SHORT_FIRST = !OWNS_KEYS && BOUND_RIGHT && !WALKS_HAVE_HOLES;
  const int spare = SHORT_FIRST && work.first < rows ? (ceil_div(rows, OWN_TILE) * OWN_TILE - rows) / 64 * 64 : 0;
  work.end = min(work.first - spare + OWN_TILE, rows);
  work.first = max(work.first - spare, 0);
  if constexpr (SPLIT_KV) work.split = schedule.splits.remainder(index);
  find_walk(p, schedule, work);
  return work;
}

// Word by word, so that the compiler knows all of it to be the same across the warp.
template <class T> INLINE T from_first_lane_whole(const T& x) {
  struct Words { int at[sizeof(T) / 4]; } words = __builtin_bit_cast(Words, x);
  UNROLL for (int w = 0; w < sizeof(T) / 4; ++w) words.at[w] = from_first_lane(words.at[w]);
  return __builtin_bit_cast(T, words);
}

// For a producer warp: every step of a piece of work.
template <class Do> INLINE void for_each_step(const Work& work, Do body) {
  if (work.walk.is_empty()) return;
  NO_UNROLL for (const Step step : work.walk) body(step);
}

// When a kernel starts, all blocks ask for memory at once, and what one of them needs first may arrive last. So the
// leader goes on only when its first tile has landed, and a warp whose tiles are needed later starts only then.
enum StepsOrder { LEADING, BESIDE_LEADER, AFTER_LEADER };

// A block takes its next work only when the warp that fetches furthest ahead, the leader, comes to its last step. Taken
// sooner, work would go to the blocks that start first and not to those that finish first, and they would end unevenly.
struct WorkQueue {
  Ring<1> ring;
  Barrier wanted, started;
  Work slots[1];

  INLINE void init() { ring.init(1, CONSUMER_WARPS + FETCHING_WARPS), wanted.init(1), started.init(1); }

  INLINE void run_scheduler(const Params& p, const Schedule& schedule) {
    Writer<Work, 1> writer{ring, slots};
    for (u32 round = 0;; ++round) {
      const u32 index = index_for(p, schedule, round);
      const bool exists = index < schedule.works;
      writer.put(exists ? work_of(p, schedule, index) : Work{.head = -1});
      if (!exists) return;
      wanted.wait(round % 2);
    }
  }

  // Every other warp goes through all of the block's work. Knowing that it is a SINGLE piece saves registers.
  template <bool SINGLE = false, class Do> INLINE void for_each(const Params& p, Do body) {
    Reader<Work, 1> reader{ring, slots};
    while (true) {
      Work work = from_first_lane_whole(reader.take());
      // What follows from the kernel's arguments needs no registers.
      if constexpr (!RAGGED && !OFFSET) work.sequence = Sequence::of(p, work.sequence.index);
      (OWNS_KEYS ? work.sequence.kv_rows : work.sequence.q_rows) = work.end;  // nothing past the tile is written
      reader.release();
      if (work.head < 0) return;
      body(work);
      __syncwarp();  // or ptxas takes the warp for divergent from here on, and branches at each shuffle
      if (SINGLE) return;
    }
  }

  // For a warp that fetches steps: `body(work, step)` for all of the block's. `landed` tells of its first tile.
  template <StepsOrder ORDER, class Do> INLINE void for_all_steps(const Params& p, Barrier& landed, Do body) {
    constexpr bool LEADS = ORDER == LEADING;
    auto want_more_if = [&](bool is_time) {
      if (LEADS && is_time && elected()) wanted.arrive();
    };
    bool is_first = true;
    for_each(p, [&](const Work& work) {
      want_more_if(work.walk.is_empty());
      for_each_step(work, [&](const Step& step) {
        if (ORDER == AFTER_LEADER && is_first) started.wait(0);
        want_more_if(step.is_last() && !is_first);
        body(work, step);
        if (LEADS && is_first) landed.wait(0), started.arrive_as_warp(), want_more_if(step.is_last());
        is_first = false;
      });
    });
  }
};
