// What the kernels read of their queries. The host says whether a kernel READS_DOUT and READS_STATISTICS.
#pragma once
#include "attention/tangents/kv_source.cuh"
#include "attention/tangents/score_function.cuh"

// A weight that is 0 has no tangent, whatever that of its logit is.
INLINE Dual exp_of(Dual x) {
  const Wide weight = fast_exp(x.value);
  return {weight, weight == 0 ? 0 : weight * x.tangent};
}

// A row's lse and delta, each in two parts: that of its heaviest key, and the rest. So the heaviest key's own terms
// cancel exactly, as does all that the keys have in common. A row without weights is all zeros.
struct alignas(16) RowStatistics {
  Dual top, inverse_sum;        // the largest logit, and 1 / Σ exp(logit - top)
  Dual top_dweight, rest_of_delta;

  INLINE Dual weight(Dual logit) const {
    const Dual exponent = logit - top;
    return exp_of({min(exponent.value, Wide(0)), exponent.tangent}) * inverse_sum;
  }
  INLINE Dual dlogit(Dual weight, Dual dweight) const { return weight * ((dweight - top_dweight) - rest_of_delta); }
};

// Of one head, from some query on.
struct QueryRows {
  DualRows<HEAD_DIM, TQ> q;
  DualRows<VALUE_DIM, false> dout;
  Rows<RowStatistics> all_statistics;

  static INLINE QueryRows of(const Head& head, int i) {
    const Params& p = head.p;
    const Sequence& sequence = head.sequence;
    auto rows = [&](const Strided<Element>& x) { return query_rows(sequence, x, head.index, i); };
    RowStatistics* statistics = p.statistics + sequence.row_index(p, head.index, i);
    return {{rows(p.q), rows(p.tq)}, {rows(p.dout)}, {statistics, 1, sequence.q_len - i}};
  }

  INLINE RowStatistics statistics(int row) const {
    return row < all_statistics.count ? *all_statistics[row] : RowStatistics{};
  }
};
