// The score function: what happens to a product q·k on its way to a weight, and to the gradient on its way back.
//
//   product --scale, softcap, ALiBi, bias--> score --score_mod--> logit
//           --softmax--> weight --dropout--> final weight
//
// Each step comes for one score and for a fragment of them. An option that is off compiles to nothing.
#pragma once
#include "attention/common/place.cuh"
#include "attention/common/sequence.cuh"
#include "core/math.cuh"
#include "core/random.cuh"

// Never fused with an addition, so that it rounds alike in every kernel.
INLINE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
INLINE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// For one head. Queries and keys past the arrays' ends are allowed.
struct ScoreFunction {
  // What kernels may know of it.
  static constexpr bool ONLY_SCALES = !SOFTCAP && !BIAS && !ALIBI && !SCORE_MOD;
  static constexpr bool ADDS_DATA = BIAS || SCORE_MOD;  // so a logit can be huge, or NaN past the lengths
  static constexpr bool RISES_WITH_KEYS = ALIBI || SCORE_MOD;  // or may
  static constexpr bool CHANGES_WEIGHTS = DROPOUT;

  // Whether a logit is the bare product, and the scale joins the multiplication that the exponential needs anyway.
  // Wider elements cannot afford that: lse holds a rounded logit, and a weight of 1 needs that very number subtracted.
  static constexpr bool DEFERS_SCALE = ONLY_SCALES && POSITIVE_SCALE && sizeof(Element) == 2;

  Head head;
  Wide slope;
  DropoutBits dropout;

  static INLINE ScoreFunction of(const Head& head) {
    const Params& p = head.p;
    const int sequence = head.sequence.index;
    ScoreFunction function{head};
    if constexpr (ALIBI)
      function.slope = p.alibi_slopes[min(sequence, p.batch - 1) * i64(p.slope_batch_stride) + head.index];
    if constexpr (DROPOUT)
      function.dropout = DropoutBits::of(p.device_seed ? *p.device_seed : p.seed, sequence, head.index);
    return function;
  }

  // ---- One score.

  // `derivative` becomes that of the logit by scale * q·k.
  INLINE Wide logit(Wide product, int i, int j, Wide& derivative) const {
    return logit_with(bias(i, j), product, i, j, derivative);
  }
  INLINE Wide logit(Wide product, int i, int j) const {
    Wide unused;
    return logit(product, i, j, unused);
  }

  // What `score_mod` is given.
  INLINE Wide score(Wide product, int i, int j) const {
    Wide unused;
    return score_with(bias(i, j), product, i, j, unused);
  }

  // It still lacks `weight_factor`, which is cheapest to apply to the result.
  INLINE Wide final_weight(Wide weight, int i, int j) const { return is_kept(i, j) ? weight : 0; }
  static INLINE Wide weight_factor(const Params& p) { return DROPOUT ? p.keep_scale : 1; }

  // The gradient of a logit, from dout·v and the row's delta.
  INLINE Wide dlogit(Wide weight, Wide dweight, Wide delta, int i, int j) const {
    return weight * ((is_kept(i, j) ? dweight * weight_factor(head.p) : 0) - delta);
  }

  // The gradient of scale * q·k. Where a key is hidden, the derivative of `score_mod` may be anything.
  static INLINE Wide dscore(Wide dlogit, Wide derivative) {
    return MOD_HAS_SLOPE && dlogit == 0 ? 0 : dlogit * derivative;
  }

  INLINE Wide dbias(Wide dlogit, Wide product, int i, int j) const {
    return MOD_HAS_SLOPE ? dscore(dlogit, modified(score(product, i, j), i, j).derivative) : dlogit;
  }

  // ---- A fragment.

  // Returns the derivatives. `bias_of(e)` is the bias of element e, for kernels that have it at hand.
  template <int N, class Place, class Bias>
  INLINE Fragment<N> to_logits(Fragment<N>& scores, Place place, Bias bias_of) const {
    Fragment<N> derivatives;
    UNROLL for (int e = 0; e < scores.SIZE; ++e) {
      Wide derivative;
      scores.at[e] = logit_with(bias_of(e), scores.at[e], place.query(e), place.key(e), derivative);
      derivatives.at[e] = derivative;
    }
    return derivatives;
  }
  template <int N, class Place> INLINE Fragment<N> to_logits(Fragment<N>& scores, Place place) const {
    return to_logits(scores, place, [&](int e) { return bias(place.query(e), place.key(e)); });
  }

  // For products that still lack a power of two in each of the lane's rows, which rounds alike if it joins the scale.
  template <int N>
  INLINE void to_logits_descaled(Fragment<N>& scores, QueriesByKeys place, const float (&descales)[2]) const {
    if constexpr (ONLY_SCALES && !DEFERS_SCALE) {
      UNROLL for (int e = 0; e < scores.SIZE; ++e)
        scores.at[e] = rounded_product(scores.at[e], descales[scores.half_of(e)] * float(head.p.scale));
    } else {
      scores.scale_rows(descales);
      to_logits(scores, place);
    }
  }

  template <int N, class Place> INLINE void to_final_weights(Fragment<N>& weights, Place place) const {
    UNROLL for (int e = 0; e < weights.SIZE; ++e)
      weights.at[e] = final_weight(weights.at[e], place.query(e), place.key(e));
  }

 private:
  INLINE Wide bias(int i, int j) const {
    return BIAS ? Wide(widen(head.element_of(head.p.bias, head.bias_entry, i, j))) : Wide(0);
  }

  INLINE bool is_kept(int i, int j) const { return !DROPOUT || dropout.at(i, j) >= head.p.drop_below; }

  INLINE ScoreMod::Result modified(Wide score, int i, int j) const {
    return (*head.p.score_mod)(score, head.sequence.index, head.index, i, j);
  }

  INLINE Wide logit_with(Wide bias, Wide product, int i, int j, Wide& derivative) const {
    const Wide score = score_with(bias, product, i, j, derivative);
    if constexpr (!SCORE_MOD) return score;
    const auto [logit, slope] = modified(score, i, j);
    derivative *= slope;
    return BIAS && bias == -INF ? bias : logit;
  }

  INLINE Wide score_with(Wide bias, Wide product, int i, int j, Wide& derivative) const {
    const Params& p = head.p;
    derivative = 1;
    if constexpr (DEFERS_SCALE) return product;
    if constexpr (ONLY_SCALES) return rounded_product(product, p.scale);
    Wide x = SCORE_MOD ? rounded_product(product, p.scale) : product * p.scale;
    if constexpr (SOFTCAP) {
      const Wide inner = product * p.scale_over_softcap;
      const Wide capped = SAME<Element, bf16> ? rough_tanh(inner) : tanh(inner);
      x = capped * p.softcap;
      derivative = fmax(1 - capped * capped, Wide(0));  // fmax turns a hidden key's NaN into 0
    }
    if constexpr (ALIBI) x -= slope * Wide(abs(i + head.sequence.offset - j));
    if constexpr (BIAS) x = bias == -INF ? bias : x + bias;  // -inf hides a key even if its score is NaN
    return x;
  }
};

// What a kernel's logits must still be multiplied by, for exp and for exp2.
INLINE Wide logit_scale(const Params& p) { return ScoreFunction::DEFERS_SCALE ? p.scale : Wide(1); }
INLINE Wide logit_scale_log2(const Params& p) { return ScoreFunction::DEFERS_SCALE ? p.scale_log2 : Wide(LOG2_E); }
