// Softmax over keys that arrive a slab at a time.
#pragma once
#include "attention/options.cuh"

// What a finished row needs: the factor for its sum of weighted values, and its lse. `residual` is what rounding took
// off lse. Under a huge bias that is the whole logarithm of the sum.
struct RowEnd { Wide factor, lse, residual; };

// `top` is a logit in the contract's units, and `sum` the sum of `top_weight * exp(logit - top)`: 0 if no key was
// visible. `top_weight` is a power of two.
INLINE RowEnd finish_row(const Head& head, Wide top, Wide sum, Wide top_weight = 1) {
  Wide factor = (DROPOUT ? head.p.keep_scale : 1) * (1 / top_weight);
  if (sum == 0) return {0, head.sink(), 0};
  sum *= 1 / top_weight;
  if constexpr (SINKS) {
    const Wide higher = max(top, head.sink()), shrink = fast_exp(top - higher);
    sum = sum * shrink + fast_exp(head.sink() - higher);
    factor *= shrink;
    top = higher;
  }
  Wide log_sum;
  if constexpr (sizeof(Element) == 2) factor *= fast_reciprocal(sum), log_sum = fast_log2(sum) * float(LN_2);
  else factor /= sum, log_sum = log(sum);
  const Wide lse = top + log_sum;
  return {factor, lse, (top - lse) + log_sum};
}

// The state of a lane's two rows. Weights are relative to a row's `top`, a logit that may lag behind the largest: until
// a key would weigh 2^HEADROOM times as much, the output needs no rescaling.
//
// Weights are rounded for their product with 16-bit values, and only the top's own stays exact. Where another key
// dominates its row, its error would pass whole into the output, and the backward pass would magnify it. So the sum
// that divides the output counts such a weight as it was rounded.
template <int HEADROOM> struct OnlineSoftmax {
  static constexpr bool IN_16_BITS = sizeof(Element) == 2, COUNTS_ROUNDING = IN_16_BITS && HEADROOM > 0;

  // 16-bit weights are placed so that the heaviest is 2^15 in float16, which keeps light ones from going subnormal, and
  // 1 in bfloat16, so that their products with the values overflow no sooner than under the true maximum.
  static constexpr int TOP_EXPONENT = !IN_16_BITS ? 0 : (SAME<Element, f16> ? 15 : 0) - HEADROOM;
  static constexpr float TOP_WEIGHT = power_of_two(TOP_EXPONENT);

  // Just short of the headroom, so that `follow` is sure to leave the top alone for a weight up to this.
  static constexpr float HEAVIEST = 0.99f * power_of_two(TOP_EXPONENT + HEADROOM);

  // exp2(logit * unit - top * unit) takes one FMA, but the rounding of top * unit shifts the whole row. Beyond this
  // size the shift would show in the elements' precision, and at last overflow, so the top is subtracted first.
  static constexpr float LARGEST_FUSED_TOP = IN_16_BITS ? 4096 : 32;

  float top[2] = {-INF, -INF};  // the logit whose weight is TOP_WEIGHT
  float sum[2] = {0, 0};        // this lane's share; the quad adds up once, at the end
  float rounding[2] = {0, 0};   // what rounding the dominant weights has added to that
  float highest[2];             // of the lane's logits, as `follow` last left them

  // Whether logits can become weights without `follow`, unless one `needs_following`. For the whole warp.
  INLINE bool is_steady(const Params& p) const { return __all_sync(ALL_LANES, is_fused(p, 0) & is_fused(p, 1)); }

  // From the sum of a lane's new weights. If it is false, `follow` would have done nothing for that row.
  INLINE bool needs_following(int half, float weights) const {
    return weights > HEAVIEST | dominates(half, weights);
  }

  // Moves the top to the largest logit, if that would be too heavy. What was accumulated with earlier weights must be
  // multiplied by `shrink`, unless the result is false: then that is 1 for the whole warp, and `scores` are unchanged.
  template <int N> INLINE bool follow(const Params& p, Slab<N>& scores, float (&shrink)[2]) {
    highest[0] = scores.at[0], highest[1] = scores.at[2];
    UNROLL for (int e = 1; e < scores.SIZE; ++e)
      highest[scores.half_of(e)] = max(highest[scores.half_of(e)], scores.at[e]);
    auto settled = [&](int half) { return !outgrows(p, half, highest[half]) & is_fused(p, half); };
    const bool moves = !__all_sync(ALL_LANES, settled(0) & settled(1));
    shrink[0] = shrink[1] = 1;
    if (moves) move_top(p, scores, shrink);
    if constexpr (COUNTS_ROUNDING) {
      const float weights[2] = {weight_of(p, 0, highest[0]), weight_of(p, 1, highest[1])};
      const float2 rounded = unpack<Element>(pack<Element>(weights[0], weights[1]));
      if (dominates(0, weights[0])) rounding[0] += rounded.x - weights[0];
      if (dominates(1, weights[1])) rounding[1] += rounded.y - weights[1];
    }
    return moves;
  }

  INLINE float weight_of(const Params& p, int half, float logit) const {
    const float unit = logit_unit_log2(p);
    return fast_exp2(fmaf(logit, unit, is_fused(p, half) ? fmaf(-top[half], unit, TOP_EXPONENT) : TOP_EXPONENT));
  }

  // Adds the weights to `totals`.
  template <int N> INLINE Slab<N> weigh(const Params& p, const Slab<N>& scores, float (&totals)[2]) const {
    Slab<N> weights;
    UNROLL for (int e = 0; e < scores.SIZE; ++e) {
      weights.at[e] = weight_of(p, scores.half_of(e), scores.at[e]);
      totals[scores.half_of(e)] += weights.at[e];
    }
    return weights;
  }

  // After `follow`: logits become weights, and join the sums.
  template <int N> INLINE void add(const Params& p, Slab<N>& scores) {
    constexpr bool APART = !IN_16_BITS;  // one chain of additions over all keys is too rough for float32
    float apart[2] = {};
    scores = weigh(p, scores, APART ? apart : sum);
    if constexpr (APART) sum[0] += apart[0], sum[1] += apart[1];
  }

  // Both steps. The result is `follow`'s.
  template <int N> INLINE bool update(const Params& p, Slab<N>& scores, float (&shrink)[2]) {
    const bool moved = follow(p, scores, shrink);
    add(p, scores);
    return moved;
  }

  // For the lane's row `half`, which is query i.
  INLINE RowEnd finish(const Head& head, int half, int i) const {
    auto end_for = [&](float own) {
      const float total = reduce_lanes<4>(own, Sum()), logit = rounded_product(top[half], logit_unit(head.p));
      return finish_row(head, logit, i < head.sequence.q_len ? total : 0, TOP_WEIGHT);
    };
    RowEnd end = end_for(sum[half]);
    if constexpr (COUNTS_ROUNDING) end.factor = end_for(sum[half] + rounding[half]).factor;
    return end;
  }

 private:
  INLINE bool is_fused(const Params& p, int half) const {
    return abs(top[half] * logit_unit_log2(p)) <= LARGEST_FUSED_TOP;
  }

  INLINE bool outgrows(const Params& p, int half, float logit) const {
    return (logit - top[half]) * logit_unit_log2(p) > HEADROOM;
  }

  // Any other weight leaves enough to the rest of its row that rounding the output costs as much as rounding the weight.
  INLINE bool dominates(int half, float weight) const { return weight > fmaf(sum[half], 8, 8 * TOP_WEIGHT); }

  template <int N> INLINE void move_top(const Params& p, Slab<N>& scores, float (&shrink)[2]) {
    float base[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      if (const float largest = reduce_lanes<4>(highest[half], Max()); outgrows(p, half, largest)) {
        shrink[half] = fast_exp2((top[half] - largest) * logit_unit_log2(p));
        sum[half] *= shrink[half], rounding[half] *= shrink[half];
        top[half] = largest;
      }
      base[half] = is_fused(p, half) || top[half] == -INF ? 0 : top[half];  // -inf - -inf would be NaN
      highest[half] -= base[half];
    }
    if (__any_sync(ALL_LANES, base[0] != 0 || base[1] != 0))
      UNROLL for (int e = 0; e < scores.SIZE; ++e) scores.at[e] -= base[scores.half_of(e)];
  }
};
