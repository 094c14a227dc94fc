// The tile walk: which tiles of columns a threadgroup's rows visit, and which of them need masking.
// The columns are keys, or in the dK/dV kernel queries. A kernel's loop is
//
//   for (ColumnTile tile = walk.first(); walk.contains(tile); tile = walk.next(tile))
#pragma once

#include "attention/common/sequence.h"

namespace ua {

struct ColumnTile {
  int first;        // its first column, counted from the start of the sequence
  bool is_partial;  // some of its scores may be hidden, so `Mask` has to look at each
};

// Over an interval of columns, which `causal`, `window` and the lengths bound.
struct TileWalk {
  Range visible;   // to any of the rows
  Range unmasked;  // visible to all of them

  // For the queries from `low` to `high`.
  static UA_INLINE TileWalk over_keys(Sequence sequence, int low, int high) {
    return {sequence.keys_for(low, high), common(sequence.keys_for(low, low), sequence.keys_for(high, high))};
  }

  // For the keys from `low` to `high`.
  static UA_INLINE TileWalk over_queries(Sequence sequence, int low, int high) {
    return {sequence.queries_for(low, high), common(sequence.queries_for(low, low), sequence.queries_for(high, high))};
  }

  UA_INLINE ColumnTile first() const thread { return tile_at(visible.begin); }
  UA_INLINE ColumnTile next(ColumnTile tile) const thread { return tile_at(tile.first + kTileColumns); }

  UA_INLINE bool contains(ColumnTile tile) const thread {
    return tile.first < visible.end && tile.first + kTileColumns > visible.begin;
  }

  UA_INLINE ColumnTile tile_at(int column) const thread {
    return {column, kMask || column < unmasked.begin || column + kTileColumns > unmasked.end};
  }

  // No token from here on may be read.
  UA_INLINE int end() const thread { return visible.end; }

 private:
  static UA_INLINE Range common(Range a, Range b) { return {max(a.begin, b.begin), min(a.end, b.end)}; }
};

}  // namespace ua
