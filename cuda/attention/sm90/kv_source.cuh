// The KV source for Hopper's copy engine (TMA), and its twin for q and dout. Each says where a tile of one array
// starts.
#pragma once
#include "attention/common/sequence.cuh"
#include "core/tma.cuh"

struct TmaKvSource {
  const TensorMap& map;

  INLINE TileSource at(const Sequence& sequence, int kv_head, int j) const {
    return {map, 0, sequence.k_start + j, kv_head, sequence.batch()};
  }
  static INLINE int head_for(const Params& p, int query_head) { return query_head / p.group; }
  static INLINE int length(const Sequence& sequence) { return sequence.kv_len; }
};

// A tile of pages comes in parts of PAGE_ROWS keys, each within one page, and each lane looks up one of them.
INLINE TileSource part_in_page(const Params& p, const TensorMap& map, const Sequence& sequence, int kv_head, int j) {
  const int first = min(j + PAGE_ROWS * lane_index(), (sequence.kv_len - 1) & -PAGE_ROWS);
  const TokenPlace place = p.cache->place(sequence.index, {}, first);
  return {map, 0, place.row, kv_head, place.page};
}

struct TmaQuerySource {
  const TensorMap& map;

  INLINE TileSource at(const Sequence& sequence, int head, int i) const {
    return {map, 0, sequence.q_start + i, head, sequence.batch()};
  }
  static INLINE int head_for(const Params&, int query_head) { return query_head; }
  static INLINE int length(const Sequence& sequence) { return sequence.q_len; }
};
