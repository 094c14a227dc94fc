// The tile walk: which tiles of columns a threadgroup's rows visit, and which of them need masking.
// The columns are keys, or in the dK/dV kernel queries. A kernel's loop is
//
//   for (ColumnTile tile = walk.first(); walk.contains(tile); tile = walk.next(tile))
//
// All threads must take it together.
#pragma once

#include "attention/common/block_mask.h"

namespace ua {

struct ColumnTile {
  int first;        // its first column, counted from the start of the sequence
  bool is_partial;  // some of its scores may be hidden, so `Mask` has to look at each
};

// Whether a tile may be hidden in ways that only its scores' own entries or bits tell.
constant constexpr bool kMaskHides = kMask || kBlockMask;

// Over an interval of columns, which `causal`, `window` and the lengths bound, less a sparse mask's hidden blocks.
struct TileWalk {
  Range visible;   // to any of the rows
  Range unmasked;  // visible to all of them
  BlockScan blocks;

  // For the queries from `low` to `high`, of `heads` heads from this one on.
  static UA_INLINE TileWalk over_keys(const thread Arguments& args, Head head, int heads, int low, int high, Thread t) {
    const Sequence sequence = head.sequence;
    return {sequence.keys_for(low, high), common(sequence.keys_for(low, low), sequence.keys_for(high, high)),
            BlockScan::over_keys(args, head, heads, low, high, t)};
  }

  // For the keys from `low` to `high`.
  static UA_INLINE TileWalk over_queries(const thread Arguments& args, Head head, int low, int high, Thread t) {
    const Sequence sequence = head.sequence;
    return {sequence.queries_for(low, high), common(sequence.queries_for(low, low), sequence.queries_for(high, high)),
            BlockScan::over_queries(args, head, low, high, t)};
  }

  // Where aligned tiles start does not depend on the rows, so a row adds up its keys in one order in any company.
  UA_INLINE ColumnTile first() const thread {
    return tile_from(kAlignedTiles ? visible.begin - visible.begin % kTileColumns : visible.begin);
  }

  UA_INLINE ColumnTile next(ColumnTile tile) const thread { return tile_from(tile.first + kTileColumns); }

  UA_INLINE bool contains(ColumnTile tile) const thread {
    return tile.first < visible.end && tile.first + kTileColumns > visible.begin;
  }

  UA_INLINE ColumnTile tile_at(int column) const thread {
    return {column, kMaskHides || column < unmasked.begin || column + kTileColumns > unmasked.end};
  }

  // No token from here on may be read.
  UA_INLINE int end() const thread { return visible.end; }

 private:
  // It skips whole tiles only, so that none reaches from one KV split into the next.
  UA_INLINE ColumnTile tile_from(int column) const thread {
    if (!kBlockMask) return tile_at(column);
    const int found = blocks.first_visible({column, visible.end});
    return tile_at(found < visible.end ? found - (found - column) % kTileColumns : visible.end);
  }

  static UA_INLINE Range common(Range a, Range b) { return {max(a.begin, b.begin), min(a.end, b.end)}; }
};

}  // namespace ua
