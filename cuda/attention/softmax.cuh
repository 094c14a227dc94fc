// Softmax over keys that arrive a slab at a time, and its reconstruction from lse in the backward pass.
#pragma once
#include "attention/options.cuh"

// What a finished row needs: the factor for its sum of weighted values, and its lse.
struct RowEnd { Wide factor, lse; };

// `top` is a logit in the contract's units, and `sum` the sum of exp(logit - top): 0 if no key was visible.
INLINE RowEnd finish_row(const Head& head, Wide top, Wide sum) {
  Wide factor = DROPOUT ? head.p.keep_scale : 1;
  if (sum == 0) return {0, head.sink()};
  if constexpr (SINKS) {
    const Wide higher = max(top, head.sink()), shrink = fast_exp(top - higher);
    sum = sum * shrink + fast_exp(head.sink() - higher);
    factor *= shrink;
    top = higher;
  }
  if constexpr (sizeof(Element) == 2) return {factor * fast_reciprocal(sum), top + fast_log2(sum) * float(LN_2)};
  else return {factor / sum, top + log(sum)};
}

// The state of a lane's two rows.
struct OnlineSoftmax {
  // exp2(logit * unit - top * unit) takes one FMA, but the rounding of top * unit shifts the whole row. Beyond this
  // size the shift would show in the elements' precision, and at last overflow, so the top is subtracted first.
  static constexpr float LARGEST_FUSED_TOP = sizeof(Element) == 2 ? 4096 : 32;

  float top[2] = {-INF, -INF};  // the logit whose weight is 1
  float sum[2] = {0, 0};        // this lane's share; the quad adds up once, at the end

  // Whether logits can become weights without `follow`, unless they turn out too heavy. For the whole warp.
  INLINE bool is_steady(const Params& p) const { return __all_sync(ALL_LANES, is_fused(p, 0) & is_fused(p, 1)); }

  // Moves the top to the largest logit, once that would weigh more than 2^HEADROOM, which with a few bits of headroom
  // is rare after a row's first slab. What was accumulated with earlier weights must be multiplied by `shrink`, unless
  // the result is false: then that is 1 for the whole warp.
  template <int HEADROOM, int N> INLINE bool follow(const Params& p, Slab<N>& scores, float (&shrink)[2]) {
    const float unit = logit_unit_log2(p);
    float highest[2] = {scores.at[0], scores.at[2]};
    UNROLL for (int e = 1; e < scores.SIZE; ++e)
      highest[scores.half_of(e)] = max(highest[scores.half_of(e)], scores.at[e]);
    auto outgrows = [&](int half) { return (highest[half] - top[half]) * unit > HEADROOM; };
    auto settled = [&](int half) { return !outgrows(half) & is_fused(p, half); };

    shrink[0] = shrink[1] = 1;
    if (__all_sync(ALL_LANES, settled(0) & settled(1))) return false;
    float base[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      highest[half] = reduce_lanes<4>(highest[half], Max());
      if (outgrows(half)) {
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
    const float shift[2] = {is_fused(p, 0) ? top[0] * unit : 0, is_fused(p, 1) ? top[1] * unit : 0};
    Slab<N> weights;
    UNROLL for (int e = 0; e < scores.SIZE; ++e) {
      weights.at[e] = fast_exp2(fmaf(scores.at[e], unit, -shift[scores.half_of(e)]));
      totals[scores.half_of(e)] += weights.at[e];
    }
    return weights;
  }

  // Both steps: logits become weights, and the result is `follow`'s.
  template <int HEADROOM = 0, int N> INLINE bool update(const Params& p, Slab<N>& scores, float (&shrink)[2]) {
    const bool grew = follow<HEADROOM>(p, scores, shrink);
    constexpr bool APART = sizeof(Element) > 2;  // one chain of additions over all keys is too rough for float32
    float apart[2] = {};
    scores = weigh(p, scores, APART ? apart : sum);
    if constexpr (APART) sum[0] += apart[0], sum[1] += apart[1];
    return grew;
  }

  INLINE bool is_fused(const Params& p, int half) const {
    return abs(top[half] * logit_unit_log2(p)) <= LARGEST_FUSED_TOP;
  }

  // For the lane's row `half`, which is query i.
  INLINE RowEnd finish(const Head& head, int half, int i) const {
    const float total = reduce_lanes<4>(sum[half], Sum());
    return finish_row(head, top[half] * logit_unit(head.p), i < head.sequence.q_len ? total : 0);
  }
};

// What the backward pass subtracts in `weight_of`, from a row's lse. It is +inf for a row without weights.
// A huge lse has rounded away more than the weights can bear, so it is raised to keep them finite.
INLINE float weight_shift(float lse) {
  if (lse == -INF) return INF;
  if constexpr (SCALED_LOGITS) return lse;
  const float shift = lse * float(LOG2_E);
  return abs(shift) > 0x1p22f ? shift + abs(shift) * 0x1p-22f : shift;
}

// Kernels round float32 products differently, so a huge logit can come out far above its lse. NaN stays NaN.
INLINE float weight_of(const Params& p, float logit, float shift) {
  float exponent = SCALED_LOGITS ? logit - shift : fmaf(logit, p.scale_log2, -shift);
  if (SAME<Element, float> && exponent > 0) exponent = 0;
  return SCALED_LOGITS ? fast_exp(exponent) : fast_exp2(exponent);
}

INLINE double weight_shift(double lse) { return lse == -INF ? INF : lse; }
INLINE double weight_of(const Params&, double logit, double shift) { return exp(logit - shift); }
