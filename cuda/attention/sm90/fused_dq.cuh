// How the blocks of the fused backward kernel add up dQ between them.
//
// A step's dQ comes in two parts, one from each consumer, which leaves it in shared memory for an adder warp of its
// own. Each part has float32 sums in the workspace, and a count of the blocks that are done with them. The first
// block stores its terms, so no pass clears the sums. The others add theirs: if ORDERED, in the order in which their
// keys went out.
#pragma once
#include "attention/common/store.cuh"
#include "attention/sm90/fused_schedule.cuh"
#include "attention/sm90/score_function.cuh"

static_assert(CONSUMERS == 2 && STEP * HEAD_DIM == 2 * 64 * 64, "a step's dQ must be two squares");

// 64 queries by 64 columns.
struct alignas(128) DqPart : StoredFragments<64> {
  static INLINE int first_query(int consumer) { return 64 * consumer % STEP; }
  static INLINE int first_column(int consumer) { return 64 * consumer % HEAD_DIM; }
};

// In a ring whose length is no power of two. Unlike `Cursor` it needs no division, for which a consumer has no time.
template <int STAGES> struct Place {
  u32 stage = 0, phase = 0;

  INLINE void advance(int by) {
    const bool wraps = stage >= STAGES - by;
    stage += wraps ? by - STAGES : by, phase ^= wraps;
  }
};

// One consumer's use of the slots in shared memory, which the parts of both take in turn. There are barriers for two
// laps, so that each is always for the same consumer.
struct DqSlots {
  static constexpr int COUNT = STEP == 64 ? 3 : 2;  // as there is room for
  Ring<2 * COUNT>& ring;
  DqPart (&slots)[COUNT];
  Place<2 * COUNT> place;

  INLINE DqPart& when_free() const {
    auto lap_before = place;
    lap_before.advance(COUNT);
    ring.empty[lap_before.stage].wait(lap_before.phase ^ 1);
    return slots[min(place.stage, lap_before.stage)];
  }
  INLINE Barrier& full() const { return ring.full[place.stage]; }
  INLINE const DqPart& take() const {
    full().wait(place.phase);
    return slots[place.stage % COUNT];
  }
  INLINE void release() const { ring.empty[place.stage].arrive_as_warp(); }
  INLINE void advance() { place.advance(CONSUMERS); }
};

// What the scheduler tells the adders about a step.
struct DqTurn {
  int tile, next_tile;  // in the workspace. The first is negative when nothing is left, the second at a walk's end
  int rank;             // among the blocks whose keys the tile's queries see

  INLINE int blocks_to_wait_for() const { return ORDERED ? rank : min(rank, 1); }
};

// The scheduler runs so many steps ahead of the adders, which is just ahead of the fetching.
constexpr int DQ_TURNS = 6;

struct DqSums {
  DQ_SUMS_FIELDS

  INLINE int tile_of(const Params& p, const Sequence& sequence, int head, u32 i) const {
    const int before = PACKED ? u32(sequence.q_start) / STEP + sequence.index : 0;
    return (sequence.batch() * p.heads + head) * tiles + before + i / STEP;
  }
  INLINE DqPart* part(int tile, int consumer) const { return parts + (tile * CONSUMERS + consumer); }
  INLINE int* count(int tile, int consumer) const { return counts + (tile * CONSUMERS + consumer); }

  INLINE DqTurn turn_at(const Params& p, const Work& work, const FusedStep& step) const {
    auto tile = [&](const Step& at) { return tile_of(p, work.sequence, at.head, at.first); };
    const KeySpan keys = visible_keys({p, work.sequence, step.head}, step.first, STEP);
    const int own = work.first / OWN_TILE;
    const int rank = has_last_keys_first(work) ? (keys.end - 1) / OWN_TILE - own : own - keys.begin / OWN_TILE;
    return {tile(step), step.is_last() ? -1 : tile(step.next()), rank};
  }
};

// A warp, of which the first lane does the copies and the counting.
struct DqAdder {
  const DqSums& sums;
  Reader<DqTurn, DQ_TURNS> turns;
  DqSlots slots;
  int consumer;

  INLINE void run() {
    int done = 0;  // the step's count, as last seen
    for (;; slots.advance()) {
      const DqTurn turn = turns.take();
      if (turn.tile < 0) return;
      while (done < turn.blocks_to_wait_for()) done = from_first_lane(acquired(count(turn.tile)));
      const DqPart& part = slots.take();
      if (lane_index() == 0) {
        bulk::fence();
        if (turn.rank == 0) bulk::start_storing(sums.part(turn.tile, consumer), part);
        else bulk::start_adding(sums.part(turn.tile, consumer), part);
      }
      done = turn.next_tile < 0 ? 0 : peek_at_count(turn.next_tile);
      bulk::finish();
      slots.release(), turns.release();
      if (lane_index() == 0) add_to_count(turn.tile);
      done = from_first_lane(done);
    }
  }

 private:
  INLINE int* count(int tile) const { return sums.count(tile, consumer); }

  // This runs beside a copy. The fence in `add_to_count` then acquires what it saw.
  INLINE int peek_at_count(int tile) const {
    int seen;
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(count(tile)) : "memory");
    return seen;
  }

  INLINE void add_to_count(int tile) const {
    bulk::fence();
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
    asm volatile("red.relaxed.gpu.global.add.s32 [%0], 1;" ::"l"(count(tile)) : "memory");
  }
};

// Then `round_dq` takes the SMs that the last walks leave idle. Bad sums of packed lengths may leave a count short.
constexpr bool FOLLOWS_COUNTS = !PACKED;

// dq from its sums, or zeros where no block has been. A block takes the queries of one step, and a warpgroup one part.
// An adder that did this for the last keys would need three steps' time for each, and the kernel would end on those.
KERNEL __launch_bounds__(128 * CONSUMERS) round_dq(const __grid_constant__ Params p, BlockOrder order, DqSums sums) {
  if constexpr (!FOLLOWS_COUNTS) wait_for_earlier_grid();
  let_next_grid_start();
  const Block block = query_block<STEP>(p, order, blockIdx.x);
  const Sequence& sequence = block.sequence;
  const int consumer = threadIdx.x / 128, column = DqPart::first_column(consumer);
  const int i = block.first + DqPart::first_query(consumer) + warp_row(0);
  const KeySpan keys = visible_keys({p, sequence, block.head}, block.first, STEP);
  Fragment<64> dq = {};
  if (!keys.is_empty()) {
    const int tile = sums.tile_of(p, sequence, block.head, block.first);
    const int blocks = (keys.end - 1) / OWN_TILE - keys.begin / OWN_TILE + 1;
    if constexpr (FOLLOWS_COUNTS)
      while (acquired(sums.count(tile, consumer)) < blocks) __nanosleep(500);
    sums.part(tile, consumer)->load(dq);
  }
  const float factor = p.scale * ScoreFunction::weight_factor(p);
  const int rows_left = sequence.q_len - i - lane_row_offset();
  store_rows<16>(query_results(sequence, p.dq, block.head, i).from_column(column), p.head_dim - column, dq,
                 {rows_left > 0 ? factor : 0, rows_left > 8 ? factor : 0});
  if (FOLLOWS_COUNTS && blockIdx.x == gridDim.x - 1) wait_for_earlier_grid();  // this grid must not end before it
}
