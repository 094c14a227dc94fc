// Large float32 scores, summed again with twice the precision.
//
// A weight's relative error is its logit's absolute error, so at a logit of 40 one rounding is already near float32's
// tolerance. A logit is therefore a float and a remainder. Whether a score is summed again depends on that score alone,
// and the order is fixed, so every kernel finds the same two numbers.
#pragma once

#include "attention/common/tokens.h"

namespace ua {

// Without them every remainder is a constant 0.
constant constexpr bool kRemainders = sizeof(T) == 4;

// Beyond this a remainder's own exponential could overflow, so it is dropped.
constant constexpr float kLargestWithRemainder = 1048576.0f;

struct TwoFloats {
  float rounded, remainder;

  // Every product is inside an fma, so the compiler has none to contract.
  UA_INLINE void add_product(float a, float b) thread {
    const float sum = fma(a, b, rounded), added = sum - rounded;
    remainder += (rounded - (sum - added)) + fma(a, b, -added);
    rounded = sum;
  }

  UA_INLINE TwoFloats times(TwoFloats other) const thread {
    const float small = fma(remainder, other.rounded, rounded * other.remainder);
    const float product = fma(rounded, other.rounded, small);
    return {product, fma(rounded, other.rounded, -product) + small};
  }
};

// By one lane, from device memory.
template <class Key>
UA_INLINE TwoFloats compensated_dot(Token<kHeadDim> query, Key key) {
  TwoFloats sum = {0.0f, 0.0f};
  for (int dim = 0; dim < kHeadDim; dim += 4) {
    const float4 a = float4(query.quad(dim)), b = float4(key.quad(dim));
    UA_UNROLL for (int i = 0; i < 4; ++i) sum.add_product(a[i], b[i]);
  }
  return sum;
}

// Of one fragment.
struct Logits {
  Fragment rounded, remainders;
  Fragment derivatives;  // by the products, divided by `ScoreFunction::gradient_scale`
  Fragment scores;       // what `score_mod` was given
  Fragment slopes;       // the derivatives by those
};

}  // namespace ua
