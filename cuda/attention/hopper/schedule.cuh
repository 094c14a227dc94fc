// How the Hopper kernels divide their work. A block stays on its SM and takes one tile after another: a tile of
// queries, which then meets keys, or (OWNS_KEYS) a tile of keys, which meets queries. Each of its CONSUMERS warpgroups
// owns 64 rows of the tile, and meets the other side STEP rows at a time.
#pragma once
#include "attention/options.cuh"
#include "core/divisor.cuh"
#include "core/ring.cuh"

constexpr int OWN_TILE = 64 * CONSUMERS, CONSUMER_WARPS = 4 * CONSUMERS, FETCHING_WARPS = 3;

// Steps start on a multiple of this: a tile of the bias on a 16-byte boundary, split float32 where its scale changes.
constexpr int FIRST_STEP_GRAIN = sizeof(Element) == 2 ? 8 : STEP;

struct Schedule {
  u32 tickets;         // one for each run of each tile
  u32 early_heads;     // the heads of the batch, or of all packed sequences together, are these and then the tail
  Divisor tail_heads;  // whose tiles go out together, longest first
  Divisor heads;       // of one sequence
  Divisor tiles;       // of one head
  Divisor splits;      // where tiles are too few for the SMs, each one's keys are divided into this many runs
  int counter;         // which of `p.counters` this kernel draws its tickets from. Without them, they are dealt in turn

  INLINE u32 draw(const Params& p) const {
    return from_first_lane(lane_index() == 0 ? atomicAdd(p.counters + counter, 1) : 0);
  }
};

struct Work {
  Sequence sequence;
  int head;      // a KV head if OWNS_KEYS; negative when nothing is left
  int first, end;  // own rows
  int split;
  KeySpan span;  // the other side's rows: keys, or (begin and end alone) queries

  INLINE bool idle() const { return span.end <= span.begin; }
};

// The queries that see any of a tile's keys, through any head of its group. A warp calls it together.
INLINE Range queries_for(const Params& p, const Sequence& sequence, int kv_head, int first) {
  const Range by_position = sequence.queries_for(first, OWN_TILE);
  if constexpr (!SPANS) return by_position;
  Range seen{by_position.end, 0};
  for (int head = kv_head * p.group; head < (kv_head + 1) * p.group; ++head)
    for (int i = (by_position.begin / SPAN_ROWS + lane_index()) * SPAN_ROWS; i < by_position.end; i += 32 * SPAN_ROWS) {
      const KeySpan keys = Head{p, sequence, head}.keys_for(i, SPAN_ROWS);
      if (keys.begin < first + OWN_TILE && keys.end > first) seen = {min(seen.begin, i), max(seen.end, i + SPAN_ROWS)};
    }
  return {max(reduce_lanes(seen.begin, Min()), by_position.begin), min(reduce_lanes(seen.end, Max()), by_position.end)};
}

// Tickets go head by head, so that few heads are in L2 at a time and long and short tiles run side by side. Only at the
// end does the order decide how evenly the blocks finish.
INLINE Work work_of(const Params& p, const Schedule& schedule, u32 ticket) {
  const u32 number = schedule.splits.quotient(ticket), early = schedule.early_heads * schedule.tiles.value;
  const u32 head = number < early ? schedule.tiles.quotient(number)
                                  : schedule.early_heads + schedule.tail_heads.remainder(number - early);
  const u32 rank = number < early ? schedule.tiles.remainder(number) : schedule.tail_heads.quotient(number - early);
  const int tile = OWNS_KEYS ? rank : schedule.tiles.value - 1 - rank;  // causal work is longest there

  TilePlace place{int(schedule.heads.quotient(head)), tile * OWN_TILE};
  if constexpr (PACKED)
    place = locate_tile<OWN_TILE>(p, OWNS_KEYS ? p.cu_seqlens_k : p.cu_seqlens_q, OWNS_KEYS ? p.kv_len : p.q_len, tile);
  Work work{Sequence::of(p, place.sequence), int(schedule.heads.remainder(head)), place.first};
  const int rows = OWNS_KEYS ? work.sequence.kv_rows : work.sequence.q_rows;
  // Where the last queries see the most keys, it is the first tile that is left short.
  const int spare =
      !OWNS_KEYS && BOUND_RIGHT && work.first < rows ? (ceil_div(rows, OWN_TILE) * OWN_TILE - rows) / 64 * 64 : 0;
  work.end = min(work.first - spare + OWN_TILE, rows);
  work.first = max(work.first - spare, 0);
  if constexpr (OWNS_KEYS) {
    const Range queries = queries_for(p, work.sequence, work.head, work.first);
    work.span = {queries.begin, queries.end};
  } else {
    work.span = Head{p, work.sequence, work.head}.keys_for(work.first, work.end - work.first);
  }
  if (!work.idle()) work.span.begin &= -FIRST_STEP_GRAIN;
  work.split = schedule.splits.remainder(ticket);
  if (!OWNS_KEYS && schedule.splits.value > 1 && !work.idle()) {
    const int run = (schedule.splits.quotient((work.span.end - work.span.begin - 1) / STEP) + 1) * STEP;
    work.span.begin += work.split * run;
    work.span.end = min(work.span.end, work.span.begin + run);
  }
  return work;
}

// Word by word, so that the compiler knows all of it to be the same across the warp.
template <class T> INLINE T from_first_lane_whole(const T& x) {
  struct Words { int at[sizeof(T) / 4]; } words = __builtin_bit_cast(Words, x);
  UNROLL for (int w = 0; w < sizeof(T) / 4; ++w) words.at[w] = from_first_lane(words.at[w]);
  return __builtin_bit_cast(T, words);
}

// The next tile is drawn once every warp has started on the one before, so that no block hoards any.
struct WorkQueue {
  Ring<1> ring;
  Work slots[1];

  INLINE void init() { ring.init(1, CONSUMER_WARPS + FETCHING_WARPS); }

  INLINE void run_scheduler(const Params& p, const Schedule& schedule) {
    Writer<Work, 1> writer{ring, slots};
    bool more = true;
    for (u32 round = 0; more; ++round)
      writer.fill([&](Work& slot, Barrier& full) {
        u32 ticket = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        if (round > 0 && p.counters) ticket = gridDim.x + schedule.draw(p);
        more = ticket < schedule.tickets;
        const Work work = more ? work_of(p, schedule, ticket) : Work{.head = -1};
        if (elected()) slot = work, full.arrive();
      });
  }

  // Every other warp goes through all of the block's work.
  template <class Do> INLINE void for_each(const Params& p, Do body) {
    Reader<Work, 1> reader{ring, slots};
    while (true) {
      Work work = from_first_lane_whole(reader.take());
      // What follows from the kernel's arguments needs no registers.
      if constexpr (!RAGGED && !OFFSET) work.sequence = Sequence::of(p, work.sequence.index);
      (OWNS_KEYS ? work.sequence.kv_rows : work.sequence.q_rows) = work.end;  // nothing past the tile is written
      reader.release();
      if (work.head < 0) return;
      body(work);
    }
  }
};

// A tile of keys meets the queries of each head in its group; a tile of queries meets one head's keys.
struct Steps {
  const Work& work;
  int head, row, left;  // the query head, the other side's first row, and the steps to go

  INLINE Steps(const Params& p, const Work& work)
      : work(work), head(OWNS_KEYS ? work.head * p.group : work.head), row(work.span.begin),
        left(from_first_lane(ceil_div(work.span.end - row, STEP) * (OWNS_KEYS ? p.group : 1))) {}

  INLINE bool last() const { return left == 1; }
  INLINE bool advance() {
    row += STEP;
    if (OWNS_KEYS && row >= work.span.end) row = work.span.begin, ++head;
    return --left > 0;
  }
};

template <class Do> INLINE void for_each_step(const Params& p, const Work& work, Do body) {
  if (work.idle()) return;
  Steps steps(p, work);
  NO_UNROLL do body(steps);
  while (steps.advance());
}
