// Finds the error that delta = dout·out has from the rounding of `out`, and takes it out of dq.
//
// It adds itself, times the weighted mean of the keys, to dq. That matters where the mean is large beside dq: where one
// key has nearly all of a row's weight, or the keys share a large component. But the gradients of a row's logits, the
// sink's included, must add up to dlse, so whatever they have beyond that is the error. The dq kernel sees all of them,
// and only has to add them up.
#pragma once

#include "attention/common/gradients.h"
#include "attention/common/kv_source.h"

namespace ua {

// Keys whose mean has this much of their mean square stand for the rest of their row. Four unrelated ones have 0.25.
constant constexpr float kAlikeKeys = 0.8f;

// Relative. A float32 `out` has the roundings of its sums too.
UA_INLINE float error_of_out(half) { return 1.0f / 1024.0f; }
UA_INLINE float error_of_out(bfloat) { return 1.0f / 128.0f; }
UA_INLINE float error_of_out(float) { return 1.0f / 2097152.0f; }

// Weights that miss 1 by more than this show that lse also counts keys that are not in this call. It allows for the
// rounding of lse, which in float32 has its residual wherever it is large.
UA_INLINE float weight_sum_tolerance(float lse) {
  return sizeof(T) == 4 ? 1.0f / 262144.0f : (512.0f + min(abs(lse), 8192.0f)) / 8388608.0f;
}

// The most that the error of `out` can do to a row's delta. All lanes of the SIMD group must call it.
UA_INLINE float delta_error_bound(const thread Arguments& args, Head head, int query, Lane lane) {
  const Token<kValueDim> dout = head.tokens<kValueDim>(args.dout, head.sequence.q_len).token(query);
  const Token<kValueDim> out = head.tokens<kValueDim>(args.out, head.sequence.q_len).token(query);
  float4 sums = 0.0f;
  for (int dim = lane.dim % (4 * kRowLanes); dim < kValueDim; dim += 4 * kRowLanes) {
    sums += abs(float4(dout.quad(dim)) * float4(out.quad(dim)));
  }
  return sum_over_row(sum_of(sums)) * error_of_out(T(0.0f));
}

// A lane's share of the sums over its row. A key's factor is its weight times its derivative: what an error of 1 in
// delta adds to its `dproducts`.
struct RowBalance {
  float weights = 0.0f, dlogits = 0.0f, factors = 0.0f;
  int heaviest_key = -1;
  float heaviest_factor = 0.0f;

  UA_INLINE void add(ScoreGradients g, Logits logits, QueriesByKeys place) thread {
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      const float weight = g.weights.at[e];
      const float factor = weight > 0.0f ? weight * logits.derivatives.at[e] : 0.0f;  // a hidden one may be NaN
      weights += weight;
      dlogits += g.dlogits.at[e];
      factors += factor;
      if (abs(factor) > abs(heaviest_factor)) {
        heaviest_key = place.key(e);
        heaviest_factor = factor;
      }
    }
  }

  // The true delta less the one that was used, or 0 if that cannot be told. All lanes of the SIMD group must call it.
  UA_INLINE float delta_error(const thread Arguments& args, Head head, int query, RowTerms terms,
                              Lane lane) const thread {
    const float lse = terms.lse.at[0];
    const float sink_weight = kSinks ? weight_of(head.sink(args), 0.0f, lse, terms.lse_residual.at[0]) : 0.0f;
    const float total = sum_over_row(weights) + sink_weight;
    const float gradients = sum_over_row(dlogits) - sink_weight * terms.delta.at[0];
    const float error = precise::divide(gradients, total) - (kDlse ? args.dlse[head.row_index(args, query)] : 0.0f);
    // A larger one is meant: `attention_weights` passes an `out` of zeros.
    const bool is_rounding = abs(error) < delta_error_bound(args, head, query, lane);
    return is_rounding && abs(total - 1.0f) < weight_sum_tolerance(lse) ? error : 0.0f;
  }

  // The mean of the keys would take a fourth product per tile. So the heaviest key of each of the row's lanes counts
  // with its own factor, and if those keys are alike, their mean counts for all others. All lanes of the SIMD group
  // must call it.
  UA_INLINE void correct(thread Accumulator<kHeadDim>& dq, float error, KvSource kv, Lane lane) const thread {
    Accumulator<kHeadDim> sum = {};
    float squares = 0.0f;
    for (int other = 0; other < kRowLanes; ++other) {
      const int j = from_lane_of_row(heaviest_key, other);
      const float factor = from_lane_of_row(heaviest_factor, other);
      if (j < 0 || error == 0.0f) continue;
      const Operand<kHeadDim> key = kv.key(j, lane);
      dq.add(key, -error * factor);
      sum.add(key, 1.0f);
      squares += squared_norm(key);
    }
    const bool are_alike = sum_over_row(squared_norm(sum)) > kAlikeKeys * kRowLanes * sum_over_row(squares);
    const float rest = sum_over_row(factors - heaviest_factor);
    if (are_alike) dq.add(sum, -error * rest / kRowLanes);
  }

 private:
  template <class Row>
  static UA_INLINE float squared_norm(Row row) {
    float4 sums = 0.0f;
    UA_UNROLL for (int c = 0; c < quads_per_lane(kHeadDim); ++c) sums = fma(float4(row.at[c]), float4(row.at[c]), sums);
    return sum_of(sums);
  }
};

}  // namespace ua
