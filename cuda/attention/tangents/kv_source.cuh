// The KV source of keys and values that have tangents.
#pragma once
#include "attention/common/kv_source.cuh"
#if F16X2_TILES
#include "attention/tangents/f16x2_rows.cuh"
template <int DIM> using OperandRows = F16x2Rows<DIM>;
#else
template <int DIM> using OperandRows = Rows<Element>;
#endif

// Rows of DIM elements, and their tangents if they MOVE.
template <int DIM, bool MOVE> struct DualRows { OperandRows<DIM> value, tangent; };

// The keys and values of one KV head, from some key on.
#if F16X2_TILES
struct KeyRows {
  Head head;  // the first of those that read them
  DualRows<HEAD_DIM, TK> k;
  DualRows<VALUE_DIM, TV> v;

  static INLINE KeyRows of(const Params& p, const Sequence& sequence, int head, int j) {
    const i64 first = (i64(sequence.batch()) * p.kv_heads + head) * p.kv_len + sequence.k_start + j;
    const int count = sequence.kv_len - j;
    using K = F16x2Rows<HEAD_DIM>;
    using V = F16x2Rows<VALUE_DIM>;
    return {{p, sequence, head * p.group},
            {K::of(p.k_parts, p.k_notes, first, count), K::of(p.tk_parts, p.tk_notes, first, count)},
            {V::of(p.v_parts, p.v_notes, first, count), V::of(p.tv_parts, p.tv_notes, first, count)}};
  }
  INLINE const auto& q_or_k() const { return k; }
  INLINE const auto& dout_or_v() const { return v; }
};
#else
struct KeyRows {
  DualRows<HEAD_DIM, TK> k;
  DualRows<VALUE_DIM, TV> v;

  static INLINE KeyRows of(const Params& p, const Sequence& sequence, int head, int j) {
    const KvSource kv{p, sequence, head};
    return {{kv.keys(j), key_rows(sequence, p.tk, head, j)}, {kv.values(j), key_rows(sequence, p.tv, head, j)}};
  }
};
#endif
