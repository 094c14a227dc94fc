// The tile walk: which tiles of keys a tile of queries visits, and which of them need masking.
//
// A walk is plain data that one warp can work out and hand to others. Kernels go through it with a range-for, or with
// `begin` and `next`, and know of a tile only what KeyTile tells them. This form of walk is an interval.
// transposed_walk.cuh has the walks of kernels that own keys.
#pragma once
#include "attention/common/mask.cuh"

template <int SIZE> struct KeyTile : Mask {
  KeySpan span;
  int first;  // key

  INLINE bool exists() const { return first < span.end; }
  INLINE bool is_last() const { return !next().exists(); }
  INLINE KeyTile next(int tiles = 1) const { return {{}, span, first + tiles * SIZE}; }

  // Whether some of its scores must be hidden, with `hide` or `shows`.
  INLINE bool is_partial() const { return !span.is_unmasked(first, SIZE); }

  // This tile and all later ones, for a kernel that has more to do in partial tiles.
  INLINE void make_walk_partial() { span.unmasked_end = 0; }

  // Keys from this tile's first to the walk's last.
  INLINE int keys_left() const { return span.end - first; }

  // Number n of its parts, where warps share a tile.
  template <int KEYS> INLINE KeyTile<KEYS> part(int n) const { return {{}, span, first + n * KEYS}; }

  INLINE KeyTile operator*() const { return *this; }
  INLINE void operator++() { first += SIZE; }
  INLINE bool operator!=(decltype(nullptr)) const { return exists(); }
};

template <int SIZE> struct TileWalk {
  KeySpan span;

  // For `count` queries from query i. Tiles start on a multiple of ALIGNMENT.
  template <int ALIGNMENT = SIZE> static INLINE TileWalk of(const Head& head, int i, int count) {
    KeySpan span = visible_keys(head, i, count);
    if (!span.is_empty()) span.begin = u32(span.begin) / ALIGNMENT * ALIGNMENT;
    return {span};
  }

  // For the same queries in `heads` heads from this one on.
  template <int ALIGNMENT> static INLINE TileWalk of_group(const Head& head, int heads, int i, int count) {
    KeySpan span = of<ALIGNMENT>(head, i, count).span;
    for (int n = 1; SPANS && head.p.span_head_stride != 0 && n < heads; ++n)
      span = span.joined(of<ALIGNMENT>({head.p, head.sequence, head.index + n}, i, count).span);
    return {span.is_empty() ? KeySpan{} : span};
  }

  INLINE bool is_empty() const { return span.is_empty(); }
  INLINE int keys() const { return span.end - span.begin; }
  INLINE KeyTile<SIZE> begin() const { return {{}, span, span.begin}; }
  INLINE auto end() const { return nullptr; }

  // From which key on queries `top` to `bottom` have nothing to do, for a warp that owns only those.
  INLINE int end_for(const Sequence& sequence, int top, int bottom) const {
    return top < sequence.q_len ? min(span.end, sequence.keys_of(bottom).end) : 0;
  }

  // For kernels that are told their tile, where tiles start on multiples of SIZE.
  INLINE bool visits(int j) const { return span.overlaps(j, SIZE); }
  INLINE KeyTile<SIZE> tile_at(int j) const { return {{}, span, j}; }

  // KV splits `first` to `end - 1` of `count`, which share out the tiles evenly.
  INLINE TileWalk splits(u32 first, u32 end, u32 count) const {
    return {{start_of_split(first, count), start_of_split(end, count), span.unmasked_begin, span.unmasked_end}};
  }
  INLINE int start_of_split(u32 n, u32 count) const {
    const u32 tiles = ceil_div<u32>(keys(), SIZE);
    return min(span.begin + int(n * (tiles / count) + min(n, tiles % count)) * SIZE, span.end);
  }
};
