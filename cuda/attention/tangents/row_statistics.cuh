// What the backward kernels know of each query's softmax. The host says whether a kernel READS_STATISTICS.
#pragma once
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
struct StatisticsRows {
  const RowStatistics* first;
  int count;

  static INLINE StatisticsRows of(const Head& head, int i) {
    return {head.p.statistics + head.sequence.row_index(head.p, head.index, i), head.sequence.q_len - i};
  }
  INLINE RowStatistics operator[](int row) const { return row < count ? first[row] : RowStatistics{}; }
};
