// A sparse mask: a table with an entry for each block of queries and keys, and a bit for each score of the blocks that
// are partly visible. `TileWalk` scans the table for the blocks to visit, and `Mask` asks about single scores.
#pragma once

#include "attention/common/sequence.h"

namespace ua {

constant constexpr int kBitBlock = 64;  // queries and keys of a block that has bits
constant constexpr int kFirstBits = 2;  // an entry from here on is the number of its bits. 1 is visible, and 0 hidden

// One head's table.
struct BlockMask {
  const device int* entries;
  int block_queries, block_keys;

  static UA_INLINE BlockMask of(const thread Arguments& args, Head head) {
    if (!kBlockMask) return {nullptr, 1, 1};
    const long first = head.sequence.index * args.block_batch_step + head.index * args.block_head_step;
    return {(const device int*)args.mask_blocks + first, kMaskBits ? kBitBlock : args.block_queries,
            kMaskBits ? kBitBlock : args.block_keys};
  }

  // Clears the bits of the scores that it hides. The others must lie within the arrays.
  template <bool kKeysOnRows>
  UA_INLINE uint hide(const thread Arguments& args, uint visible, Place<kKeysOnRows> place) const thread {
    const int width = kKeysOnRows ? block_queries : block_keys;
    int entry = 0, block_end = 0;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      if (((visible >> e) & 1) == 0) continue;
      const int query = place.query(e), key = place.key(e), column = kKeysOnRows ? query : key;
      if (column >= block_end) {
        entry = entries[long(query / block_queries) * args.key_blocks + key / block_keys];
        block_end = (column / width + 1) * width;
      }
      if (entry <= 0 || (kMaskBits && entry >= kFirstBits && !bit(args, entry, query, key))) visible ^= 1u << e;
    }
    return visible;
  }

 private:
  static UA_INLINE bool bit(const thread Arguments& args, int entry, int query, int key) {
    const long row = long(min(entry - kFirstBits, args.bit_blocks - 1)) * kBitBlock + query % kBitBlock;
    return ((uint(args.mask_bits[2 * row + key % kBitBlock / 32]) >> (key % 32)) & 1) != 0;
  }
};

// The entries that concern a threadgroup's rows: some rows of blocks, of one head's table or of several.
struct BlockScan {
  const device int* entries;
  int heads, rows;
  long head_step;
  int row_step, column_step;
  int block_columns;
  int lane;

  // For the queries from `low` to `high`, of `heads` heads from this one on.
  static UA_INLINE BlockScan over_keys(const thread Arguments& args, Head head, int heads, int low, int high,
                                       Thread t) {
    if (!kBlockMask) return {};
    const BlockMask mask = BlockMask::of(args, head);
    const int first = low / mask.block_queries, last = min(high, args.q_len - 1) / mask.block_queries;
    return {mask.entries + long(first) * args.key_blocks, args.block_head_step == 0 ? 1 : heads, last + 1 - first,
            args.block_head_step, args.key_blocks, 1, mask.block_keys, t.lane};
  }

  // For the keys from `low` to `high`.
  static UA_INLINE BlockScan over_queries(const thread Arguments& args, Head head, int low, int high, Thread t) {
    if (!kBlockMask) return {};
    const BlockMask mask = BlockMask::of(args, head);
    const int first = low / mask.block_keys, last = min(high, args.kv_len - 1) / mask.block_keys;
    return {mask.entries + first, 1, last + 1 - first, 0, 1, args.key_blocks, mask.block_queries, t.lane};
  }

  // The first of the columns whose block is not hidden from all rows, or their end.
  // All lanes of the SIMD group must call it: each looks at one of the next 32 blocks.
  UA_INLINE int first_visible(Range columns) const thread {
    if (columns.begin >= columns.end) return columns.end;
    const int end = (columns.end - 1) / block_columns + 1;
    for (int first = columns.begin / block_columns; first < end; first += kLanes) {
      const int own = first + lane, found = simd_min(own < end && is_visible(own) ? own : end);
      if (found < end) return max(found * block_columns, columns.begin);
    }
    return columns.end;
  }

 private:
  UA_INLINE bool is_visible(int block) const thread {
    int largest = 0;
    for (int head = 0; head < heads; ++head) {
      const device int* column = entries + head * head_step + long(block) * column_step;
      for (int row = 0; row < rows; ++row) largest = max(largest, column[long(row) * row_step]);
    }
    return largest > 0;
  }
};

}  // namespace ua
