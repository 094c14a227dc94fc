// The online softmax: a row's keys arrive a tile at a time, and it keeps a running maximum and sum.
#pragma once
#include "attention/common/score_function.cuh"

// What a finished row needs: the factor for its sum of weighted values, and its lse. `residual` is what rounding took
// off lse. Under a huge bias that is the whole logarithm of the sum.
struct RowEnd { Wide factor, lse, residual; };

// `sum` adds up `weight_at_max * exp(logit - row_max)`, and is 0 if no key was visible. `weight_at_max` is a power of
// two.
INLINE RowEnd finish_row(const Head& head, Wide row_max, Wide sum, Wide weight_at_max = 1) {
  Wide factor = ScoreFunction::weight_factor(head.p) * (1 / weight_at_max);
  if (sum == 0) return {0, head.sink(), 0};
  row_max = rounded_product(row_max, logit_scale(head.p));
  sum *= 1 / weight_at_max;
  if constexpr (SINKS) {
    const Wide higher = max(row_max, head.sink()), rescale = fast_exp(row_max - higher);
    sum = sum * rescale + fast_exp(head.sink() - higher);
    factor *= rescale;
    row_max = higher;
  }
  Wide log_sum;
  if constexpr (sizeof(Element) == 2) factor *= fast_reciprocal(sum), log_sum = fast_log2(sum) * float(LN_2);
  else factor /= sum, log_sum = log(sum);
  const Wide lse = row_max + log_sum;
  return {factor, lse, (row_max - lse) + log_sum};
}

// Weights are rounded for their product with 16-bit values, and only the one at `row_max` stays exact. Where another
// key dominates its row, its error would pass whole into the output, and the backward pass would magnify it. A weight
// of up to 2^SAFE_HEADROOM times the rest of its row leaves so much to the rest that rounding the output costs as much.
constexpr int SAFE_HEADROOM = 3;

// The state of a lane's two rows. Rescaling is lazy: `row_max` lags behind the largest logit until a key would weigh
// 2^HEADROOM times as much as it does. Where that is not safe, the rounding of dominant weights is added up, and
// `correction` takes it out again.
template <int HEADROOM> struct OnlineSoftmax {
  static constexpr bool IN_16_BITS = sizeof(Element) == 2, COUNTS_ROUNDING = IN_16_BITS && HEADROOM > SAFE_HEADROOM;

  // 16-bit weights are scaled so that the heaviest is 2^15 in float16, which keeps light ones from going subnormal, and
  // 1 in bfloat16, so that their products with the values overflow no sooner than under the true maximum.
  static constexpr int EXPONENT_AT_MAX = !IN_16_BITS ? 0 : (SAME<Element, f16> ? 15 : 0) - HEADROOM;
  static constexpr float WEIGHT_AT_MAX = power_of_two(EXPONENT_AT_MAX);

  // Just short of the headroom, so that `update_max` is sure to leave `row_max` alone for a weight up to this.
  static constexpr float HEAVIEST = 0.99f * power_of_two(EXPONENT_AT_MAX + HEADROOM);

  // exp2(logit * scale - row_max * scale) takes one FMA, but the rounding of row_max * scale shifts the whole row.
  // Beyond this size the shift would show in the elements' precision, and at last overflow, so `row_max` is subtracted
  // first.
  static constexpr float LARGEST_FUSED_MAX = IN_16_BITS ? 4096 : 32;

  float row_max[2] = {-INF, -INF};
  float sum[2] = {0, 0};  // this lane's share; the quad adds up once, at the end
  u32 rounding = 0;       // what rounding the dominant weights has added to that: two bfloat16, to spare a register
  float lane_max[2];      // of the lane's logits, as `update_max` last left them

  // Whether logits can become weights without `update_max`, within `speculation_limit`. For the whole warp.
  INLINE bool may_speculate(const Params& p) const { return __all_sync(ALL_LANES, is_fused(p, 0) & is_fused(p, 1)); }

  // While the sum of a lane's new weights is no more than this, `update_max` would have done nothing for that row.
  INLINE float speculation_limit(int half) const { return min(HEAVIEST, dominant_from(half)); }

  // Moves `row_max` to the largest logit, if that would be too heavy. What was accumulated with earlier weights must be
  // multiplied by `rescale`, unless the result is false: then that is 1 for the whole warp, and `logits` are unchanged.
  // A row's FIRST keys always move it.
  template <bool FIRST = false, int N>
  INLINE bool update_max(const Params& p, Fragment<N>& logits, float (&rescale)[2]) {
    lane_max[0] = logits.at[0], lane_max[1] = logits.at[2];
    UNROLL for (int e = 1; e < logits.SIZE; ++e)
      lane_max[logits.half_of(e)] = max(lane_max[logits.half_of(e)], logits.at[e]);
    auto stays = [&](int half) { return !outgrows(p, half, lane_max[half]) & is_fused(p, half); };
    const bool moves = FIRST || !__all_sync(ALL_LANES, stays(0) & stays(1));
    rescale[0] = rescale[1] = 1;
    if (moves) move_max(p, logits, rescale);
    if constexpr (COUNTS_ROUNDING) {
      const float weights[2] = {weight_of(p, 0, lane_max[0]), weight_of(p, 1, lane_max[1])};
      const float2 rounded = unpack<Element>(pack<Element>(weights[0], weights[1]));
      float2 added = unpack<bf16>(rounding);
      if (weights[0] > dominant_from(0)) added.x += rounded.x - weights[0];
      if (weights[1] > dominant_from(1)) added.y += rounded.y - weights[1];
      rounding = pack<bf16>(added.x, added.y);
    }
    return moves;
  }

  INLINE float weight_of(const Params& p, int half, float logit) const {
    return fast_exp2(fmaf(logit, logit_scale_log2(p), shift_of(p, half)));
  }

  // Also adds the weights to `totals`.
  template <int N> INLINE Fragment<N> weights_of(const Params& p, const Fragment<N>& logits, float (&totals)[2]) const {
    const float shifts[2] = {shift_of(p, 0), shift_of(p, 1)};
    Fragment<N> weights;
    UNROLL for (int e = 0; e < logits.SIZE; ++e) {
      weights.at[e] = fast_exp2(fmaf(logits.at[e], logit_scale_log2(p), shifts[logits.half_of(e)]));
      totals[logits.half_of(e)] += weights.at[e];
    }
    return weights;
  }

  INLINE void add_to_sums(const float (&totals)[2]) { sum[0] += totals[0], sum[1] += totals[1]; }

  // After `update_max`: logits become weights, and join the sums.
  template <int N> INLINE void to_weights(const Params& p, Fragment<N>& scores) {
    constexpr bool APART = !IN_16_BITS;  // one chain of additions over all keys is too rough for float32
    float apart[2] = {};
    scores = weights_of(p, scores, APART ? apart : sum);
    if constexpr (APART) add_to_sums(apart);
  }

  // Both steps. The result is that of `update_max`.
  template <int N> INLINE bool update(const Params& p, Fragment<N>& scores, float (&rescale)[2]) {
    const bool moved = update_max(p, scores, rescale);
    to_weights(p, scores);
    return moved;
  }

  // These three are for the lane's row `half`, and the whole warp calls them.
  INLINE float row_sum(int half) const { return reduce_lanes<4>(sum[half], Sum()); }

  // The factor that takes the rounding of dominant weights out of the sum of weighted values.
  INLINE float correction(int half) const {
    if constexpr (!COUNTS_ROUNDING) return 1;
    const float2 both = unpack<bf16>(rounding);
    const float added = reduce_lanes<4>(half ? both.y : both.x, Sum()), exact = row_sum(half);
    return added == 0 ? 1 : exact * fast_reciprocal(exact + added);
  }

  // The row is query i.
  INLINE RowEnd finish(const Head& head, int half, int i) const {
    const float total = row_sum(half), corrected = correction(half);
    const bool exists = i < head.sequence.q_len;
    RowEnd end = finish_row(head, row_max[half], exists ? total : 0, WEIGHT_AT_MAX);
    if (exists) end.factor *= corrected;
    return end;
  }

 private:
  INLINE bool is_fused(const Params& p, int half) const {
    return abs(row_max[half] * logit_scale_log2(p)) <= LARGEST_FUSED_MAX;
  }

  INLINE float shift_of(const Params& p, int half) const {
    const float fused = fmaf(-row_max[half], logit_scale_log2(p), EXPONENT_AT_MAX);
    return is_fused(p, half) ? fused : EXPONENT_AT_MAX;
  }

  INLINE bool outgrows(const Params& p, int half, float logit) const {
    return (logit - row_max[half]) * logit_scale_log2(p) > HEADROOM;
  }

  INLINE float dominant_from(int half) const {
    constexpr float TIMES = power_of_two(SAFE_HEADROOM);
    return fmaf(sum[half], TIMES, TIMES * WEIGHT_AT_MAX);
  }

  template <int N> INLINE void move_max(const Params& p, Fragment<N>& logits, float (&rescale)[2]) {
    float base[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      if (const float largest = reduce_lanes<4>(lane_max[half], Max()); outgrows(p, half, largest)) {
        rescale[half] = fast_exp2((row_max[half] - largest) * logit_scale_log2(p));
        sum[half] *= rescale[half];
        row_max[half] = largest;
      }
      base[half] = is_fused(p, half) || row_max[half] == -INF ? 0 : row_max[half];  // -inf - -inf would be NaN
      lane_max[half] -= base[half];
    }
    if constexpr (COUNTS_ROUNDING) {
      const float2 added = unpack<bf16>(rounding);
      rounding = pack<bf16>(added.x * rescale[0], added.y * rescale[1]);
    }
    if (__any_sync(ALL_LANES, base[0] != 0 || base[1] != 0))
      UNROLL for (int e = 0; e < logits.SIZE; ++e) logits.at[e] -= base[logits.half_of(e)];
  }
};
