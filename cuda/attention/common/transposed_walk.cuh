// The tile walk of a kernel that owns keys: which tiles of queries see them, in all heads of the KV head's group.
// It comes in two orders.
#pragma once
#include "attention/common/blocks.cuh"
#include "attention/common/mask.cuh"
#include "core/threads.cuh"

// ---- Head by head: all tiles of one interval of queries.

template <int SIZE> struct QueryTile : Mask {
  Range queries;
  int head, first, left;  // `left` counts this tile too

  INLINE bool exists() const { return left > 0; }
  INLINE bool is_last() const { return left == 1; }
  INLINE QueryTile next() const {
    const bool wraps = first + SIZE >= queries.end;
    return {{}, queries, head + wraps, wraps ? queries.begin : first + SIZE, left - 1};
  }

  // The keys that all of the tile's queries see. Others are partial.
  INLINE Range unmasked_keys(const Params& p, const Sequence& sequence) const {
    if (first + SIZE > sequence.q_len) return {};
    const KeySpan span = visible_keys({p, sequence, head}, first, SIZE);
    return {span.unmasked_begin, span.unmasked_end};
  }

  INLINE bool overlaps(Range others) const { return first < others.end && first + SIZE > others.begin; }

  INLINE QueryTile operator*() const { return *this; }
  INLINE void operator++() { *this = next(); }
  INLINE bool operator!=(decltype(nullptr)) const { return exists(); }
};

template <int SIZE> struct TransposedTileWalk {
  Range queries;
  int first_head, tiles;

  static INLINE TransposedTileWalk over(const Params& p, int kv_head, Range queries) {
    const int in_head = queries.begin < queries.end ? ceil_div<u32>(queries.end - queries.begin, SIZE) : 0;
    return {queries, kv_head * p.group, in_head * p.group};
  }

  // For `count` keys from key j. Tiles start on a multiple of ALIGNMENT. A warp calls it together.
  template <int ALIGNMENT>
  static INLINE TransposedTileWalk of(const Params& p, const Sequence& sequence, int kv_head, int j, int count) {
    Range queries = sequence.queries_for(j, count);
    if constexpr (SPANS) {
      Range seen{queries.end, 0};
      for (int head = kv_head * p.group; head < (kv_head + 1) * p.group; ++head)
        for (int i = (queries.begin / SPAN_ROWS + lane_index()) * SPAN_ROWS; i < queries.end; i += 32 * SPAN_ROWS)
          if (visible_keys({p, sequence, head}, i, SPAN_ROWS).overlaps(j, count))
            seen = {min(seen.begin, i), max(seen.end, i + SPAN_ROWS)};
      queries = {max(reduce_lanes(seen.begin, Min()), queries.begin), min(reduce_lanes(seen.end, Max()), queries.end)};
    }
    if (queries.begin < queries.end) queries.begin &= -ALIGNMENT;
    return over(p, kv_head, queries);
  }

  INLINE bool is_empty() const { return tiles == 0; }
  INLINE QueryTile<SIZE> begin() const { return {{}, queries, first_head, queries.begin, tiles}; }
  INLINE auto end() const { return nullptr; }
};

// ---- Heads innermost: every block meets the tiles in one order, which lets blocks take turns at dQ (sm80/dq.cuh).

// Both the walk of a block that owns KEYS keys and the tile that it has come to. Tiles that see no key are left out.
// The block is passed to each call, as kernels keep it in shared memory for want of registers.
template <int SIZE, int KEYS> struct InterleavedTileWalk : Mask {
  int first, member;  // query, and head within the group
  bool partial, sees_later_keys;

  static INLINE Range queries_for(const Block& block) { return block.sequence.queries_for(block.first, KEYS); }

  // It must `advance` to its first tile.
  static INLINE InterleavedTileWalk before(Range queries) {
    return {{}, queries.begin < queries.end ? queries.begin / SIZE * SIZE : queries.end, -1};
  }

  INLINE int head(const Params& p, const Block& block) const { return block.head * p.group + member; }

  INLINE bool is_partial() const { return partial; }

  // Of the tile in that order, from 1.
  INLINE int number(const Params& p) const { return u32(first) / SIZE * p.group + member + 1; }

  // False if no tile is left. `end` is that of `queries_for`.
  INLINE bool advance(const Params& p, const Block& block, int end) {
    while (true) {
      if (++member == p.group) member = 0, first += SIZE;
      if (first >= end) return false;
      const KeySpan span = visible_keys({p, block.sequence, head(p, block)}, first, SIZE);
      partial = !span.is_unmasked(block.first, KEYS);
      sees_later_keys = span.end > block.first + KEYS;
      if (!SPANS || span.overlaps(block.first, KEYS)) return true;
    }
  }
};
