// From a tile of logits to P, the left operand of the forward pass's product with the values.
//
// In f16x2 each row of each tile of P has a descale of its own. A key whose value is zero adds nothing, so it has no say
// in that descale: beside such an attention sink, the result is made of weights that are any number of times lighter.
#pragma once
#include "attention/common/f16x2.cuh"
#include "attention/common/softmax.cuh"

// For one tile of N keys.
template <int N> struct ForwardWeights {
  float value_descales[ceil_div(N, 32)];  // a key to a lane; negative for a value of zeros

  // For the keys from j on. It starts loads, so it is best made early.
  template <class Source> static INLINE ForwardWeights of(const Source& kv, int j) {
    ForwardWeights weights{};
    if constexpr (F16X2)
      UNROLL for (int n = 0; n < N; n += 32)
        weights.value_descales[n / 32] = kv.signed_value_descale(j + n + lane_index() % N);
    return weights;
  }

  // After `softmax.update_max`. `descales` become those of the product's rows.
  template <class Softmax>
  INLINE Operand<N> operand(const ScoreFunction& score_function, Softmax& softmax, Fragment<N>& logits,
                            QueriesByKeys place, float (&descales)[2]) const {
    const Params& p = score_function.head.p;
    if constexpr (F16X2) {
      set_aside_zero_values(p, softmax, logits);
      UNROLL for (int half = 0; half < 2; ++half)
        descales[half] = descale_for(softmax.weight_of(p, half, reduce_lanes<4>(softmax.lane_max[half], Max())));
    }
    softmax.to_weights(p, logits);
    score_function.to_final_weights(logits, place);
    const auto operand = Operand<N>::of(logits, descales);
    if constexpr (F16X2) UNROLL for (float& descale : descales) descale *= abs(value_descales[0]);
    return operand;
  }

 private:
  // Their weights go into the rows' sums, and their logits become -inf.
  template <class Softmax>
  INLINE void set_aside_zero_values(const Params& p, Softmax& softmax, Fragment<N>& logits) const {
    bool found = false;
    UNROLL for (float descale : value_descales) found |= descale < 0;
    if (!__any_sync(ALL_LANES, found)) return;
    float sums[2] = {};
    softmax.lane_max[0] = softmax.lane_max[1] = -INF;
    UNROLL for (int e = 0; e < logits.SIZE; ++e) {
      const int half = logits.half_of(e), column = logits.column_of(e);
      if (__shfl_sync(ALL_LANES, value_descales[column / 32], lane_column_offset() + column % 32) < 0)
        sums[half] += softmax.weight_of(p, half, logits.at[e]), logits.at[e] = -INF;
      softmax.lane_max[half] = max(softmax.lane_max[half], logits.at[e]);
    }
    softmax.add_to_sums(sums);
  }
};
