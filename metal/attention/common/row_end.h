// The last step of a row's softmax, where its sink joins in.
#pragma once

#include "core/kernel.h"

namespace ua {

struct RowEnd {
  float factor;  // normalises what was summed with weights of exp(logit - the keys' row_max)
  float row_max, row_sum;
  float max_remainder;  // of the largest logit (large_scores.h)

  UA_INLINE float lse_above_max() const thread { return max_remainder + precise::log(row_sum); }
  UA_INLINE float lse() const thread { return row_max + lse_above_max(); }
  UA_INLINE float sum_with_remainder() const thread { return row_sum * precise::exp(max_remainder); }

  // Of the KV split whose sum of exp(logit - shift) is `weight`. A split that has all the weight gets exactly 1, which
  // a product with the sum's reciprocal can miss.
  UA_INLINE float share(float weight, float shift) const thread {
    return row_max == shift && weight == row_sum ? 1.0f : weight * factor;
  }
};

// `row_sum` is the sum of exp(logit - the largest): 0 if no key was visible. Without a sink, `sink` is -inf.
UA_INLINE RowEnd finish_row(float row_max, float max_remainder, float row_sum, float sink) {
  if (row_sum == 0.0f) return {0.0f, sink, 1.0f, 0.0f};
  const float new_max = max(row_max, sink), new_remainder = sink > row_max ? 0.0f : max_remainder;
  const float rescale = precise::exp((row_max - new_max) + (max_remainder - new_remainder));
  const float total = row_sum * rescale + precise::exp((sink - new_max) - new_remainder);
  return {precise::divide(rescale, total), new_max, total, new_remainder};
}

// What to subtract from a row's logits. With no visible key it is 0, because -inf - -inf would be NaN.
UA_INLINE float shift_of(float row_max) { return row_max == -INFINITY ? 0.0f : row_max; }

}  // namespace ua
