// Which tile of which head a block owns, for kernels with one block for each tile. blocks.py is the host's side.
#pragma once
#include "attention/common/sequence.cuh"

// Blocks take `together` heads at a time, few enough to share the L2 cache, and go through their tiles side by side.
// `heads` counts those of all batch elements, and `tiles` those of one such head.
struct BlockOrder { BLOCK_ORDER_FIELDS };

struct Block {
  Sequence sequence;
  int head;
  int first;    // query or key. It may lie beyond the sequence's rows
  int earlier;  // the number of the block with the tile before this one in the order; negative if there is none
};

template <int TILE, bool KEYS, bool LAST_FIRST>
INLINE Block locate_block(const Params& p, const BlockOrder& order, int number) {
  const int first_head = number / (order.together * order.tiles) * order.together;
  const int side_by_side = min(order.together, order.heads - first_head), rest = number - first_head * order.tiles;
  const int head = first_head + rest % side_by_side, rank = rest / side_by_side, heads = KEYS ? p.kv_heads : p.heads;
  const int slot = head / heads * order.tiles + (LAST_FIRST ? order.tiles - 1 - rank : rank);
  const TilePlace place = locate_tile<TILE>(p, KEYS ? p.cu_seqlens_k : p.cu_seqlens_q, KEYS ? p.kv_len : p.q_len, slot);
  return {Sequence::of(p, place.sequence), head % heads, place.first, rank > 0 ? number - side_by_side : -1};
}

// Under a causal mask the last queries and the first keys have the most work, so they come first.
template <int TILE> INLINE Block query_block(const Params& p, const BlockOrder& order, int number) {
  return locate_block<TILE, false, true>(p, order, number);
}
template <int TILE, bool LAST_FIRST = false>
INLINE Block key_block(const Params& p, const BlockOrder& order, int number) {
  return locate_block<TILE, true, LAST_FIRST>(p, order, number);
}
