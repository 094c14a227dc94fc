// The score function: how a product q·k becomes a logit, and what that does to its gradient.
// It scales the product, then applies softcap, ALiBi, the bias and the caller's `score_mod`.
// An option that is off compiles to nothing.
#pragma once

#include "attention/common/kv_source.h"
#include "attention/common/large_scores.h"
#include "attention/common/mask.h"

namespace ua {

// Whether `fetch` can hide scores in a tile that is not partial.
constant constexpr bool kScoreFunctionHides = kBias;

// A score's share of the gradient of an array that `score_mod` read.
struct LoadGradient {
  long element;  // counted through all the arrays that get a gradient
  float derivative;
  float curvature, drift;  // how the score and the arrays' tangents move that
};

struct ModifiedScore {
  float logit, slope, curvature;
  LoadGradient loads[kLoadGradients > 0 ? kLoadGradients : 1];
  float drift, slope_drift;  // what the tangents of the arrays add to the logit and to its slope
};

// The first and second derivative of a step of the score function.
struct Curve {
  float slope, curvature;
};

// The caller's function. The host writes it behind the kernel (`score_mod.py`), with the derivatives that are needed.
UA_INLINE ModifiedScore score_mod(const thread Arguments& args, float score, int b, int h, int i, int j);

struct ScoreFunction {
  Head head;
  int bias_entry;  // along the first axis of the bias
  float slope;

  // What it reads from device memory for one fragment.
  struct Inputs {
    Fragment bias;
  };

  static UA_INLINE ScoreFunction of(const thread Arguments& args, Head head) {
    const int sequence = head.sequence.index;
    ScoreFunction function = {head, kBiasRepeats ? int(args.bias_entries[sequence]) : sequence, 0.0f};
    if (kAlibi) function.slope = args.alibi_slopes[long(min(sequence, args.batch - 1)) * args.slope_step + head.index];
    return function;
  }

  // It comes before the tile of keys is loaded, because a bias of -inf hides its score and may hide the whole tile.
  template <bool kKeysOnRows>
  UA_INLINE Inputs fetch(const thread Arguments& args, Place<kKeysOnRows> place,
                         thread Visibility& visible) const thread {
    Inputs inputs = {};
    if (kBias && visible.any()) {
      inputs.bias = visible.gather(args.bias, bias_entry, head.index, place);
      visible.clear_where(inputs.bias, -INFINITY);
    }
    return inputs;
  }

  // Hidden logits are -inf, and those that `score_mod` makes -inf become hidden.
  template <bool kKeysOnRows>
  UA_INLINE Logits apply(const thread Arguments& args, Fragment products, Inputs inputs, KvSource kv,
                         Place<kKeysOnRows> place, thread Visibility& visible) const thread {
    Logits logits;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      const float capped = kSoftcap ? precise::tanh(products.at[e] * args.scale_over_softcap) : 0.0f;
      logits.rounded.at[e] = kSoftcap ? capped * args.softcap : products.at[e] * args.scale;
      logits.remainders.at[e] = 0.0f;
      logits.derivatives.at[e] = 1.0f - capped * capped;
    }
    if (kRemainders && !kSoftcap) sum_large_again(args, logits, kv, place, visible);
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      float logit = logits.rounded.at[e];
      if (kAlibi) logit -= slope * distance(place, e);
      if (kBias) logit += inputs.bias.at[e];
      const ModifiedScore modified = modify(args, logit, place, e);
      const bool is_too_large = (kAlibi || kBias || kScoreMod) && !(abs(modified.logit) < kLargestWithRemainder);
      if (is_too_large || !kKeepsSlope) logits.remainders.at[e] = 0.0f;
      logits.scores.at[e] = logit;
      logits.rounded.at[e] = modified.logit;
      logits.slopes.at[e] = modified.slope;
      logits.derivatives.at[e] *= modified.slope;
    }
    if (kScoreMod) visible.clear_where(logits.rounded, -INFINITY);
    visible.fill_hidden(logits.rounded, -INFINITY);
    return logits;
  }

  // For score `e` of a fragment.
  template <bool kKeysOnRows>
  UA_INLINE ModifiedScore modify(const thread Arguments& args, float score, Place<kKeysOnRows> place,
                                 int e) const thread {
    return score_mod(args, score, head.sequence.index, head.index, place.query(e), place.key(e));
  }

  template <bool kKeysOnRows>
  UA_INLINE float distance(Place<kKeysOnRows> place, int e) const thread {
    return float(abs(place.query(e) + head.sequence.offset - place.key(e)));
  }

  // Of what comes between the scale and the terms that are added. 1 - tanh² would cancel where it saturates.
  static UA_INLINE Curve cap_at(const thread Arguments& args, float product) {
    if (!kSoftcap) return {1.0f, 0.0f};
    const float x = product * args.scale_over_softcap, small = precise::exp(-2.0f * abs(x));
    const float slope = precise::divide(4.0f * small, fma(small, small + 2.0f, 1.0f));
    return {slope, precise::divide(-2.0f * precise::tanh(x) * slope, args.softcap)};
  }

  // The factor that all derivatives share. It is applied once, as dq and dk are stored.
  static UA_INLINE float gradient_scale(const thread Arguments& args) { return args.scale; }

 private:
  // Each lane takes its own large scores in turn, so a SIMD group pays only for the lane that has the most. A fragment
  // is indexed by constants alone, which keeps it in registers.
  template <bool kKeysOnRows>
  UA_INLINE void sum_large_again(const thread Arguments& args, thread Logits& logits, KvSource kv,
                                 Place<kKeysOnRows> place, Visibility visible) const thread {
    uint pending = 0;
    UA_UNROLL for (int e = 0; e < kScores; ++e) pending |= uint(abs(logits.rounded.at[e]) > args.large_score) << e;
    pending &= visible.bits;
    for (int next = 0; pending != 0; pending ^= 1u << next) {
      while (((pending >> next) & 1) == 0) ++next;
      const Token<kHeadDim> query = head.tokens<kHeadDim>(args.q, head.sequence.q_len).token(place.query(next));
      const TwoFloats product = compensated_dot(query, kv.whole_key(place.key(next)));
      const TwoFloats score = product.times({args.scale, args.scale_remainder});
      UA_UNROLL for (int e = 0; e < kScores; ++e) {
        if (e != next || !isfinite(score.rounded)) continue;
        logits.rounded.at[e] = score.rounded;
        logits.remainders.at[e] = abs(score.rounded) < kLargestWithRemainder ? score.remainder : 0.0f;
      }
    }
  }
};

}  // namespace ua
