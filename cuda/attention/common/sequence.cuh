// Where one sequence lies in the arrays, and which keys its queries see by position.
// Every value that comes from device memory is clamped here, so none can lead outside an array.
#pragma once
#include "attention/common/params.cuh"

// Whether a sequence can be shorter than its array.
constexpr bool RAGGED = PACKED || LENGTHS;

// Whether a pass has filled `mask_spans`, from the mask or else from the bias. A span is for SPAN_ROWS queries.
constexpr bool SPANS = MASK || BIAS_SPANS;
constexpr int SPAN_ROWS = 64;

struct Range { int begin, end; };

struct Sequence {
  int index;
  int q_start, k_start;  // first token in the arrays; queries and keys are counted from there
  int q_len, kv_len;     // what takes part. Beyond it nothing may be used
  int q_rows, kv_rows;   // what must be written. Between length and rows that is zeros
  int offset;            // query i stands at position i + offset
  int first, last;       // and sees keys i + first to i + last, where BOUND_LEFT and BOUND_RIGHT say so

  // Packed arrays have one more sequence, number `batch`: the tokens past the last sum. Its lengths are 0.
  static INLINE Sequence of(const Params& p, int index) {
    Sequence s{index, 0, 0, p.q_len, p.kv_len, p.q_len, p.kv_len};
    const bool real = !PACKED || index < p.batch;
    if constexpr (PACKED) {
      s.q_start = clamp(p.cu_seqlens_q[index], 0, p.q_len);
      if constexpr (!PAGED) s.k_start = clamp(p.cu_seqlens_k[index], 0, p.kv_len);
      s.q_rows = (real ? clamp(p.cu_seqlens_q[index + 1], s.q_start, p.q_len) : p.q_len) - s.q_start;
      if constexpr (!PAGED)
        s.kv_rows = (real ? clamp(p.cu_seqlens_k[index + 1], s.k_start, p.kv_len) : p.kv_len) - s.k_start;
      else if (real && p.kv_lengths) s.kv_rows = clamp(p.kv_lengths[index], 0, p.kv_len);
      s.q_len = real ? s.q_rows : 0;
      s.kv_len = real ? s.kv_rows : 0;
    } else if constexpr (LENGTHS) {
      if (p.q_lengths) s.q_len = clamp(p.q_lengths[index], 0, p.q_len);
      if (p.kv_lengths) s.kv_len = clamp(p.kv_lengths[index], 0, p.kv_len);
    }
    constexpr int FARTHEST = (1 << 30) - 1;
    s.offset = s.kv_len - s.q_len;
    if (OFFSET && real) s.offset = p.q_offsets ? clamp(p.q_offsets[index], -FARTHEST, FARTHEST) : p.q_offset;
    s.first = int(clamp<i64>(i64(s.offset) - p.window_left, -s.q_len, s.kv_len));
    s.last = int(clamp<i64>(i64(s.offset) + p.window_right, -s.q_len, s.kv_len));
    return s;
  }

  INLINE int batch() const { return PACKED ? 0 : index; }  // along the arrays' first axis

  template <class T> INLINE T* query_row(const Strided<T>& x, int head, int i) const {
    return x.row(batch(), head, q_start + i);
  }
  template <class T> INLINE T* key_row(const Strided<T>& x, int head, int j) const {
    return x.row(batch(), head, k_start + j);
  }

  // Of query i in lse, dlse and delta.
  INLINE i64 row_index(const Params& p, int head, int i) const {
    return (i64(batch()) * p.heads + head) * p.q_len + q_start + i;
  }

  // Neither looks at whether the query or key that it is given exists. `begin` may be negative.
  INLINE Range keys_of(int i) const {
    return {BOUND_LEFT ? i + first : 0, BOUND_RIGHT ? min(kv_len, i + last + 1) : kv_len};
  }
  INLINE Range queries_of(int j) const {
    return {BOUND_RIGHT ? j - last : 0, BOUND_LEFT ? min(q_len, j - first + 1) : q_len};
  }

  // The queries that may see any of `count` keys from key j.
  INLINE Range queries_for(int j, int count) const {
    if (j >= kv_len) return {0, 0};
    return {max(queries_of(j).begin, 0), queries_of(min(j + count, kv_len) - 1).end};
  }
};

// One query head of one sequence.
struct Head {
  const Params& p;
  Sequence sequence;
  int index;
  int mask_entry = p.mask_entry(sequence.index), bias_entry = p.bias_entry(sequence.index);

  INLINE int kv_index() const { return index / p.group; }
  INLINE i64 in_block_mask() const { return p.block_mask->head_for(sequence.index, index); }
  INLINE Wide sink() const { return SINKS && (!PACKED || sequence.index < p.batch) ? p.sinks[index] : -Wide(INF); }

  // Of the mask or the bias. Queries and keys past the array's ends are allowed.
  template <class T> INLINE T element_of(const Strided<const T>& x, int entry, int i, int j) const {
    return x.row(entry, index, min(i, p.q_len - 1))[min(j, p.kv_len - 1) * x.strides[3]];
  }
};

struct TilePlace { int sequence, first; };

// The last sequence whose `key` is at most `bound`, where keys rise from 0. It may be the one past the last sum.
template <class Key> INLINE int last_sequence_up_to(const Params& p, int bound, Key key) {
  int low = 0, high = p.batch;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (key(middle) <= bound) low = middle;
    else high = middle - 1;
  }
  return low;
}

// Tile number `slot` among the tiles of one head, as `heads_and_tiles` counts them. `sums` and `tokens` are the
// queries' or the keys', and each token is PER_TOKEN rows. Packed sequence b owns the slots from start / TILE + b on,
// which is enough for it and may be one too many: `first` then lies beyond its rows.
template <int TILE, int PER_TOKEN = 1>
INLINE TilePlace locate_tile(const Params& p, const int* sums, int tokens, int slot) {
  if constexpr (PACKED) {
    auto first_slot = [&](int b) { return b == 0 ? 0 : clamp(sums[b], 0, tokens) * PER_TOKEN / TILE + b; };
    const int sequence = last_sequence_up_to(p, slot, first_slot);
    return {sequence, (slot - first_slot(sequence)) * TILE};
  } else {
    const int per_sequence = ceil_div(tokens, TILE);
    return {slot / per_sequence, slot % per_sequence * TILE};
  }
}
