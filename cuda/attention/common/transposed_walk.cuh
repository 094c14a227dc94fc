// The tile walk of a kernel that owns keys: which tiles of queries see them, in all heads of the KV head's group.
// It comes in two orders.
#pragma once
#include "attention/common/blocks.cuh"
#include "attention/common/tile_walk.cuh"

// ---- Head by head: all tiles of one interval of queries.

template <int SIZE> struct IntervalQueryTile : Mask {
  Range queries;
  int head, first, left;  // `left` counts this tile too

  INLINE bool exists() const { return left > 0; }
  INLINE bool is_last() const { return left == 1; }
  INLINE IntervalQueryTile next() const {
    const bool wraps = first + SIZE >= queries.end;
    return {{}, queries, head + wraps, wraps ? queries.begin : first + SIZE, left - 1};
  }

  // The keys that all of the tile's queries see. Others are partial.
  INLINE Range unmasked_keys(const Params& p, const Sequence& sequence) const {
    if (first + SIZE > sequence.q_len) return {};
    const KeySpan span = visible_keys({p, sequence, head}, first, SIZE);
    return {span.unmasked_begin, span.unmasked_end};
  }

  INLINE IntervalQueryTile by_position() const { return *this; }  // without what a sparse mask hides
  INLINE bool overlaps(Range others) const { return first < others.end && first + SIZE > others.begin; }

  INLINE IntervalQueryTile operator*() const { return *this; }
  INLINE void operator++() { *this = next(); }
  INLINE bool operator!=(decltype(nullptr)) const { return exists(); }
};

template <int SIZE> struct TransposedIntervalWalk {
  Range queries;
  int first_head, tiles;

  static INLINE TransposedIntervalWalk over(const Params& p, int kv_head, Range queries) {
    const int in_head = queries.begin < queries.end ? ceil_div<u32>(queries.end - queries.begin, SIZE) : 0;
    return {queries, kv_head * p.group, in_head * p.group};
  }

  // For `count` keys from key j. Tiles start on a multiple of ALIGNMENT. A warp calls it together.
  template <int ALIGNMENT>
  static INLINE TransposedIntervalWalk of(const Params& p, const Sequence& sequence, int kv_head, int j, int count) {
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
  INLINE IntervalQueryTile<SIZE> begin() const { return {{}, queries, first_head, queries.begin, tiles}; }
  INLINE auto end() const { return nullptr; }
};

// Number n of `count` parts of a walk, which share out its tiles evenly.
template <int SIZE> struct TransposedSplit {
  IntervalQueryTile<SIZE> start;

  static INLINE TransposedSplit of(const Params& p, const TransposedIntervalWalk<SIZE>& walk, u32 n, u32 count) {
    auto start_of = [&](u32 part) { return int(part * (walk.tiles / count) + min(part, walk.tiles % count)); };
    const int skipped = start_of(n), in_head = max(walk.tiles / p.group, 1);
    const int head = walk.first_head + skipped / in_head, first = walk.queries.begin + skipped % in_head * SIZE;
    return {{{}, walk.queries, head, first, start_of(n + 1) - skipped}};
  }

  INLINE bool is_empty() const { return !start.exists(); }
  INLINE IntervalQueryTile<SIZE> begin() const { return start; }
  INLINE auto end() const { return nullptr; }
};

// ---- The same, with the holes of a sparse mask. A tile is its own walk, and a whole warp goes through it together.

template <int SIZE> struct SparseQueryTile : Mask {
  struct Place {
    int head;
    Stop stop;
  };

  Range queries;
  TableRows rows;  // of head 0
  i64 head_step;   // between the rows of two heads
  int end_head, head, first;
  Stop own;
  Place ahead;

  // Or number `part` of `parts`, which share out the queries evenly, holes included.
  template <int>
  static INLINE SparseQueryTile of(const Params& p, const Sequence& sequence, int kv_head, int j, int count,
                                   u32 part = 0, u32 parts = 1) {
    auto all = TransposedIntervalWalk<SIZE>::template of<SIZE>(p, sequence, kv_head, j, count);
    if (parts > 1 && !all.is_empty()) {
      const IntervalWalk<SIZE> queries{{all.queries.begin, all.queries.end}};
      all.queries = {queries.start_of_split(part, parts), queries.start_of_split(part + 1, parts)};
    }
    const BlockMask& mask = *p.block_mask;
    SparseQueryTile before{{}, all.queries, mask.table_rows<true>(mask.head_for(sequence.index, 0), j, count),
                           mask.heads > 1 ? mask.cells_of_head() : 0, all.first_head + p.group};
    before.ahead = before.place_from(all.first_head, all.queries.begin);
    return before.next();
  }

  INLINE bool exists() const { return head < end_head; }
  INLINE bool is_empty() const { return !exists(); }
  INLINE bool is_last() const { return ahead.head >= end_head; }
  INLINE SparseQueryTile next() const {
    const int i = ahead.stop.first();
    return {{}, queries, rows, head_step, end_head, ahead.head, i, ahead.stop, place_from(ahead.head, i + SIZE)};
  }
  INLINE IntervalQueryTile<SIZE> by_position() const { return {{}, queries, head, first}; }
  INLINE Range unmasked_keys(const Params& p, const Sequence& sequence) const {
    return own.is_unmasked() ? by_position().unmasked_keys(p, sequence) : Range{};
  }

  INLINE SparseQueryTile begin() const { return *this; }
  INLINE auto end() const { return nullptr; }
  INLINE SparseQueryTile operator*() const { return *this; }
  INLINE void operator++() { *this = next(); }
  INLINE bool operator!=(decltype(nullptr)) const { return exists(); }

  // The first tile with anything visible, from query i of a head on.
  INLINE Place place_from(int head, int i) const {
    Stop stop{};
    for (; head < end_head; ++head, i = queries.begin) {
      stop = TableRows{rows.cells + head * head_step, rows.length, rows.count}.stop_from<SIZE>(i, queries.end);
      if (i < queries.end && stop.first() < queries.end) break;
    }
    return {from_first_lane(head), {from_first_lane(stop.word)}};
  }
};

template <int SIZE> using QueryTile = Choose<SPARSE, SparseQueryTile<SIZE>, IntervalQueryTile<SIZE>>;
template <int SIZE> using TransposedTileWalk = Choose<SPARSE, SparseQueryTile<SIZE>, TransposedIntervalWalk<SIZE>>;

// ---- Heads innermost: every block meets the tiles in one order, which lets blocks take turns at dQ (sm80/dq.cuh).

// Both the walk of a block that owns KEYS keys and the tile that it has come to. Tiles that see no key are left out.
// The block is passed to each call, as kernels keep it in shared memory for want of registers.
template <int SIZE, int KEYS> struct InterleavedTileWalk : Mask {
  int first, member;  // query, and head within the group
  bool partial, sees_later_keys;
  int blocks_to_later_keys = 1;  // more across a hole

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
      if (SPARSE && member == 0) skip_hole(p, block, end);
      if (first >= end) return false;
      if constexpr (SPARSE) {
        if (stops_here(p, block)) return true;
        continue;
      }
      const KeySpan span = visible_keys({p, block.sequence, head(p, block)}, first, SIZE);
      partial = !span.is_unmasked(block.first, KEYS);
      sees_later_keys = span.end > block.first + KEYS;
      if (!SPANS || span.overlaps(block.first, KEYS)) return true;
    }
  }

  // Passes over the queries that see none of the block's keys in any head.
  INLINE void skip_hole(const Params& p, const Block& block, int end) {
    const BlockMask& mask = *p.block_mask;
    int earliest = end;
    for (int n = 0; n < (mask.heads > 1 ? p.group : 1); ++n) {
      const i64 own = mask.head_for(block.sequence.index, head(p, block) + n);
      const auto rows = mask.table_rows<true>(own, block.first, KEYS);
      earliest = min(earliest, rows.template stop_from<SIZE>(first, end).first());
    }
    first = earliest;
  }

  // By the queries' own walk, so that all blocks agree on which of them add to a tile of dQ.
  INLINE bool stops_here(const Params& p, const Block& block) {
    const auto walk = SparseWalk<KEYS>::untrimmed({p, block.sequence, head(p, block)}, first, SIZE);
    if (!walk.span.overlaps(block.first, KEYS)) return false;
    const auto tile = walk.tile_at(block.first);
    partial = tile.is_partial(), sees_later_keys = !tile.is_last();
    blocks_to_later_keys = u32(tile.ahead.first() - block.first) / KEYS;
    return tile.first == block.first;
  }
};
