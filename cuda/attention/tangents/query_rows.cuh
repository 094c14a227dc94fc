// What the kernels read of their queries. The host says whether a kernel READS_DOUT.
#pragma once
#include "attention/tangents/kv_source.cuh"
#include "attention/tangents/row_statistics.cuh"

// Of one head, from some query on.
#if F16X2_TILES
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
#else
struct QueryRows {
  DualRows<HEAD_DIM, TQ> q;
  DualRows<VALUE_DIM, false> dout;
  StatisticsRows statistics;

  static INLINE QueryRows of(const Head& head, int i) {
    const Params& p = head.p;
    auto rows = [&](const Strided<Element>& x) { return query_rows(head.sequence, x, head.index, i); };
    return {{rows(p.q), rows(p.tq)}, {rows(p.dout)}, StatisticsRows::of(head, i)};
  }
};
#endif
