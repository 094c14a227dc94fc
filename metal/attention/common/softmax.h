// Softmax over keys that arrive a tile at a time, and its reconstruction from lse in the backward pass.
#pragma once

#include "attention/common/fragment.h"
#include "attention/common/row_end.h"

namespace ua {

// Logits are subtracted before they are scaled, because the most negative finite bias times log2(e) would overflow.
UA_INLINE float exponential(float difference) {
  return sizeof(T) == 4 ? precise::exp2(difference * M_LOG2E_F) : fast::exp2(difference * M_LOG2E_F);
}

// The state of a lane's row.
struct OnlineSoftmax {
  float row_max = -INFINITY;
  float lane_sum = 0.0f;  // the row's lanes add theirs up once, at the end

  // Logits become weights. Returns the factor for what was accumulated with earlier weights.
  UA_INLINE float update(thread Fragment& scores) thread {
    float new_max = row_max;
    UA_UNROLL for (int e = 0; e < kScores; ++e) new_max = max(new_max, scores.at[e]);
    new_max = max_over_row(new_max);
    const float shift = shift_of(new_max), rescale = exponential(row_max - shift);
    float added = 0.0f;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      scores.at[e] = exponential(scores.at[e] - shift);
      added += scores.at[e];
    }
    row_max = new_max;
    lane_sum = fma(lane_sum, rescale, added);
    return rescale;
  }

  // All lanes of the SIMD group must call it.
  UA_INLINE RowEnd finish(float sink) const thread { return finish_row(row_max, sum_over_row(lane_sum), sink); }
};

// An lse from another backend, which rounds a huge logit differently, can lie below it by enough to overflow.
UA_INLINE float weight_of(float logit, float lse, float lse_residual) {
  const float difference = (logit - lse) - lse_residual;
  return exponential(difference > 0.0f ? 0.0f : difference);
}

}  // namespace ua
