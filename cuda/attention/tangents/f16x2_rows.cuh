// What the kernels read of their queries and keys, once passes/to_f16x2.cu has converted each array and each tangent.
// They have descales of their own, so a tangent may be of any size beside its value.
#pragma once
#include "attention/sm90/f16x2_product.cuh"
#include "attention/tangents/row_statistics.cuh"

// Of one head, from some token on. Both arrays are dense.
template <int DIM> struct F16x2Rows {
  static constexpr int WIDTH = PARTS * part_columns(DIM);
  Rows<Half> parts;
  const TokenNote* notes;

  static INLINE F16x2Rows of(Half* parts, const TokenNote* notes, i64 first, int count) {
    return {{parts + first * WIDTH, WIDTH, count}, notes + first};
  }
};

template <int DIM, bool MOVE> struct DualRows { F16x2Rows<DIM> value, tangent; };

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

struct QueryRows {
  Head head;
  DualRows<HEAD_DIM, TQ> q;
  DualRows<VALUE_DIM, false> dout;
  StatisticsRows statistics;

  static INLINE QueryRows of(const Head& head, int i) {
    const Params& p = head.p;
    const i64 first = head.sequence.row_index(p, head.index, i);
    const int count = head.sequence.q_len - i;
    using Q = F16x2Rows<HEAD_DIM>;
    return {head,
            {Q::of(p.q_parts, p.q_notes, first, count), Q::of(p.tq_parts, p.tq_notes, first, count)},
            {F16x2Rows<VALUE_DIM>::of(p.dout_parts, p.dout_notes, first, count)},
            StatisticsRows::of(head, i)};
  }
  INLINE const auto& q_or_k() const { return q; }
  INLINE const auto& dout_or_v() const { return dout; }
};
