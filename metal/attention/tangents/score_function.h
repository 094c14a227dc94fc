// The `ScoreFunction` with its tangent: how the logits move, and how their gradients' way back to q·k does.
#pragma once

#include "attention/common/score_function.h"
#include "attention/kv/tangents.h"

namespace ua {

// Only differences within a row count, and these tangents can add much more than that to all of it.
constant constexpr bool kTangentRemainders = kTbias || kTslopes || kTcaptured;

// Of one score.
struct ScoreMotion {
  Curve cap, mod;    // before and after the terms that are added
  float tscaled;     // the tangent of what `cap` is given
  float tscore;      // of what `mod` is given
  TwoFloats tlogit;  // 0 if it is hidden
  float slope_drift;
};

struct DualLogits {
  Logits value;
  ScoreMotion motion[kScores];
};

struct DualScoreFunction {
  ScoreFunction function;
  float tslope;

  static UA_INLINE DualScoreFunction of(const thread Arguments& args, Head head) {
    const long slope = long(min(head.sequence.index, args.batch - 1)) * args.slope_step + head.index;
    return {ScoreFunction::of(args, head), kTslopes ? args.tslopes[slope] : 0.0f};
  }

  template <bool kKeysOnRows>
  UA_INLINE ScoreFunction::Inputs fetch(const thread Arguments& args, Place<kKeysOnRows> place,
                                        thread Visibility& visible) const thread {
    return function.fetch(args, place, visible);
  }

  // Every product of a `tlogit` is inside an fma, so each kernel finds the bits that the row's mean was made of.
  template <bool kKeysOnRows>
  UA_INLINE DualLogits apply(const thread Arguments& args, Dual<Fragment> products, ScoreFunction::Inputs inputs,
                             DualKvSource kv, Place<kKeysOnRows> place, thread Visibility& visible) const thread {
    DualLogits logits;
    logits.value = function.apply(args, products.value, inputs, kv.value, place, visible);
    const float scale = ScoreFunction::gradient_scale(args);
    Fragment tbias = {};
    if (kTbias && visible.any()) tbias = visible.gather(args.tbias, function.bias_entry, function.head.index, place);
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      const Curve cap = ScoreFunction::cap_at(args, products.value.at[e]);
      const ModifiedScore modified = function.modify(args, logits.value.scores.at[e], place, e);
      TwoFloats tscore = {0.0f, 0.0f};
      if (kProductsMove) tscore.rounded = fma(products.tangent.at[e], scale * cap.slope, 0.0f);
      if (kTslopes) tscore.add_product(-tslope, function.distance(place, e));
      if (kTbias) tscore.add_product(tbias.at[e], 1.0f);
      TwoFloats tlogit = kKeepsSlope ? tscore : tscore.times({modified.slope, 0.0f});
      if (kTcaptured) tlogit.add_product(modified.drift, 1.0f);
      if (!kTangentRemainders) tlogit.remainder = 0.0f;
      if (!visible.has(e)) tlogit = {0.0f, 0.0f};
      const float tscaled = products.tangent.at[e] * scale;
      const Curve mod = {modified.slope, modified.curvature};
      logits.motion[e] = {cap, mod, tscaled, tscore.rounded, tlogit, modified.slope_drift};
    }
    return logits;
  }

  // What a fragment of the scores' gradients adds to that of the head's slope.
  UA_INLINE float slope_gradient(Fragment dscores, QueriesByKeys place) const thread {
    float sum = 0.0f;
    UA_UNROLL for (int e = 0; e < kScores; ++e) sum = fma(-dscores.at[e], function.distance(place, e), sum);
    return sum;
  }
};

// Takes a gradient and its tangent back through a step whose input has the tangent `tinput`.
UA_INLINE Dual<float> back_through(Curve step, float tinput, Dual<float> gradient) {
  const float bend = step.curvature == 0.0f ? 0.0f : gradient.value * step.curvature * tinput;
  return {gradient.value * step.slope, fma(gradient.tangent, step.slope, bend)};
}

}  // namespace ua
