// From a tile of logits to P, the left operand of the forward pass's product with the values.
//
// In f16x2 each row of each tile of P has a descale of its own. A key whose value is zero adds nothing, so it has no
// say in that descale: beside such an attention sink, the result is made of weights that are any number of times
// lighter.
#pragma once
#include "attention/common/f16x2.cuh"
#include "attention/common/softmax.cuh"

// For one tile of N keys.
template <int N, class Source> struct ForwardWeights {
  const Source& kv;
  TokenNote values;

  // For the keys from j on. It starts a load, so it is best made early.
  static INLINE ForwardWeights of(const Source& kv, int j) {
    if constexpr (F16X2) return {kv, kv.value_note(j)};
    else return {kv};
  }

  // After `softmax.update_max`. `descales` become those of the product's rows.
  template <class Softmax>
  INLINE Operand<N> operand(const ScoreFunction& score_function, Softmax& softmax, Fragment<N>& logits,
                            QueriesByKeys place, float (&descales)[2]) const {
    const Params& p = score_function.head.p;
    if constexpr (F16X2) {
      if (values.is_near_zeros()) set_aside_zero_values(p, softmax, logits, place);
      UNROLL for (int half = 0; half < 2; ++half)
        descales[half] = descale_for(softmax.weight_of(p, half, reduce_lanes<4>(softmax.lane_max[half], Max())));
    }
    softmax.to_weights(p, logits);
    score_function.to_final_weights(logits, place);
    const auto operand = Operand<N>::of(logits, descales);
    if constexpr (F16X2) UNROLL for (float& descale : descales) descale *= values.descale();
    return operand;
  }

 private:
  // Their weights go into the rows' sums, and their logits become -inf.
  template <class Softmax>
  INLINE void set_aside_zero_values(const Params& p, Softmax& softmax, Fragment<N>& logits, QueriesByKeys place) const {
    float sums[2] = {};
    softmax.lane_max[0] = softmax.lane_max[1] = -INF;
    UNROLL for (int e = 0; e < logits.SIZE; ++e) {
      const int half = logits.half_of(e);
      if (kv.value_note(min(place.key(e), kv.sequence.kv_len - 1)).is_zero())
        sums[half] += softmax.weight_of(p, half, logits.at[e]), logits.at[e] = -INF;
      softmax.lane_max[half] = max(softmax.lane_max[half], logits.at[e]);
    }
    softmax.add_to_sums(sums);
  }
};
