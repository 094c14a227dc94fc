// Finds the error that delta = dout·out has from the rounding of a 16-bit `out`.
//
// It matters where one key has nearly all of a row's weight. That key's dS is the small difference of dout·v and delta,
// and the rounding can be larger than it. But the gradients of a row's logits, the sink's included, must add up to
// dlse, so whatever they have beyond that is the error. The dq kernel sees all of them, and only has to add them up.
#pragma once

#include "attention/common/gradients.h"

namespace ua {

constant constexpr float kDominantWeight = 0.9f;

// Weights that miss 1 by more than this show that lse also counts keys that are not in this call.
constant constexpr float kWeightSumTolerance = 1.0f / 16384.0f;

UA_INLINE float spacing_at_one(half) { return 1.0f / 1024.0f; }
UA_INLINE float spacing_at_one(bfloat) { return 1.0f / 128.0f; }
UA_INLINE float spacing_at_one(float) { return 1.0f / 8388608.0f; }

// The most that rounding each element of `out` can do to a row's delta.
UA_INLINE float delta_error_bound(const thread Arguments& args, Head head, int query) {
  const Token<kValueDim> dout = head.tokens<kValueDim>(args.dout, head.sequence.q_len).token(query);
  const Token<kValueDim> out = head.tokens<kValueDim>(args.out, head.sequence.q_len).token(query);
  float4 sums = 0.0f;
  for (int dim = 0; dim < kValueDim; dim += 4) sums += abs(float4(dout.quad(dim)) * float4(out.quad(dim)));
  return sum_of(sums) * spacing_at_one(T(0.0f));
}

// All zeros in a row that is left as it is.
struct DeltaError {
  float error;            // the true delta, less the one that was used
  int dominant_key;       // the key that has nearly all the weight
  float dominant_excess;  // what the error added to that key's `dproducts`
};

// A lane's share of the sums over its row.
struct RowBalance {
  float weights = 0.0f, dlogits = 0.0f;
  int dominant_key = -1;
  float dominant_factor = 0.0f;  // its weight times its derivative

  UA_INLINE void add(ScoreGradients g, Fragment derivatives, QueriesByKeys place) thread {
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      weights += g.weights.at[e];
      dlogits += g.dlogits.at[e];
      if (g.weights.at[e] > kDominantWeight) {
        dominant_key = place.key(e);
        dominant_factor = g.weights.at[e] * derivatives.at[e];
      }
    }
  }

  // All lanes of the SIMD group must call it.
  UA_INLINE DeltaError finish(const thread Arguments& args, Head head, int query, RowTerms terms) const thread {
    const float sink_weight = kSinks ? weight_of(head.sink(args), terms.lse.at[0], terms.lse_residual.at[0]) : 0.0f;
    const float total = sum_over_row(weights) + sink_weight;
    const float gradients = sum_over_row(dlogits) - sink_weight * terms.delta.at[0];
    const float factor = sum_over_row(dominant_factor);
    const int key = max_over_row(dominant_key);
    if (key < 0 || !(abs(total - 1.0f) < kWeightSumTolerance)) return {};

    const float error = precise::divide(gradients, total) - (kDlse ? args.dlse[head.row_index(args, query)] : 0.0f);
    // A larger one is meant: `attention_weights` passes an `out` of zeros.
    if (!(abs(error) < delta_error_bound(args, head, query))) return {};
    return {error, key, error * factor};
  }
};

}  // namespace ua
