// The tangent of the backward pass of one fragment of scores, for the kernels of all gradients alike.
#pragma once

#include "attention/common/dropout.h"
#include "attention/tangents/means.h"

namespace ua {

// Of one query. The second float of each is kept apart, since adding it to the first would round it away.
struct RowStatistics {
  TwoFloats lse;  // the largest logit, and how far lse is above it
  TwoFloats tlse, delta, tdelta;

  static UA_INLINE RowStatistics load(const device float* row) {
    const float4 low = load4(row), high = load4(row + 4);
    return {{low.x, low.y}, {low.z, low.w}, {high.x, high.y}, {high.z, high.w}};
  }

  UA_INLINE void store(device float* row) const thread {
    store4(row, float4(lse.rounded, lse.remainder, tlse.rounded, tlse.remainder));
    store4(row + 4, float4(delta.rounded, delta.remainder, tdelta.rounded, tdelta.remainder));
  }

  UA_INLINE Dual<float> weight(float logit, float remainder, TwoFloats tlogit) const thread {
    const float p = weight_of(logit, remainder, lse.rounded, lse.remainder);
    return {p, kWeightsMove ? p * difference(tlogit, tlse) : 0.0f};
  }

  UA_INLINE Dual<float> dlogit(Dual<float> p, Dual<float> dweight) const thread {
    const float excess = difference({dweight.value, 0.0f}, delta);
    return {p.value * excess, fma(p.tangent, excess, p.value * difference({dweight.tangent, 0.0f}, tdelta))};
  }
};

// For the query of each of a fragment's scores. One past the sequence's length is hidden, so any will do for it.
struct FragmentStatistics {
  RowStatistics at[kScores];

  template <bool kKeysOnRows>
  static UA_INLINE FragmentStatistics load(const thread Arguments& args, Head head, Place<kKeysOnRows> place) {
    FragmentStatistics rows;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      rows.at[e] = RowStatistics::load(args.statistics + head.row_index(args, place.query(e)) * kRowStatistics);
    }
    return rows;
  }
};

// The gradients of the weights before dropout, from dout·v and dout·tv. They are 0 where a score is hidden. The fma
// leaves the compiler no product to contract, so each kernel finds the bits that the row's means were made of.
template <bool kKeysOnRows>
UA_INLINE Dual<Fragment> dweights_of(const thread Arguments& args, Dual<Fragment> products, Dropout dropout,
                                     Place<kKeysOnRows> place, Visibility visible) {
  Fragment kept;
  UA_UNROLL for (int e = 0; e < kScores; ++e) kept.at[e] = visible.has(e) ? Dropout::keep_scale(args) : 0.0f;
  dropout.apply(args, kept, place);
  UA_UNROLL for (int e = 0; e < kScores; ++e) {
    products.value.at[e] = kept.at[e] == 0.0f ? 0.0f : fma(products.value.at[e], kept.at[e], 0.0f);
    products.tangent.at[e] = kept.at[e] == 0.0f ? 0.0f : fma(products.tangent.at[e], kept.at[e], 0.0f);
  }
  return products;
}

// All but the first are 0 where a score is hidden.
struct DualGradients {
  Dual<Fragment> dlogits;
  Fragment tweights;         // before dropout
  Fragment tdscores;         // the tangent of the gradient of what `score_mod` is given, which is also tdbias
  Dual<Fragment> dproducts;  // the gradient of q·k, divided by `ScoreFunction::gradient_scale`

  static UA_INLINE DualGradients of(const thread DualLogits& logits, Dual<Fragment> dweights,
                                    const thread FragmentStatistics& rows, Visibility visible) {
    DualGradients g;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      const ScoreMotion motion = logits.motion[e];
      const Dual<float> p = rows.at[e].weight(logits.value.rounded.at[e], logits.value.remainders.at[e], motion.tlogit);
      const Dual<float> dlogit = rows.at[e].dlogit(p, {dweights.value.at[e], dweights.tangent.at[e]});
      Dual<float> dscore = back_through(motion.mod, motion.tscore, dlogit);
      if (kTcaptured) dscore.tangent = fma(dlogit.value, motion.slope_drift, dscore.tangent);
      const Dual<float> dproduct = back_through(motion.cap, motion.tscaled, dscore);
      g.tweights.at[e] = p.tangent;
      g.dlogits.value.at[e] = dlogit.value;
      g.dlogits.tangent.at[e] = dlogit.tangent;
      g.tdscores.at[e] = dscore.tangent;
      g.dproducts.value.at[e] = dproduct.value;
      g.dproducts.tangent.at[e] = dproduct.tangent;
    }
    visible.fill_hidden(g.tweights, 0.0f);
    visible.fill_hidden(g.tdscores, 0.0f);
    visible.fill_hidden(g.dproducts.value, 0.0f);
    visible.fill_hidden(g.dproducts.tangent, 0.0f);
    return g;
  }
};

}  // namespace ua
