// The tile walk: which tiles of keys a tile of queries visits, and which of them need masking.
//
// A walk is plain data that one warp can work out and hand to others. Kernels go through it with a range-for, or with
// `begin` and `next`, and know of a tile only what KeyTile tells them. It has two forms: an interval, and an interval
// with the holes of a sparse mask. transposed_walk.cuh has the walks of kernels that own keys.
#pragma once
#include "attention/common/mask.cuh"
#include "core/threads.cuh"

// ---- An interval.

template <int SIZE> struct IntervalTile : Mask {
  KeySpan span;
  int first;  // key

  INLINE bool exists() const { return first < span.end; }
  INLINE bool is_last() const { return !next().exists(); }
  INLINE IntervalTile next(int tiles = 1) const { return {{}, span, first + tiles * SIZE}; }

  // Whether some of its scores must be hidden, with `hide` or `shows`.
  INLINE bool is_partial() const { return !span.is_unmasked(first, SIZE); }

  // This tile and all later ones, for a kernel that has more to do in partial tiles.
  INLINE void make_walk_partial() { span.unmasked_end = 0; }

  // Keys from this tile's first to the walk's last.
  INLINE int keys_left() const { return span.end - first; }

  // Number n of its parts, where warps share a tile.
  template <int KEYS> INLINE IntervalTile<KEYS> part(int n) const { return {{}, span, first + n * KEYS}; }

  INLINE IntervalTile operator*() const { return *this; }
  INLINE void operator++() { first += SIZE; }
  INLINE bool operator!=(decltype(nullptr)) const { return exists(); }
};

template <int SIZE> struct IntervalWalk {
  KeySpan span;

  // For `count` queries from query i. Tiles start on a multiple of ALIGNMENT.
  template <int ALIGNMENT = SIZE> static INLINE IntervalWalk of(const Head& head, int i, int count) {
    KeySpan span = visible_keys(head, i, count);
    if (!span.is_empty()) span.begin = u32(span.begin) / ALIGNMENT * ALIGNMENT;
    return {span};
  }

  // For the same queries in `heads` heads from this one on.
  template <int ALIGNMENT> static INLINE IntervalWalk of_group(const Head& head, int heads, int i, int count) {
    KeySpan span = of<ALIGNMENT>(head, i, count).span;
    for (int n = 1; SPANS && head.p.span_head_stride != 0 && n < heads; ++n)
      span = span.joined(of<ALIGNMENT>({head.p, head.sequence, head.index + n}, i, count).span);
    return {span.is_empty() ? KeySpan{} : span};
  }

  INLINE bool is_empty() const { return span.is_empty(); }
  INLINE int keys() const { return span.end - span.begin; }
  INLINE IntervalTile<SIZE> begin() const { return {{}, span, span.begin}; }
  INLINE auto end() const { return nullptr; }

  // From which key on queries `top` to `bottom` have nothing to do, for a warp that owns only those.
  INLINE int end_for(const Sequence& sequence, int top, int bottom) const {
    return top < sequence.q_len ? min(span.end, sequence.keys_of(bottom).end) : 0;
  }

  // For kernels that are told their tile, where tiles start on multiples of SIZE.
  INLINE bool visits(int j) const { return span.overlaps(j, SIZE); }
  INLINE IntervalTile<SIZE> tile_at(int j) const { return {{}, span, j}; }

  // KV splits `first` to `end - 1` of `count`, which share out the tiles evenly.
  INLINE IntervalWalk splits(u32 first, u32 end, u32 count) const {
    return {{start_of_split(first, count), start_of_split(end, count), span.unmasked_begin, span.unmasked_end}};
  }
  INLINE int start_of_split(u32 n, u32 count) const {
    const u32 tiles = ceil_div<u32>(keys(), SIZE);
    return min(span.begin + int(n * (tiles / count) + min(n, tiles % count)) * SIZE, span.end);
  }
};

// ---- With holes. Tiles start on multiples of SIZE, and a whole warp goes through them together.

template <int SIZE> struct SparseTile : Mask {
  KeySpan span;
  TableRows rows;
  int first;
  Stop own, ahead;

  static INLINE SparseTile at(KeySpan span, TableRows rows, Stop own) {
    const Stop ahead = rows.stop_from<SIZE>(own.first() + SIZE, span.end);
    return {{}, span, rows, own.first(), own, {from_first_lane(ahead.word)}};
  }

  INLINE bool exists() const { return first < span.end; }
  INLINE bool is_last() const { return ahead.first() >= span.end; }
  INLINE SparseTile next(int tiles = 1) const {
    SparseTile tile = *this;
    for (int n = 0; n < tiles; ++n) tile = at(span, rows, tile.ahead);
    return tile;
  }
  INLINE bool is_partial() const { return part<SIZE>(0).is_partial(); }
  INLINE void make_walk_partial() { span.unmasked_end = 0; }
  INLINE int keys_left() const { return span.end - first; }
  template <int KEYS> INLINE IntervalTile<KEYS> part(int n) const {
    const int unmasked_end = own.is_unmasked() ? span.unmasked_end : 0;
    return {{}, {span.begin, span.end, span.unmasked_begin, unmasked_end}, first + n * KEYS};
  }

  INLINE SparseTile operator*() const { return *this; }
  INLINE void operator++() { *this = next(); }
  INLINE bool operator!=(decltype(nullptr)) const { return exists(); }
};

// Its interval begins at the first tile that it visits, unless it is `untrimmed`.
template <int SIZE> struct SparseWalk : IntervalWalk<SIZE> {
  using Interval = IntervalWalk<SIZE>;
  TableRows rows;

  static INLINE SparseWalk untrimmed(const Head& head, int i, int count) {
    return {Interval::of(head, i, count), head.p.block_mask->table_rows(head.in_block_mask(), i, count)};
  }
  template <int = SIZE> static INLINE SparseWalk of(const Head& head, int i, int count) {
    return untrimmed(head, i, count).trimmed();
  }

  // The host has asked for a table in which each head stands for its whole group.
  template <int> static INLINE SparseWalk of_group(const Head& head, int heads, int i, int count) {
    const TableRows rows = untrimmed(head, i, count).rows;
    return SparseWalk{Interval::template of_group<SIZE>(head, heads, i, count), rows}.trimmed();
  }

  INLINE SparseTile<SIZE> begin() const { return tile_at(this->span.begin); }
  INLINE bool visits(int j) const { return Interval::visits(j) && stop_from(j).first() == j; }
  INLINE SparseTile<SIZE> tile_at(int j) const {
    return SparseTile<SIZE>::at(this->span, rows, {from_first_lane(stop_from(j).word)});
  }
  INLINE SparseWalk splits(u32 first, u32 end, u32 count) const {
    return SparseWalk{Interval::splits(first, end, count), rows}.trimmed();
  }

  INLINE Stop stop_from(int j) const { return rows.stop_from<SIZE>(j, this->span.end); }
  INLINE SparseWalk trimmed() const {
    KeySpan span = this->span;
    if (!span.is_empty()) span.begin = stop_from(span.begin).first();
    return {{span.is_empty() ? KeySpan{} : span}, rows};
  }
};

constexpr bool WALKS_HAVE_HOLES = SPARSE;
constexpr bool WALKS_ARE_WHOLE = !SPARSE && !SPANS && !BOUND_LEFT && !BOUND_RIGHT;  // from the first key to the last
template <int SIZE> using KeyTile = Choose<SPARSE, SparseTile<SIZE>, IntervalTile<SIZE>>;
template <int SIZE> using TileWalk = Choose<SPARSE, SparseWalk<SIZE>, IntervalWalk<SIZE>>;
