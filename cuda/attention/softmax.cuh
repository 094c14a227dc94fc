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
template <int HEADROOM> struct OnlineSoftmax {
  static constexpr bool ROUNDS_WEIGHTS = sizeof(Element) == 2;

  // 16-bit weights are placed so that the heaviest is 2^15 in float16, which keeps light ones from going subnormal, and
  // 1 in bfloat16, so that their products with the values overflow no sooner than under the true maximum.
  static constexpr int TOP_EXPONENT = !ROUNDS_WEIGHTS ? 0 : (SAME<Element, f16> ? 15 : 0) - HEADROOM;
  static constexpr float TOP_WEIGHT = power_of_two(TOP_EXPONENT), HEAVIEST = power_of_two(TOP_EXPONENT + HEADROOM);

  // exp2(logit * unit - top * unit) takes one FMA, but the rounding of top * unit shifts the whole row. Beyond this
  // size the shift would show in the elements' precision, and at last overflow, so the top is subtracted first.
  static constexpr float LARGEST_FUSED_TOP = ROUNDS_WEIGHTS ? 4096 : 32;

  float top[2] = {-INF, -INF};  // the logit whose weight is TOP_WEIGHT
  float sum[2] = {0, 0};        // this lane's share; the quad adds up once, at the end

  // Whether logits can become weights without `follow`, unless they turn out too heavy. For the whole warp.
  INLINE bool is_steady(const Params& p) const { return __all_sync(ALL_LANES, is_fused(p, 0) & is_fused(p, 1)); }

  // The heaviest new weight for which `follow` is sure to leave the top alone. Only the top's own weight survives
  // rounding to 16 bits, and the backward pass magnifies the error of a key that dominates its row. So a key also
  // becomes the top if it outweighs the lane's earlier keys several times.
  INLINE float weight_limit(int half) const {
    return HEAVIEST * __saturatef(fmaf(sum[half], 4 / HEAVIEST, TOP_WEIGHT / HEAVIEST));
  }

  // Moves the top to the largest logit, if a weight would be too heavy. What was accumulated with earlier weights must
  // be multiplied by `shrink`, unless the result is false: then that is 1 for the whole warp.
  template <int N> INLINE bool follow(const Params& p, Slab<N>& scores, float (&shrink)[2]) {
    const float unit = logit_unit_log2(p);
    float highest[2] = {scores.at[0], scores.at[2]};
    UNROLL for (int e = 1; e < scores.SIZE; ++e)
      highest[scores.half_of(e)] = max(highest[scores.half_of(e)], scores.at[e]);
    const bool outgrows[2] = {(highest[0] - top[0]) * unit > headroom(0), (highest[1] - top[1]) * unit > headroom(1)};

    shrink[0] = shrink[1] = 1;
    if (__all_sync(ALL_LANES, !outgrows[0] & !outgrows[1] & is_fused(p, 0) & is_fused(p, 1))) return false;
    float base[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      highest[half] = reduce_lanes<4>(highest[half], Max());
      if (any_in_quad(outgrows[half])) {
        shrink[half] = fast_exp2((top[half] - highest[half]) * unit);
        sum[half] *= shrink[half];
        top[half] = highest[half];
      }
      base[half] = is_fused(p, half) || top[half] == -INF ? 0 : top[half];  // -inf - -inf would be NaN
    }
    if (__any_sync(ALL_LANES, base[0] != 0 || base[1] != 0))
      UNROLL for (int e = 0; e < scores.SIZE; ++e) scores.at[e] -= base[scores.half_of(e)];
    return true;
  }

  // Adds the weights to `totals`.
  template <int N> INLINE Slab<N> weigh(const Params& p, const Slab<N>& scores, float (&totals)[2]) const {
    const float unit = logit_unit_log2(p);
    auto offset_of = [&](int half) { return is_fused(p, half) ? fmaf(-top[half], unit, TOP_EXPONENT) : TOP_EXPONENT; };
    const float offset[2] = {offset_of(0), offset_of(1)};
    Slab<N> weights;
    UNROLL for (int e = 0; e < scores.SIZE; ++e) {
      weights.at[e] = fast_exp2(fmaf(scores.at[e], unit, offset[scores.half_of(e)]));
      totals[scores.half_of(e)] += weights.at[e];
    }
    return weights;
  }

  // Both steps: logits become weights, and the result is `follow`'s.
  template <int N> INLINE bool update(const Params& p, Slab<N>& scores, float (&shrink)[2]) {
    const bool grew = follow(p, scores, shrink);
    constexpr bool APART = sizeof(Element) > 2;  // one chain of additions over all keys is too rough for float32
    float apart[2] = {};
    scores = weigh(p, scores, APART ? apart : sum);
    if constexpr (APART) sum[0] += apart[0], sum[1] += apart[1];
    return grew;
  }

  // For the lane's row `half`, which is query i.
  INLINE RowEnd finish(const Head& head, int half, int i) const {
    const float total = reduce_lanes<4>(sum[half], Sum()), logit = rounded_product(top[half], logit_unit(head.p));
    return finish_row(head, logit, i < head.sequence.q_len ? total : 0, TOP_WEIGHT);
  }

 private:
  INLINE bool is_fused(const Params& p, int half) const {
    return abs(top[half] * logit_unit_log2(p)) <= LARGEST_FUSED_TOP;
  }

  // In powers of two above the top. The margin covers the rounding of a weight that is just within `weight_limit`.
  INLINE float headroom(int half) const {
    return ROUNDS_WEIGHTS && HEADROOM > 0 ? fast_log2(weight_limit(half)) + (0.02f - TOP_EXPONENT) : HEADROOM;
  }
};
