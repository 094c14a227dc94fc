// Where one sequence lies in the arrays, and which keys its queries see by position.
// Lengths and offsets from device memory are clamped here, and cu_seqlens in passes/packing.metal, so none can lead
// outside an array.
#pragma once

#include "attention/common/tokens.h"

namespace ua {

// It is empty if `end <= begin`.
struct Range {
  int begin, end;
};

struct Sequence {
  int index;
  int q_start, k_start;  // its first token in the arrays; queries and keys are counted from there
  int q_len, kv_len;     // the tokens that take part. Nothing past them may reach a result
  int q_rows, kv_rows;   // the rows of results that must be written: zeros from the length on
  int offset;            // query i stands at position i + offset
  int first, last;       // and sees keys i + first to i + last

  // Packed arrays have one more sequence, number `batch`: the tokens past the last of cu_seqlens. Its lengths are 0.
  static UA_INLINE Sequence of(const thread Arguments& args, int index) {
    constexpr int kFarthest = (1 << 30) - 1;
    Sequence s = {index, 0, 0, args.q_len, args.kv_len, args.q_len, args.kv_len, 0, 0, 0};
    const bool real = index < args.batch;
    if (kPacked) {
      s.q_start = int(args.cu_seqlens_q[index]);
      s.q_rows = (real ? int(args.cu_seqlens_q[index + 1]) : args.q_len) - s.q_start;
      s.q_len = real ? s.q_rows : 0;
    }
    if (kPackedKeys) {
      s.k_start = int(args.cu_seqlens_k[index]);
      s.kv_rows = (real ? int(args.cu_seqlens_k[index + 1]) : args.kv_len) - s.k_start;
    }
    if (kPacked) s.kv_len = real ? s.kv_rows : 0;
    if (kQLengths) s.q_len = clamp(int(args.q_lengths[index]), 0, args.q_len);
    if (kKvLengths && (real || !kPacked)) s.kv_len = clamp(int(args.kv_lengths[index]), 0, args.kv_len);
    s.offset = args.has_q_offset ? args.q_offset : s.kv_len - s.q_len;
    if (kQOffsets && real) s.offset = clamp(int(args.q_offsets[index]), -kFarthest, kFarthest);
    s.first = int(min(max(long(s.offset) - args.window_left, long(-s.q_len)), long(s.kv_len)));
    s.last = int(min(max(long(s.offset) + args.window_right, long(-s.q_len)), long(s.kv_len)));
    return s;
  }

  // Along the arrays' first axis.
  UA_INLINE int batch() const thread { return kPacked ? 0 : index; }

  // The keys that any of the queries from `low` to `high` may see.
  UA_INLINE Range keys_for(int low, int high) const thread {
    if (low >= q_len) return {0, 0};
    return {max(low + first, 0), min(min(high, q_len - 1) + last + 1, kv_len)};
  }

  UA_INLINE Range queries_for(int low, int high) const thread {
    if (low >= kv_len) return {0, 0};
    return {max(low - last, 0), min(min(high, kv_len - 1) - first + 1, q_len)};
  }
};

// One query head of one sequence.
struct Head {
  Sequence sequence;
  int index;

  // Its tokens of q or dout, up to `end`.
  template <int Dim>
  UA_INLINE Tokens<Dim> tokens(View<const T> x, int end) const thread {
    return Tokens<Dim>::of(x, sequence.batch(), index, sequence.q_start, end);
  }

  // In a dense [B, H, Tq] array such as lse. A query past the array's end gets the last row.
  UA_INLINE long row_index(const thread Arguments& args, int query) const thread {
    return (long(sequence.batch()) * args.heads + index) * args.q_len + min(sequence.q_start + query, args.q_len - 1);
  }

  // The logit of its sink, or -inf. The tokens past the last packed sequence have none.
  UA_INLINE float sink(const thread Arguments& args) const thread {
    return kSinks && sequence.index < args.batch ? args.sinks[index] : -INFINITY;
  }
};

}  // namespace ua
