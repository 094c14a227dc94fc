// The score function: how a product q·k becomes a logit, and what that does to its gradient.
// It scales the product, then applies softcap, ALiBi and the bias. An option that is off compiles to nothing.
#pragma once

#include "attention/common/mask.h"

namespace ua {

// Whether `fetch` can hide scores in a tile that is not partial.
constant constexpr bool kScoreFunctionHides = kBias;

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

  // Products become logits. Returns each logit's derivative by its product, divided by `gradient_scale`.
  template <bool kKeysOnRows>
  UA_INLINE Fragment apply(const thread Arguments& args, thread Fragment& scores, Inputs inputs,
                           Place<kKeysOnRows> place) const thread {
    Fragment derivatives;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      const float capped = kSoftcap ? precise::tanh(scores.at[e] * args.scale_over_softcap) : 0.0f;
      float logit = kSoftcap ? capped * args.softcap : scores.at[e] * args.scale;
      if (kAlibi) logit -= slope * float(abs(place.query(e) + head.sequence.offset - place.key(e)));
      if (kBias) logit += inputs.bias.at[e];
      scores.at[e] = logit;
      derivatives.at[e] = 1.0f - capped * capped;
    }
    return derivatives;
  }

  // The factor that all derivatives share. It is applied once, as dq and dk are stored.
  static UA_INLINE float gradient_scale(const thread Arguments& args) { return args.scale; }
};

}  // namespace ua
