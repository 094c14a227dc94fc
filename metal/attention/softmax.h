// Softmax over keys that arrive a tile at a time, and its reconstruction from lse in the backward pass.
#pragma once

#include "attention/row_end.h"
#include "attention/slab.h"

namespace ua {

// Logits are subtracted before they are scaled, because the most negative finite bias times log2(e) would overflow.
UA_INLINE float exponential(float difference) {
  return sizeof(T) == 4 ? precise::exp2(difference * M_LOG2E_F) : fast::exp2(difference * M_LOG2E_F);
}

// The state of a lane's row.
struct OnlineSoftmax {
  float top = -INFINITY;  // the largest logit so far
  float sum = 0.0f;       // this lane's share; the row's lanes add up once, at the end

  // Logits become weights. Returns the factor for what was accumulated with earlier weights.
  UA_INLINE float update(thread Scores& scores) thread {
    float highest = top;
    UA_UNROLL for (int e = 0; e < kScores; ++e) highest = max(highest, scores.at[e]);
    highest = row_max(highest);
    const float base = base_of(highest), shrink = exponential(top - base);
    float added = 0.0f;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      scores.at[e] = exponential(scores.at[e] - base);
      added += scores.at[e];
    }
    top = highest;
    sum = fma(sum, shrink, added);
    return shrink;
  }
};

// An lse from another backend, which rounds a huge logit differently, can lie below it by enough to overflow.
UA_INLINE float weight_of(float logit, float lse, float lse_residual) {
  const float difference = (logit - lse) - lse_residual;
  return exponential(difference > 0.0f ? 0.0f : difference);
}

}  // namespace ua
