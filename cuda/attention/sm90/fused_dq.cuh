// How the blocks of the fused backward kernel add up dQ between them.
//
// A step's dQ comes in two parts, one from each consumer, which leaves it in shared memory for an adder warp of its
// own. Each part has float32 sums in the workspace, and a count of the blocks that are done with them. The block with
// the first keys stores its terms, so no pass clears the sums. The others add theirs: in the order of their keys if
// ORDERED.
#pragma once
#include "attention/common/store.cuh"
#include "attention/sm90/fused_schedule.cuh"
#include "attention/sm90/score_function.cuh"

static_assert(CONSUMERS == 2 && STEP * HEAD_DIM == 2 * 64 * 64, "a step's dQ must be two squares");

// 64 queries by 64 columns, in the order of a warpgroup's registers.
struct alignas(128) DqPart {
  float4 fours[8][128];

  static INLINE int first_query(int consumer) { return 64 * consumer % STEP; }
  static INLINE int first_column(int consumer) { return 64 * consumer % HEAD_DIM; }

  INLINE void store(const Fragment<64>& terms) {
    UNROLL for (int n = 0; n < 8; ++n) fours[n][threadIdx.x % 128] = terms.four(n);
  }
  INLINE void load(Fragment<64>& sums) const {
    UNROLL for (int n = 0; n < 8; ++n) sums.set_four(n, fours[n][threadIdx.x % 128]);
  }
};

// One consumer's use of the slots in shared memory, which the parts of both take in turn. There are barriers for two
// laps, so that each is always for the same consumer.
struct DqSlots {
  static constexpr int COUNT = STEP == 64 ? 3 : 2;  // as there is room for
  Ring<2 * COUNT>& ring;
  DqPart (&slots)[COUNT];
  int consumer;

  INLINE DqPart& when_free(u32 step) const {
    const auto lap_before = cursor(filling(step) + COUNT);
    ring.empty[lap_before.stage()].wait(lap_before.phase() ^ 1);
    return slots[filling(step) % COUNT];
  }
  INLINE Barrier& full(u32 step) const { return ring.full[cursor(filling(step)).stage()]; }
  INLINE const DqPart& take(u32 step) const {
    full(step).wait(cursor(filling(step)).phase());
    return slots[filling(step) % COUNT];
  }
  INLINE void release(u32 step) const {
    __syncwarp();
    if (elected()) ring.empty[cursor(filling(step)).stage()].arrive();
  }

 private:
  INLINE u32 filling(u32 step) const { return CONSUMERS * step + consumer; }
  static INLINE Cursor<2 * COUNT> cursor(u32 filling) { return {filling % (4 * COUNT)}; }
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

INLINE int acquired(const int* count) {
  int seen;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
  return seen;
}

// A warp, of which the first lane does the copies and the counting.
struct DqAdder {
  const DqSums& sums;
  Reader<DqTurn, DQ_TURNS> turns;
  DqSlots slots;

  INLINE void run() {
    int done = 0;  // the step's count, as last seen
    for (u32 step = 0;; ++step) {
      const DqTurn turn = turns.take();
      if (turn.tile < 0) return;
      while (done < turn.blocks_to_wait_for()) done = from_first_lane(acquired(count(turn.tile)));
      const DqPart& part = slots.take(step);
      if (lane_index() == 0) {
        bulk::fence();
        if (turn.rank == 0) bulk::start_storing(sums.part(turn.tile, slots.consumer), part);
        else bulk::start_adding(sums.part(turn.tile, slots.consumer), part);
      }
      done = turn.next_tile < 0 ? 0 : peek_at_count(turn.next_tile);
      bulk::finish();
      slots.release(step), turns.release();
      if (lane_index() == 0) add_to_count(turn.tile);
      done = from_first_lane(done);
    }
  }

 private:
  INLINE int* count(int tile) const { return sums.count(tile, slots.consumer); }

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
    if constexpr (FOLLOWS_COUNTS)
      while (acquired(sums.count(tile, consumer)) <= (keys.end - 1) / OWN_TILE - keys.begin / OWN_TILE) __nanosleep(500);
    sums.part(tile, consumer)->load(dq);
  }
  const float factor = p.scale * ScoreFunction::weight_factor(p);
  const int rows_left = sequence.q_len - i - lane_row_offset();
  store_rows<16>(query_results(sequence, p.dq, block.head, i).from_column(column), p.head_dim - column, dq,
                 {rows_left > 0 ? factor : 0, rows_left > 8 ? factor : 0});
  if (FOLLOWS_COUNTS && blockIdx.x == gridDim.x - 1) wait_for_earlier_grid();  // this grid must not end before it
}
