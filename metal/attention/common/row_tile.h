// Which rows a threadgroup owns. The grid is (tiles of rows, KV heads, entries) of one piece.
#pragma once

#include "attention/common/piece.h"
#include "attention/common/tile_walk.h"
#include "attention/common/token_tile.h"

namespace ua {

struct TileStart {
  int sequence, first_row;
};

// Finds tile number `slot` of a KV head, where each token makes `rows_per_token` rows.
// Packed sequence b owns the slots from (its first row / kTileRows + b) on. That is enough for it, and may be one too
// many: `first_row` then lies beyond its rows.
template <class Index>
UA_INLINE TileStart locate_tile(const thread Arguments& args, const device Index* cu_seqlens, int rows_per_token,
                                int slot, int batch) {
  if (!kPacked) return {batch, slot * kTileRows};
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
  static UA_INLINE QueryTile of(const thread Arguments& args, int batch, Thread t) {
    const int slot = args.end_slot - 1 - int(t.group.x);
    const TileStart start = locate_tile(args, args.cu_seqlens_q, args.group, slot, batch);
    const Sequence sequence = Sequence::of(args, start.sequence);
    const int low = start.first_row / args.group, high = (start.first_row + kTileRows - 1) / args.group;
    const int row = start.first_row + Lane::of(t).row, kv_head = args.first_head / args.group + int(t.group.y);
    const Head head = {sequence, kv_head * args.group + row % args.group};
    const TileWalk walk = TileWalk::over_keys(args, {sequence, kv_head * args.group}, args.group, low, high, t);
    const bool is_ours = Piece::has_tokens(args, sequence.q_start + low, sequence.q_start + high);
    return {head, row / args.group, kv_head, is_ours ? walk : TileWalk{}};
  }

  UA_INLINE bool takes_part() const thread { return query < head.sequence.q_len; }

  UA_INLINE bool is_written(const thread Arguments& args) const thread {
    const int token = head.sequence.q_start + query;
    return query < head.sequence.q_rows && Piece::has_tokens(args, token, token);
  }

  // All lanes of the SIMD group must call it.
  template <int Dim>
  UA_INLINE Operand<Dim> load(View<const T> x, Lane lane) const thread {
    return for_products(Operand<Dim>::load(head.tokens<Dim>(x, head.sequence.q_len).token(query), lane), lane);
  }

  template <class Element>
  UA_INLINE device Element* row_of(const thread Arguments& args, View<Element> x, int first_batch = 0) const thread {
    return Piece::row_of(args, x, first_batch + head.sequence.batch(), head.index, head.sequence.q_start + query);
  }
};

// Rows that are keys.
struct KeyTile {
  Sequence sequence;
  int first_key;
  int key;  // the lane's
  int kv_head;

  static UA_INLINE KeyTile of(const thread Arguments& args, int batch, Thread t) {
    const TileStart start = locate_tile(args, args.cu_seqlens_k, 1, args.first_slot + int(t.group.x), batch);
    const int kv_head = args.first_head + int(t.group.y);
    return {Sequence::of(args, start.sequence), start.first_row, start.first_row + Lane::of(t).row, kv_head};
  }

  // Over the queries of one head of the group.
  UA_INLINE TileWalk walk(const thread Arguments& args, Head head, Thread t) const thread {
    const int last_key = first_key + kTileRows - 1;
    const bool is_ours = Piece::has_tokens(args, sequence.k_start + first_key, sequence.k_start + last_key);
    return is_ours ? TileWalk::over_queries(args, head, first_key, last_key, t) : TileWalk{};
  }

  UA_INLINE bool takes_part() const thread { return key < sequence.kv_len; }

  UA_INLINE bool is_written(const thread Arguments& args) const thread {
    return key < sequence.kv_rows && Piece::has_tokens(args, sequence.k_start + key, sequence.k_start + key);
  }

  template <class Element>
  UA_INLINE device Element* row_of(const thread Arguments& args, View<Element> x) const thread {
    return Piece::row_of(args, x, sequence.batch(), kv_head, sequence.k_start + key);
  }
};

}  // namespace ua
