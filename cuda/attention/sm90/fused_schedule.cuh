// The order of the fused backward kernel's work, which decides how long blocks wait for their turns at dQ.
//
// A head's tiles of keys add to a tile of dQ in the order in which they go out. Their numbers come from a counter, so a
// block waits only for blocks that are running, whatever else shares the GPU. There are two such orders:
//
// - From the last keys to the first, each passing the queries from the first to the last. Under a causal mask a block
//   begins one tile before the block whose turn comes before its own, so it does not wait even if both start at once.
//   But the longest walks go out last, so this is only for the `early_heads`.
// - The reverse, longest first. Several heads go out side by side, so that the block before is some steps ahead.
#pragma once
#include "attention/sm90/schedule.cuh"

// No walk is split here, so that field tells the order.
INLINE bool has_last_keys_first(const Work& work) { return LAST_KEYS_FIRST && work.split; }

// The heads of a group are innermost.
struct FusedStep : Step {
  int first_head, end_head, stride;  // from one tile of queries to the next

  static INLINE FusedStep first_of(const Params& p, const Work& work) {
    const auto [queries, head, tiles] = work.walk;
    const bool rises = has_last_keys_first(work);
    return {{{}, queries, head, rises ? queries.begin : (queries.end - 1) & -STEP, tiles},
            head, head + p.group, rises ? STEP : -STEP};
  }
  INLINE FusedStep next() const {
    const bool wraps = head + 1 == end_head;
    return {{{}, queries, wraps ? first_head : head + 1, wraps ? first + stride : first, left - 1},
            first_head, end_head, stride};
  }
};

struct FusedSchedule {
  FUSED_SCHEDULE_FIELDS

  INLINE Work take_work(const Params& p) const {
    const int number = from_first_lane(lane_index() == 0 ? atomicAdd(p.tile_counters, 1) : 0);
    if (number >= heads * tiles) return {.head = -1};
    const Block block = key_block<OWN_TILE>(p, {tiles, heads, 1}, place_of(number));
    Work work{block.sequence, block.head, block.first, min(block.first + OWN_TILE, block.sequence.kv_rows)};
    work.split = number < early_heads * tiles;
    if (has_earlier_tiles(p, block))
      work.walk = TransposedIntervalWalk<STEP>::of<STEP>(p, block.sequence, block.head, block.first, OWN_TILE);
    return work;
  }

  // Among all tiles, head by head.
  INLINE int place_of(int number) const {
    const int late = number - early_heads * tiles;
    if (late < 0) return number / tiles * tiles + tiles - 1 - number % tiles;
    const int first_head = early_heads + late / (together * tiles) * together;
    const int side_by_side = min(together, heads - first_head), rest = number - first_head * tiles;
    return (first_head + rest % side_by_side) * tiles + rest / side_by_side;
  }

  // Only sums of lengths that do not rise can leave a sequence without its first tiles, which others would wait for.
  static INLINE bool has_earlier_tiles(const Params& p, const Block& block) {
    if constexpr (!PACKED) return true;
    const int index = block.sequence.index, first_slot = index == 0 ? 0 : block.sequence.k_start / OWN_TILE + index;
    return locate_tile<OWN_TILE>(p, p.cu_seqlens_k, p.kv_len, first_slot).sequence == index;
  }
};
