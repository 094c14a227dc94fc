// The walk of a block that owns keys: through the tiles of queries, and at each through the heads of the group.
#pragma once
#include "attention/mma_dq.cuh"

struct Step {
  int i, member;
  bool solid, follows;  // all its queries see all of the block's keys; an earlier block has a share in their dq

  static INLINE Step before(Range queries) { return {queries.begin / BLOCK_Q * BLOCK_Q, -1}; }

  INLINE int head(const Params& p, const Block& block) const { return block.head * p.group + member; }
  INLINE int mark(const Params& p) const { return u32(i) / BLOCK_Q * p.group + member + 1; }

  // On to the next step that has a key to see, if there is one.
  INLINE bool advance(const Params& p, const Block& block, int end) {
    while (true) {
      if (++member == p.group) member = 0, i += BLOCK_Q;
      if (i >= end) return false;
      const KeySpan span = Head::of(p, block.sequence, head(p, block)).keys_for(i, BLOCK_Q);
      solid = span.is_solid(block.first, BLOCK_KV);
      follows = ORDERED && span.end > block.first + BLOCK_KV && block.earlier >= 0;
      if (!SPANS || overlaps(span, block.first, BLOCK_KV)) return true;
    }
  }
};
