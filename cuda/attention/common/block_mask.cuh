// A sparse mask: an entry for each block of queries and keys, and bits for the blocks that are partly visible
// (`mask_blocks` in problems.py). Tile walks do not read the entries, but a table that a pass has made of them.
#pragma once
#include "core/divisor.cuh"

// The table has a cell for each CELL queries and keys. A positive cell says that so many from it on, along its row, are
// wholly visible, and a negative one that so many are hidden. 0 is partly visible.
constexpr int CELL = 64, LONGEST_RUN = 127;
using Run = signed char;

// Where a walk stops: the first key (or query) of a tile, and in its lowest bit whether the mask hides nothing there.
struct Stop {
  int word;

  INLINE int first() const { return word & ~1; }
  INLINE bool is_unmasked() const { return word & 1; }
};

// The rows of the table that a block's own queries (or keys) lie in.
struct TableRows {
  const Run* cells;
  int length, count;

  // The first tile from `first` on in which anything is visible, or one from `end` on.
  // Tiles start on multiples of SIZE.
  template <int SIZE> INLINE Stop stop_from(int first, int end) const {
    while (first < end) {
      const int cell = u32(first) / CELL;
      int least = LONGEST_RUN, most = -LONGEST_RUN;
      _Pragma("unroll 2") for (int row = 0; row < count; ++row) {
        int run;  // a pointer that has passed through shared memory would otherwise take a generic load
        asm volatile("ld.global.s8 %0, [%1];" : "=r"(run) : "l"(cells + i64(row) * length + cell));
        least = min(least, run), most = max(most, run);
      }
      const int hidden_end = (cell - most) * CELL;
      if (hidden_end < first + SIZE) return {first | (cell + least) * CELL >= first + SIZE};
      first = u32(hidden_end) / SIZE * SIZE;
    }
    return {first + first % 2};
  }
};

// 16 queries and 16 keys that start on multiples of 16, and so lie in one block.
struct MaskPiece {
  const u16* bits;  // of the block's first query, or null
  bool is_visible;

  INLINE bool shows(int i, int j) const { return bits ? bits[i % 64u * 4] >> j % 16u & 1 : is_visible; }
};

// `head` is a head of the mask, from `head_for`.
struct BlockMask {
  BLOCK_MASK_FIELDS

  INLINE i64 head_for(int sequence, int query_head) const {
    return i64(min(sequence, batch - 1)) * heads + min(query_head, heads - 1);
  }

  INLINE int entry(i64 head, int row, int column) const { return entries[(head * rows + row) * columns + column]; }
  INLINE bool has_bits(int entry) const { return entry > 1 && bits; }
  INLINE const u16* bits_of(int entry) const { return bits + min(entry - 2, bit_blocks - 1) * i64(64 * 4); }

  // These two are of query i and key j, which may lie past the arrays' ends.
  INLINE int entry_at(i64 head, int i, int j) const {
    return entry(head, min(block_queries.quotient(i), rows - 1), min(block_keys.quotient(j), columns - 1));
  }
  INLINE MaskPiece piece(i64 head, int i, int j) const {
    const int own = entry_at(head, i, j);
    return {has_bits(own) ? bits_of(own) + j % 64u / 16 : nullptr, own > 0};
  }

  INLINE i64 cells_of_head() const { return i64(query_cells) * key_cells; }

  // For `count` queries from query `first`, or with OF_KEYS for keys. The first must lie within the array.
  template <bool OF_KEYS = false> INLINE TableRows table_rows(i64 head, int first, int count) const {
    const int top = u32(first) / CELL, end = min(ceil_div<u32>(first + count, CELL), OF_KEYS ? key_cells : query_cells);
    const int length = OF_KEYS ? query_cells : key_cells;
    return {(OF_KEYS ? table_by_keys : table) + head * cells_of_head() + i64(top) * length, length, end - top};
  }
};
