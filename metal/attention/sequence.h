// Where one sequence lies in the arrays, and which keys its queries see by position.
// Lengths and offsets from device memory are clamped here, and cu_seqlens in packing.metal, so none can lead outside
// an array.
#pragma once

#include "attention/slab.h"

namespace ua {

struct Range {
  int begin, end;
};

struct Sequence {
  int index;
  int q_start, k_start;  // first token in the arrays; queries and keys are counted from there
  int q_len, kv_len;     // what takes part. Beyond it nothing may be used
  int q_rows, kv_rows;   // what must be written. Between length and rows that is zeros
  int offset;            // query i stands at position i + offset
  int first, last;       // and sees keys i + first to i + last

  // Packed arrays have one more sequence, number `batch`: the tokens past the last sum. Its lengths are 0.
  static UA_INLINE Sequence of(const thread Arguments& args, int index) {
    constexpr int kFarthest = (1 << 30) - 1;
    Sequence s = {index, 0, 0, args.q_len, args.kv_len, args.q_len, args.kv_len, 0, 0, 0};
    const bool real = index < args.batch;
    if (kPacked) {
      s.q_start = int(args.cu_seqlens_q[index]);
      s.k_start = int(args.cu_seqlens_k[index]);
      s.q_rows = (real ? int(args.cu_seqlens_q[index + 1]) : args.q_len) - s.q_start;
      s.kv_rows = (real ? int(args.cu_seqlens_k[index + 1]) : args.kv_len) - s.k_start;
      s.q_len = real ? s.q_rows : 0;
      s.kv_len = real ? s.kv_rows : 0;
    }
    if (kQLengths) s.q_len = clamp(int(args.q_lengths[index]), 0, args.q_len);
    if (kKvLengths) s.kv_len = clamp(int(args.kv_lengths[index]), 0, args.kv_len);
    s.offset = args.has_q_offset ? args.q_offset : s.kv_len - s.q_len;
    if (kQOffsets && real) s.offset = clamp(int(args.q_offsets[index]), -kFarthest, kFarthest);
    s.first = int(min(max(long(s.offset) - args.window_left, long(-s.q_len)), long(s.kv_len)));
    s.last = int(min(max(long(s.offset) + args.window_right, long(-s.q_len)), long(s.kv_len)));
    return s;
  }

  // Along the arrays' first axis.
  UA_INLINE int batch() const thread { return kPacked ? 0 : index; }

  template <int Dim>
  UA_INLINE Rows<Dim> query_rows(View<const T> x, int head, int end) const thread {
    return Rows<Dim>::of(x, batch(), head, q_start, end);
  }

  template <int Dim>
  UA_INLINE Rows<Dim> key_rows(View<const T> x, int head, int end) const thread {
    return Rows<Dim>::of(x, batch(), head, k_start, end);
  }

  // The keys that any of the queries from `top` to `bottom` may see. If there are none, `end <= begin`.
  UA_INLINE Range keys_for(int top, int bottom) const thread {
    if (top >= q_len) return {0, 0};
    return {max(top + first, 0), min(min(bottom, q_len - 1) + last + 1, kv_len)};
  }

  UA_INLINE Range queries_for(int top, int bottom) const thread {
    if (top >= kv_len) return {0, 0};
    return {max(top - last, 0), min(min(bottom, kv_len - 1) - first + 1, q_len)};
  }
};

struct TilePlace {
  int sequence, first_row;
};

// Tile number `slot` of a head, where each token makes `rows_per_token` rows and `sums` are the queries' or the keys'.
// Packed sequence b owns the slots from its first row / kTileRows + b on, which is enough for it and may be one too
// many: `first_row` then lies beyond its rows.
template <class Sum>
UA_INLINE TilePlace locate_tile(const thread Arguments& args, const device Sum* sums, int rows_per_token, int slot,
                                Thread t) {
  if (!kPacked) return {int(t.group.z), slot * kTileRows};
  int low = 0, low_slot = 0;
  for (int high = args.batch; low < high;) {
    const int middle = (low + high + 1) / 2;
    const int middle_slot = int(sums[middle]) * rows_per_token / kTileRows + middle;
    if (middle_slot <= slot) {
      low = middle;
      low_slot = middle_slot;
    } else {
      high = middle - 1;
    }
  }
  return {low, (slot - low_slot) * kTileRows};
}

// The rows of a threadgroup that owns queries. They run through the query heads of KV head `t.group.y` first and the
// tokens second, so a tile of keys that is loaded once serves the whole group.
struct QueryTile {
  Sequence sequence;
  Range keys;
  int kv_head;
  int head, query;  // the lane's

  // Later queries see more keys under `causal`, so they start first, and short tiles fill the GPU's last wave.
  static UA_INLINE QueryTile of(const thread Arguments& args, int number, int tiles, Thread t) {
    const TilePlace place = locate_tile(args, args.cu_seqlens_q, args.group, tiles - 1 - number, t);
    const Sequence sequence = Sequence::of(args, place.sequence);
    const Range keys = sequence.keys_for(place.first_row / args.group, (place.first_row + kTileRows - 1) / args.group);
    const int row = place.first_row + Seat::of(t).row, kv_head = int(t.group.y);
    return {sequence, keys, kv_head, kv_head * args.group + row % args.group, row / args.group};
  }

  template <int Dim>
  UA_INLINE Operand<Dim> load(View<const T> x, Seat seat) const thread {
    return Operand<Dim>::load(sequence.query_rows<Dim>(x, head, sequence.q_len), query, seat);
  }

  template <class Element>
  UA_INLINE device Element* row_of(View<Element> x) const thread {
    return x.at(sequence.batch(), head, sequence.q_start + query);
  }
};

}  // namespace ua
