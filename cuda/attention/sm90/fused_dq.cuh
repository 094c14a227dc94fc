// How the blocks of the fused backward kernel add up dQ between them.
//
// A step's dQ comes in two parts, one from each consumer, which leaves it in shared memory for an adder warp of its
// own. Each part has float32 sums in the workspace, and a count of the blocks that are done with them. The block with
// the first keys stores its terms, and the others add theirs: in the order of their keys if ORDERED. The block with the
// last keys waits for all, and rounds the sums to dq. So no pass clears the sums, and none converts them.
#pragma once
#include "attention/common/store.cuh"
#include "attention/sm90/fused_schedule.cuh"
#include "attention/sm90/score_function.cuh"

// 64 queries by up to 64 columns, in the order of a warpgroup's registers.
struct alignas(128) DqPart {
  static constexpr int COLUMNS = STEP == 64 ? 64 : HEAD_DIM;
  float4 fours[COLUMNS / 8][128];

  static INLINE int first_query(int consumer) { return STEP == 64 ? 0 : 64 * consumer; }
  static INLINE int first_column(int consumer) { return STEP == 64 ? 64 * consumer : 0; }

  INLINE void store(const Fragment<COLUMNS>& terms) {
    UNROLL for (int n = 0; n < COLUMNS / 8; ++n) fours[n][threadIdx.x % 128] = terms.four(n);
  }
  INLINE Fragment<16> fragment(int row, int column) const {
    Fragment<16> sums;
    UNROLL for (int n = 0; n < 2; ++n) sums.set_four(n, fours[column / 8 + n][2 * row + lane_index()]);
    return sums;
  }
};

// The consumers' parts take the slots in turn. Each filling of two laps has barriers of its own, so that a barrier is
// always for the same consumer.
struct DqParts {
  Ring<2 * DQ_SLOTS>& ring;
  DqPart (&slots)[DQ_SLOTS];
  int consumer;

  INLINE DqPart& free_slot(u32 step) const {
    const auto before = cursor(filling(step) + DQ_SLOTS);
    ring.empty[before.stage()].wait(before.phase() ^ 1);
    return slots[filling(step) % DQ_SLOTS];
  }
  INLINE Barrier& full(u32 step) const { return ring.full[cursor(filling(step)).stage()]; }
  INLINE DqPart& take(u32 step) const {
    full(step).wait(cursor(filling(step)).phase());
    return slots[filling(step) % DQ_SLOTS];
  }
  INLINE void release(u32 step) const {
    __syncwarp();
    if (elected()) ring.empty[cursor(filling(step)).stage()].arrive();
  }

 private:
  INLINE u32 filling(u32 step) const { return CONSUMERS * step + consumer; }
  static INLINE Cursor<2 * DQ_SLOTS> cursor(u32 filling) { return {filling % (4 * DQ_SLOTS)}; }
};

// The rows of dq from a tile's first on, of which those past the length get zeros.
struct DqRows {
  i64 offset;
  int count, length;

  static INLINE DqRows of(const Params& p, const Sequence& sequence, int head, int i) {
    const auto rows = query_results(sequence, p.dq, head, i);
    return {rows.first - p.dq.data, rows.count, sequence.q_len - i};
  }
  INLINE Rows<Element> rows(const Params& p) const { return {p.dq.data + offset, p.dq.strides[2], count}; }

  // By one warp.
  INLINE void write(const Params& p, int consumer, const DqPart& part) const {
    const float factor = p.scale * ScoreFunction::weight_factor(p);
    NO_UNROLL for (int n = 0; n < 4 * DqPart::COLUMNS / 16; ++n) {
      const int row = n % 4 * 16, column = n / 4 * 16;
      const int i = DqPart::first_query(consumer) + row, d = DqPart::first_column(consumer) + column;
      const int rows_left = length - i - lane_row_offset();
      store_rows(rows(p).from_row(i).from_column(d), p.head_dim - d, part.fragment(row, column),
                 {rows_left > 0 ? factor : 0, rows_left > 8 ? factor : 0});
    }
  }
  INLINE void clear(const Params& p) const {
    const int column = lane_index() % 16 * 8;
    NO_UNROLL for (int row = lane_index() / 16; row < min(count, STEP); row += 2)
      if (column < p.head_dim) Vector<Element>{}.store(rows(p)[row] + column);
  }
};

// What the adders are to do with a step's dQ.
struct DqTurn {
  int tile, next_tile;  // in the workspace. The first is negative when nothing is left, the second at a walk's end
  int rank;             // among the blocks whose keys the tile's queries see
  bool is_last;
  DqRows dq;

  INLINE int blocks_to_wait_for() const { return ORDERED || is_last ? rank : min(rank, 1); }
};

struct DqSums {
  DQ_SUMS_FIELDS

  INLINE DqTurn turn_at(const Params& p, const Work& work, const FusedStep& step) const {
    const Sequence& sequence = work.sequence;
    auto tile_of = [&](const Step& step) {
      const int before = PACKED ? u32(sequence.q_start) / STEP + sequence.index : 0;
      return (sequence.batch() * p.heads + step.head) * tiles + before + step.first / STEP;
    };
    const KeySpan keys = visible_keys({p, sequence, step.head}, step.first, STEP);
    return {tile_of(step), step.is_last() ? -1 : tile_of(step.next()), work.first / OWN_TILE - keys.begin / OWN_TILE,
            work.first + OWN_TILE >= keys.end, DqRows::of(p, sequence, step.head, step.first)};
  }
};

// By a warp of the block with a head's first keys: zeros for the tiles of queries that no block visits.
INLINE void clear_unvisited_dq(const Params& p, const Work& work) {
  if constexpr (RAGGED || BOUND_LEFT || BOUND_RIGHT)
    NO_UNROLL for (int i = 0; i < work.sequence.q_rows; i += STEP)
      if (visible_keys({p, work.sequence, 0}, i, STEP).is_empty())
        NO_UNROLL for (int n = 0; n < p.group; ++n) DqRows::of(p, work.sequence, work.head * p.group + n, i).clear(p);
}

// The scheduler runs this many steps ahead of the adders, which is just ahead of the fetching.
constexpr int DQ_TURNS = AHEAD;

// A warp, of which the first lane does the copies.
struct DqAdder {
  const Params& p;
  const DqSums& sums;
  int consumer;
  Reader<DqTurn, DQ_TURNS> turns;
  DqParts parts;
  Barrier& landed;
  u32 phase = 0;

  INLINE void run() {
    int seen = 0, earlier = -1;
    for (u32 step = 0;; ++step) {
      const DqTurn& turn = turns.take();
      const int tile = turn.tile, next_tile = turn.next_tile;
      if (tile < 0) return;
      if (SYNC < 3) while (seen < turn.blocks_to_wait_for()) seen = acquire_count(tile);
      DqPart& part = parts.take(step);
      if (SYNC < 4 && lane_index() == 0) {
        if (SYNC < 2) bulk::fence();
        if (turn.rank == 0) bulk::start_storing(sums_of(tile), part);
        else bulk::start_adding(sums_of(tile), part);
      }
      seen = next_tile < 0 ? 0 : peek_at_count(next_tile);
      if (LAZY) bulk::finish<1>(), count(earlier);
      earlier = tile;
      if (turn.is_last) read_back(part, tile), turn.dq.write(p, consumer, part), fence_async_accesses();
      bulk::finish_reading();
      parts.release(step), turns.release();
      if (!LAZY || next_tile < 0) bulk::finish(), count(tile), earlier = -1;
      seen = from_first_lane(seen);
    }
  }

 private:
  INLINE DqPart* sums_of(int tile) const { return sums.parts + (tile * CONSUMERS + consumer); }
  INLINE int* count_of(int tile) const { return sums.counts + (tile * CONSUMERS + consumer); }

  INLINE int acquire_count(int tile) const {
    int count;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(count_of(tile)) : "memory");
    return from_first_lane(count);
  }
  // The fence in `count` makes an acquisition of it.
  INLINE int peek_at_count(int tile) const {
    int count;
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(count_of(tile)) : "memory");
    return count;
  }
  INLINE void count(int tile) const {
    if (lane_index() != 0) return;
    if (SYNC < 2) bulk::fence();
    if (SYNC < 1) asm volatile("fence.acq_rel.gpu;" ::: "memory");
    if (tile >= 0) asm volatile("red.relaxed.gpu.global.add.s32 [%0], 1;" ::"l"(count_of(tile)) : "memory");
  }

  INLINE void read_back(DqPart& part, int tile) {
    if (lane_index() == 0) bulk::finish(), bulk::load(part, sums_of(tile), landed);
    __syncwarp();
    landed.wait(phase);
    phase ^= 1;
  }
};
