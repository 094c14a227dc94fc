// The backward pass of one fragment of scores, for the kernels of all gradients alike.
#pragma once

#include "attention/common/dropout.h"
#include "attention/common/mask.h"
#include "attention/common/softmax.h"

namespace ua {

// For the query of each of a fragment's scores: its lse, and what passes/lse_residual.metal, passes/delta.metal and the
// dq kernel found. The small terms are kept apart, since adding them to the large ones would round them away.
struct RowTerms {
  Fragment lse, lse_residual, delta, delta_error;

  // A query past the sequence's length is hidden, so any terms will do for it.
  template <bool kKeysOnRows>
  static UA_INLINE RowTerms load(const thread Arguments& args, Head head, Place<kKeysOnRows> place) {
    RowTerms terms;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      if (kKeysOnRows && e % 2 == 0) pace_loads();
      const long row = head.row_index(args, place.query(e));
      terms.lse.at[e] = args.lse[row];
      terms.lse_residual.at[e] = kLseResidual ? args.lse_residual[row] : 0.0f;
      terms.delta.at[e] = args.delta[row];
      terms.delta_error.at[e] = kDeltaError ? args.delta_error[row] : 0.0f;
    }
    return terms;
  }
};

// All are 0 where a score is hidden.
struct ScoreGradients {
  Fragment weights;    // P, before dropout
  Fragment dlogits;    // dS
  Fragment dscores;    // the gradient of what `score_mod` is given, which is also dbias
  Fragment dproducts;  // the gradient of q·k, divided by `ScoreFunction::gradient_scale`

  // `dweights` are the products dout·v, after `Dropout::apply`.
  static UA_INLINE ScoreGradients of(const thread Arguments& args, Logits logits, Fragment dweights, RowTerms terms,
                                     Visibility visible) {
    ScoreGradients g;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      const float dweight = dweights.at[e] * Dropout::keep_scale(args);
      g.weights.at[e] =
          weight_of(logits.rounded.at[e], logits.remainders.at[e], terms.lse.at[e], terms.lse_residual.at[e]);
      g.dlogits.at[e] = g.weights.at[e] * ((dweight - terms.delta.at[e]) - terms.delta_error.at[e]);
      g.dscores.at[e] = g.dlogits.at[e] * logits.slopes.at[e];
      g.dproducts.at[e] = g.dlogits.at[e] * logits.derivatives.at[e];
    }
    visible.fill_hidden(g.weights, 0.0f);
    visible.fill_hidden(g.dlogits, 0.0f);
    visible.fill_hidden(g.dscores, 0.0f);
    visible.fill_hidden(g.dproducts, 0.0f);
    return g;
  }
};

}  // namespace ua
