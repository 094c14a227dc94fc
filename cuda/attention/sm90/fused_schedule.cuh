// The order of the fused backward kernel's work, which decides how long blocks wait for their turns at dQ.
//
// Tiles of keys are numbered from a head's first to its last, and a block adds to a tile of dQ only after those with
// earlier keys. Numbers come from a counter, so a block waits only for blocks that are running, whatever else shares
// the GPU. All pass the queries in one order, and a few heads go out side by side, so the block before it is usually
// some steps ahead.
#pragma once
#include "attention/sm90/schedule.cuh"

// From the last queries to the first, as all keys of a causal head see the last. The heads of a group are innermost.
struct FusedStep : Step {
  int first_head, end_head;

  static INLINE FusedStep first_of(const Params& p, const Work& work) {
    const auto [queries, head, tiles] = work.walk;
    return {{{}, queries, head, (queries.end - 1) & -STEP, tiles}, head, head + p.group};
  }
  INLINE FusedStep next() const {
    const bool wraps = head + 1 == end_head;
    return {{{}, queries, wraps ? first_head : head + 1, wraps ? first - STEP : first, left - 1}, first_head, end_head};
  }
};

struct FusedSchedule {
  BlockOrder order;

  INLINE Work take_work(const Params& p) const {
    const int number = from_first_lane(lane_index() == 0 ? atomicAdd(p.tile_counters, 1) : 0);
    if (number >= order.heads * order.tiles) return {.head = -1};
    const Block block = key_block<OWN_TILE>(p, order, number);
    Work work{block.sequence, block.head, block.first, min(block.first + OWN_TILE, block.sequence.kv_rows)};
    if (has_earlier_tiles(p, block))
      work.walk = TransposedIntervalWalk<STEP>::of<STEP>(p, block.sequence, block.head, block.first, OWN_TILE);
    return work;
  }

  // Only sums of lengths that do not rise can leave a sequence without its first tiles, which others would wait for.
  static INLINE bool has_earlier_tiles(const Params& p, const Block& block) {
    if constexpr (!PACKED) return true;
    const int index = block.sequence.index, first_slot = index == 0 ? 0 : block.sequence.k_start / OWN_TILE + index;
    return locate_tile<OWN_TILE>(p, p.cu_seqlens_k, p.kv_len, first_slot).sequence == index;
  }
};
