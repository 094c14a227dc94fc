// The last step of a row's softmax, where its sink joins in.
#pragma once

#include "core/kernel.h"

namespace ua {

// The factor for a row's sum of weighted values, and its lse.
struct RowEnd {
  float factor, top, log_sum;

  UA_INLINE float lse() const thread { return top + log_sum; }
};

// `sum` is that of exp(logit - top): 0 if no key was visible. Without a sink, `sink` is -inf.
UA_INLINE RowEnd finish_row(float top, float sum, float sink) {
  if (sum == 0.0f) return {0.0f, sink, 0.0f};
  const float higher = max(top, sink), shrink = precise::exp(top - higher);
  const float total = sum * shrink + precise::exp(sink - higher);
  return {precise::divide(shrink, total), higher, precise::log(total)};
}

// What to subtract from logits whose largest is `top`: -inf - -inf would be NaN.
UA_INLINE float base_of(float top) { return top == -INFINITY ? 0.0f : top; }

}  // namespace ua
