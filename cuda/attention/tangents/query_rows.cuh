// What the kernels read of their queries. The host says whether a kernel READS_DOUT.
#pragma once
#include "attention/tangents/kv_source.cuh"
#include "attention/tangents/row_statistics.cuh"

// Of one head, from some query on.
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
