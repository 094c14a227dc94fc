// Softmax over keys that arrive a tile at a time, and its reconstruction from lse in the backward pass.
#pragma once

#include "attention/common/large_scores.h"
#include "attention/common/row_end.h"

namespace ua {

// Logits are subtracted before they are scaled, because the most negative finite bias times log2(e) would overflow.
UA_INLINE float exponential(float difference) {
  return sizeof(T) == 4 ? precise::exp2(difference * M_LOG2E_F) : fast::exp2(difference * M_LOG2E_F);
}

// `difference` is that of two rounded logits.
UA_INLINE float with_remainders(float difference, float first, float second) {
  return kRemainders ? difference + (first - second) : difference;
}

// The state of a lane's row.
struct OnlineSoftmax {
  float row_max = -INFINITY;
  float max_remainder = 0.0f;  // it is subtracted too, so that the largest weight is exactly 1
  float lane_sum = 0.0f;       // the row's lanes add theirs up once, at the end

  // Returns the factor for what was accumulated with earlier weights.
  UA_INLINE float update(Logits logits, thread Fragment& weights) thread {
    float new_max = row_max;
    UA_UNROLL for (int e = 0; e < kScores; ++e) new_max = max(new_max, logits.rounded.at[e]);
    new_max = max_over_row(new_max);
    const float shift = shift_of(new_max), remainder = kRemainders ? remainder_of(new_max, logits) : 0.0f;
    const float rescale = exponential(with_remainders(row_max - shift, max_remainder, remainder));
    float added = 0.0f;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      weights.at[e] = exponential(with_remainders(logits.rounded.at[e] - shift, logits.remainders.at[e], remainder));
      added += weights.at[e];
    }
    row_max = new_max;
    max_remainder = remainder;
    lane_sum = fma(lane_sum, rescale, added);
    return rescale;
  }

  // All lanes of the SIMD group must call it.
  UA_INLINE RowEnd finish(float sink) const thread {
    return finish_row(row_max, max_remainder, sum_over_row(lane_sum), sink);
  }

 private:
  UA_INLINE float remainder_of(float new_max, Logits logits) const thread {
    float remainder = row_max == new_max ? max_remainder : -INFINITY;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      if (logits.rounded.at[e] == new_max) remainder = max(remainder, logits.remainders.at[e]);
    }
    return max_over_row(remainder);
  }
};

// An lse from another backend, which rounds a huge logit differently, can lie below it by enough to overflow.
UA_INLINE float weight_of(float logit, float remainder, float lse, float lse_residual) {
  const float difference = (logit - lse) - (kRemainders ? lse_residual - remainder : lse_residual);
  return exponential(difference > 0.0f ? 0.0f : difference);
}

}  // namespace ua
