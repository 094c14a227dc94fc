// Which rows a threadgroup owns. The grid is (tiles of rows, KV heads, batch).
#pragma once

#include "attention/common/tile_walk.h"

namespace ua {

struct TileStart {
  int sequence, first_row;
};

// Finds tile number `slot` of a KV head, where each token makes `rows_per_token` rows.
// Packed sequence b owns the slots from (its first row / kTileRows + b) on. That is enough for it, and may be one too
// many: `first_row` then lies beyond its rows.
template <class Index>
UA_INLINE TileStart locate_tile(const thread Arguments& args, const device Index* cu_seqlens, int rows_per_token,
                                int slot, Thread t) {
  if (!kPacked) return {int(t.group.z), slot * kTileRows};
  int low = 0, low_slot = 0;
  for (int high = args.batch; low < high;) {
    const int middle = (low + high + 1) / 2;
    const int middle_slot = int(cu_seqlens[middle]) * rows_per_token / kTileRows + middle;
    if (middle_slot <= slot) {
      low = middle;
      low_slot = middle_slot;
    } else {
      high = middle - 1;
    }
  }
  return {low, (slot - low_slot) * kTileRows};
}

// Rows that are queries. They run through the query heads of a KV head first and the tokens second, so a tile of keys
// that is loaded once serves the whole group.
struct QueryTile {
  Head head;  // the lane's
  int query;  // the lane's
  int kv_head;
  TileWalk walk;

  // Later queries see more keys under `causal`, so they start first, and short tiles fill the GPU's last wave.
  static UA_INLINE QueryTile of(const thread Arguments& args, int number, Thread t) {
    const TileStart start = locate_tile(args, args.cu_seqlens_q, args.group, args.tiles - 1 - number, t);
    const Sequence sequence = Sequence::of(args, start.sequence);
    const int low = start.first_row / args.group, high = (start.first_row + kTileRows - 1) / args.group;
    const int row = start.first_row + Lane::of(t).row, kv_head = int(t.group.y);
    const Head head = {sequence, kv_head * args.group + row % args.group};
    return {head, row / args.group, kv_head, TileWalk::over_keys(sequence, low, high)};
  }

  UA_INLINE bool takes_part() const thread { return query < head.sequence.q_len; }
  UA_INLINE bool is_written() const thread { return query < head.sequence.q_rows; }

  template <int Dim>
  UA_INLINE Operand<Dim> load(View<const T> x, Lane lane) const thread {
    return Operand<Dim>::load(head.tokens<Dim>(x, head.sequence.q_len).token(query), lane);
  }

  template <class Element>
  UA_INLINE device Element* row_of(View<Element> x, int first_batch = 0) const thread {
    return x.at(first_batch + head.sequence.batch(), head.index, head.sequence.q_start + query);
  }
};

// Rows that are keys.
struct KeyTile {
  Sequence sequence;
  int key;  // the lane's
  int kv_head;
  TileWalk walk;

  static UA_INLINE KeyTile of(const thread Arguments& args, int number, Thread t) {
    const TileStart start = locate_tile(args, args.cu_seqlens_k, 1, number, t);
    const Sequence sequence = Sequence::of(args, start.sequence);
    const TileWalk walk = TileWalk::over_queries(sequence, start.first_row, start.first_row + kTileRows - 1);
    return {sequence, start.first_row + Lane::of(t).row, int(t.group.y), walk};
  }

  UA_INLINE bool takes_part() const thread { return key < sequence.kv_len; }
  UA_INLINE bool is_written() const thread { return key < sequence.kv_rows; }

  template <class Element>
  UA_INLINE device Element* row_of(View<Element> x) const thread {
    return x.at(sequence.batch(), kv_head, sequence.k_start + key);
  }
};

}  // namespace ua
