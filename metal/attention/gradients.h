// The backward pass of one slab of scores, for the kernels of dq, dk and dv, and dbias alike.
#pragma once

#include "attention/options.h"
#include "attention/softmax.h"
#include "attention/tiles.h"

namespace ua {

// lse, its residual (lse_residual.metal) and delta (delta.metal) of the query of each of a lane's scores.
struct RowTerms {
  Scores lse, lse_residual, delta;

  // A query past the sequence's length is hidden, so any terms will do for it.
  template <class Place>
  static UA_INLINE RowTerms load(const thread Arguments& args, Head head, Place place) {
    const long row = (long(head.sequence.batch()) * args.heads + head.index) * args.q_len;
    RowTerms terms;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      const int token = min(head.sequence.q_start + place.query(e), args.q_len - 1);
      terms.lse.at[e] = args.lse[row + token];
      terms.lse_residual.at[e] = kBias ? args.lse_residual[row + token] : 0.0f;
      terms.delta.at[e] = args.delta[row + token];
    }
    return terms;
  }
};

// All are 0 where a key is hidden.
struct ScoreGradients {
  Scores weights;    // after dropout, without `keep_scale`
  Scores dlogits;    // which is dbias
  Scores dproducts;  // without `scale`

  // `scores` are the products q·k, and `dweights` the products dout·v.
  template <class Place>
  static UA_INLINE ScoreGradients of(const thread Arguments& args, Head head, Place place, Sight sight, RowTerms terms,
                                     Scores scores, Scores dweights) {
    const Scores cap_slopes = head.to_logits(args, scores, sight, place);
    head.drop(args, dweights, place);
    ScoreGradients g;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      const float dweight = kDropout ? dweights.at[e] * args.keep_scale : dweights.at[e];
      g.weights.at[e] = weight_of(scores.at[e], terms.lse.at[e], terms.lse_residual.at[e]);
      g.dlogits.at[e] = g.weights.at[e] * (dweight - terms.delta.at[e]);
      g.dproducts.at[e] = g.dlogits.at[e] * cap_slopes.at[e];
    }
    head.drop(args, g.weights, place);
    sight.hide(g.weights, 0.0f);
    sight.hide(g.dlogits, 0.0f);
    sight.hide(g.dproducts, 0.0f);
    return g;
  }
};

}  // namespace ua
