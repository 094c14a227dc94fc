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

struct TmaQuerySource {
  const TensorMap& map;

  INLINE TileSource at(const Sequence& sequence, int head, int i) const {
    return {map, 0, sequence.q_start + i, head, sequence.batch()};
  }
  static INLINE int head_for(const Params&, int query_head) { return query_head; }
  static INLINE int length(const Sequence& sequence) { return sequence.q_len; }
};
