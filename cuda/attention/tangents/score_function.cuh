// The score function on dual numbers, and the other options that have a tangent or a gradient.
//
// The host says which tangents a call has: TQ, TK, TV, TBIAS, TSLOPES, TSINKS and TCAPTURED. Every kernel must find
// the same bits for a logit, so no step is left for the compiler to fuse.
#pragma once
#include "attention/common/score_function.cuh"
#include "core/dual.cuh"

using Dual = DualOf<Wide>;

constexpr bool WEIGHTS_MOVE = TQ || TK || TBIAS || TSLOPES || TSINKS || TCAPTURED;

struct Logit {
  Dual logit, score;          // what `score_mod` returns, and what it is given
  Dual mod_slope, cap_slope;  // the derivatives of `score_mod` and of the softcap

  // From the gradient of the logit to that of the bias, and on to that of scale * q·k.
  INLINE Dual dbias(Dual dlogit) const { return MOD_HAS_SLOPE ? dlogit * mod_slope : dlogit; }
  INLINE Dual dscore(Dual dbias) const { return SOFTCAP ? dbias * cap_slope : dbias; }
};

// For one head. Queries and keys past the arrays' ends are allowed.
struct DualScoreFunction {
  ScoreFunction plain;
  Wide tslope;

  static INLINE DualScoreFunction of(const Head& head) {
    const Params& p = head.p;
    const i64 slope = min(head.sequence.index, p.batch - 1) * i64(p.slope_batch_stride) + head.index;
    return {ScoreFunction::of(head), TSLOPES ? p.tslopes[slope] : 0};
  }

  INLINE Logit logit(Dual product, int i, int j) const {
    const Head& head = plain.head;
    const Params& p = head.p;
    Dual x = times(product, p.scale), cap_slope{1, 0};
    if constexpr (SOFTCAP) {
      const Dual inner = times(product, p.scale_over_softcap);
      const Wide capped = tanh(inner.value), slope = fma(-capped, capped, Wide(1));
      x = {rounded_product(capped, p.softcap), rounded_product(x.tangent, slope)};
      cap_slope = {slope, -2 * capped * slope * inner.tangent};
    }
    if constexpr (ALIBI) x.value = fma(-plain.slope, distance(i, j), x.value);
    if constexpr (TSLOPES) x.tangent = fma(-tslope, distance(i, j), x.tangent);
    const Wide bias = BIAS ? Wide(widen(head.element_of(p.bias, head.bias_entry, i, j))) : 0;
    if constexpr (BIAS) x.value += bias;
    if constexpr (TBIAS) x.tangent += widen(head.element_of(p.tbias, head.bias_entry, i, j));
    const Dual score = x;
    Dual mod_slope{1, 0};
    if constexpr (SCORE_MOD) {
      const auto mod = p.score_mod->motion(score.value, head.sequence.index, head.index, i, j);
      mod_slope = {mod.slope, fma(mod.curvature, score.tangent, mod.slope_drift)};
      x = {mod.logit, TCAPTURED ? fma(score.tangent, mod.slope, mod.drift) : rounded_product(score.tangent, mod.slope)};
    }
    if (BIAS && bias == -INF) x.value = -INF;
    return {x, score, mod_slope, cap_slope};
  }

  // It still lacks `ScoreFunction::weight_factor`.
  INLINE Dual final_weight(Dual weight, int i, int j) const {
    return {plain.final_weight(weight.value, i, j), plain.final_weight(weight.tangent, i, j)};
  }

  // The gradient of a weight, from dout·v.
  INLINE Dual dweight(Dual product, int i, int j) const {
    return times(final_weight(product, i, j), ScoreFunction::weight_factor(plain.head.p));
  }

  // What a score adds to the gradient of its head's slope.
  INLINE Dual dslope(Dual dbias, int i, int j) const { return ALIBI ? dbias * -distance(i, j) : Dual{}; }

 private:
  INLINE Wide distance(int i, int j) const { return abs(i + plain.head.sequence.offset - j); }
  static INLINE Dual times(Dual x, Wide factor) {
    return {rounded_product(x.value, factor), rounded_product(x.tangent, factor)};
  }
};

// The logit of the sink, which is a key whose value is 0. It is -inf without one.
INLINE Dual sink_of(const Head& head) {
  const Wide sink = head.sink();
  return {sink, TSINKS && sink != -INF ? head.p.tsinks[head.index] : 0};
}

// A row's terms of the gradients of its head's slope and sink, where the call has those.
INLINE void store_dslope(const Params& p, i64 row, Wide term) { if constexpr (ALIBI) p.row_dslopes[row] = term; }
INLINE void store_dsink(const Params& p, i64 row, Wide term) { if constexpr (SINKS) p.row_dsinks[row] = term; }
