// From a tile of logits to the left operand of the forward pass's product with the values.
//
// float32 weights are split, and each row of each tile has a unit of its own. A key whose value is zero adds nothing,
// so it has no say in that unit: beside such an attention sink, the result is made of weights any number of times lighter.
#pragma once
#include "attention/operands.cuh"
#include "attention/softmax.cuh"

// For one tile of N keys.
template <int N> struct Weigher {
  float value_units[ceil_div(N, 32)];  // a key to a lane

  // For the keys from j on. It starts loads, so it is best made early.
  static INLINE Weigher of(const Input& v, const Sequence& sequence, int head, int j) {
    Weigher weigher{};
    if constexpr (SPLIT)
      UNROLL for (int n = 0; n < N; n += 32)
        weigher.value_units[n / 32] =
            *sequence.key_row(v.units, head, min(j + n + lane_index() % N, sequence.kv_len - 1));
    return weigher;
  }

  // After `softmax.follow`. `units` become those of the product's rows.
  template <class Softmax>
  INLINE Operand<N> weigh(const Head& head, Softmax& softmax, Slab<N>& logits, QueriesByKeys place,
                          float (&units)[2]) const {
    if constexpr (SPLIT) {
      set_aside_zero_values(head.p, softmax, logits);
      UNROLL for (int half = 0; half < 2; ++half)
        units[half] = unit_for(softmax.weight_of(head.p, half, reduce_lanes<4>(softmax.highest[half], Max())));
    }
    softmax.add(head.p, logits);
    head.drop(logits, place);
    const auto operand = Operand<N>::of(logits, units);
    if constexpr (SPLIT) UNROLL for (float& unit : units) unit *= abs(value_units[0]);
    return operand;
  }

 private:
  // Their weights go into the rows' sums, and their logits become -inf.
  template <class Softmax> INLINE void set_aside_zero_values(const Params& p, Softmax& softmax, Slab<N>& logits) const {
    bool found = false;
    UNROLL for (float unit : value_units) found |= unit < 0;
    if (!__any_sync(ALL_LANES, found)) return;
    float sums[2] = {};
    softmax.highest[0] = softmax.highest[1] = -INF;
    UNROLL for (int e = 0; e < logits.SIZE; ++e) {
      const int half = logits.half_of(e), column = logits.column_of(e);
      if (__shfl_sync(ALL_LANES, value_units[column / 32], slab_first_column() + column % 32) < 0)
        sums[half] += softmax.weight_of(p, half, logits.at[e]), logits.at[e] = -INF;
      softmax.highest[half] = max(softmax.highest[half], logits.at[e]);
    }
    softmax.sum[0] += sums[0], softmax.sum[1] += sums[1];
  }
};
