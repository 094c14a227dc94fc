// What the forward kernels for few queries and for wide heads share.
//
// The queries of all GROUP heads that share a KV head are the rows of one matrix, token after token, so keys and values
// are read once for the group. A tile is ROWS of those rows, and meets KEYS keys in a step.
//
// If INVARIANT, steps start on multiples of KEYS and keys are not split. A step that a row does not see changes none of
// its bits, so they do not depend on the tile's other rows.
#pragma once
#include "attention/common/split_kv.cuh"
#include "attention/common/tile_walk.cuh"
#include "attention/decode/kv_source.cuh"

constexpr bool SPLIT_KV = SPLIT_KEYS > 0;  // another split is begun for every so many keys, up to `KvSplits::most`
constexpr int ROWS = 16 * ROW_WARPS, KEYS = WARP_KEYS * KEY_WARPS;
using Softmax = OnlineSoftmax<0>;
using Walk = TileWalk<KEYS>;

struct GroupRows {
  Sequence sequence;
  int kv_head, first;
  Walk walk;

  static INLINE GroupRows of(const Params& p, const Sequence& sequence, int kv_head, int first) {
    GroupRows rows{sequence, kv_head, first};
    const int queries = rows.query(ROWS - 1) - rows.query(0) + 1;
    rows.walk = Walk::of_group<INVARIANT ? KEYS : 1>({p, sequence, kv_head * GROUP}, GROUP, rows.query(0), queries);
    return rows;
  }

  // Tiles are numbered head by head, and a head has `row_tiles`. Packed sequences share their heads.
  static INLINE bool exists(const Params& p, Divisor row_tiles, Divisor kv_heads, u32 number) {
    return kv_heads.quotient(row_tiles.quotient(number)) < (PACKED ? 1 : p.batch);
  }
  static INLINE GroupRows numbered(const Params& p, Divisor row_tiles, Divisor kv_heads, u32 number) {
    const u32 head = row_tiles.quotient(number);
    TilePlace place{int(kv_heads.quotient(head)), int(row_tiles.remainder(number)) * ROWS};
    if constexpr (PACKED) place = locate_tile<ROWS, GROUP>(p, p.cu_seqlens_q, p.q_len, row_tiles.remainder(number));
    return of(p, Sequence::of(p, place.sequence), kv_heads.remainder(head), place.first);
  }
  INLINE bool is_spare() const { return PACKED && first >= sequence.q_rows * GROUP; }
  INLINE int live() const { return sequence.q_len * GROUP - first; }  // may be more than the tile has

  INLINE int head(int row) const { return kv_head * GROUP + u32(first + row) % GROUP; }
  INLINE int query(int row) const { return u32(first + row) / GROUP; }

  INLINE int count_splits(const KvSplits& splits) const {
    constexpr u32 GROUP_KEYS = SPLIT_GROUP * SPLIT_KEYS;
    const u32 keys = walk.keys(), counted = max(keys, min(min(keys, GROUP_KEYS) * splits.eagerness, GROUP_KEYS));
    return SPLIT_KV ? clamp<int>(ceil_div<u32>(counted, SPLIT_KV ? SPLIT_KEYS : 1), 1, splits.most) : 1;
  }

  INLINE auto query_rows(const Params& p) const {
    return [&](int row) { return sequence.query_row(p.q, head(row), query(row)); };
  }
  template <int THREADS> INLINE void fetch_queries(const Params& p, auto& tile, int thread) const {
    fetch_by_row<THREADS>(tile, query_rows(p), live(), p.head_dim, thread);
  }
};

// A lane's two rows, which may be of different heads, and COLUMNS of their result.
template <int COLUMNS> struct LaneRows {
  int queries[2];
  ScoreFunction score_functions[2];
  Softmax softmax;
  Fragment<COLUMNS> out = {};

  static INLINE LaneRows of(const Params& p, const GroupRows& rows, int warp_row) {
    const int row = warp_row + lane_row_offset();
    auto score_function = [&](int row) { return ScoreFunction::of({p, rows.sequence, rows.head(row)}); };
    return {{rows.query(row), rows.query(row + 8)}, {score_function(row), score_function(row + 8)}};
  }

  INLINE const Head& head(int half) const { return score_functions[half].head; }

  // Hidden keys get -inf.
  template <int N> INLINE void to_logits(Fragment<N>& scores, const IntervalTile<N>& tile) const {
    map(scores, tile.first, [](float x, const ScoreFunction& f, int i, int j) { return f.logit(x, i, j); });
    if (tile.is_partial())
      map(scores, tile.first,
          [&](float x, const ScoreFunction& f, int i, int j) { return tile.shows(f.head, i, j) ? x : -INF; });
  }

  // The logits are of the keys from j on, whose values start at `row` of a matrix in shared memory.
  template <bool HAS_EARLIER = true, int N>
  INLINE void add_values(const Params& p, Fragment<N>& logits, int j, const auto& values, int row) {
    float rescale[2];
    if (softmax.update(p, logits, rescale) && HAS_EARLIER) out.scale_rows(rescale);
    map(logits, j, [](float x, const ScoreFunction& f, int i, int j) { return f.final_weight(x, i, j); });
    add_weighted_rows(out, logits, values, row);
  }

  INLINE auto result() const { return PartialOutput<Softmax, COLUMNS>::of(softmax, out); }

  // The warp's share starts at `column`. Unless it is `complete`, it goes to the workspace.
  INLINE void store(const Params& p, const KvSplits& splits, const auto& share, int column, bool complete) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const Head& own = head(half);
      const int i = queries[half];
      const bool exists = i < own.sequence.q_rows;
      const i64 row = own.sequence.row_index(p, own.index, i);
      if (complete) {
        const RowEnd end = share.finish(own, half, i);
        Element* to = own.sequence.query_row(p.out, own.index, i) + column;
        store_row(to, exists, p.value_dim - column, share.out, half, end.factor);
        if (exists && column + lane_column_offset() == 0 && p.lse) p.lse[row] = end.lse;
      } else {
        share.store(p, splits, blockIdx.y, half, row, exists, column);
      }
    }
  }

  template <int N> INLINE void map(Fragment<N>& scores, int first_key, auto function) const {
    UNROLL for (int e = 0; e < scores.SIZE; ++e) {
      const int half = scores.half_of(e), key = first_key + lane_column_offset() + scores.column_of(e);
      scores.at[e] = function(scores.at[e], score_functions[half], queries[half], key);
    }
  }
};

template <int PER_BLOCK> INLINE void merge_blocks(const Params& p, const KvSplits& splits) {
  merge_splits<Softmax, VALUE_DIM, PER_BLOCK>(p, splits, [&](const Head& head, int i) {
    const int row = i * GROUP + u32(head.index) % GROUP;
    const auto rows = GroupRows::of(p, head.sequence, u32(head.index) / GROUP, row / ROWS * ROWS);
    return ceil_div<u32>(rows.count_splits(splits), PER_BLOCK);
  });
}

KERNEL __launch_bounds__(MERGE_THREADS, MERGE_BLOCKS)
merge_single_splits(const __grid_constant__ Params p, const KvSplits splits) {
  if constexpr (SPLIT_KV) merge_blocks<1>(p, splits);
}
KERNEL __launch_bounds__(MERGE_THREADS, MERGE_BLOCKS)
merge_split_groups(const __grid_constant__ Params p, const KvSplits splits) {
  if constexpr (SPLIT_KV) merge_blocks<SPLIT_GROUP>(p, splits);
}
