// From a fragment of q·k and one of dout·v, with queries on their rows, to the weights and the gradient of the scores.
#pragma once
#include "attention/common/backward_weights.cuh"

// Of up to 32 queries, one in each lane. They are loaded well before they are used, so they must take few registers.
struct RowTerms {
  float lse, delta;

  static INLINE RowTerms of(const Params& p, const Sequence& sequence, int head, int first_query) {
    const int i = first_query + lane_index();
    const i64 row = sequence.row_index(p, head, i);
    return i < sequence.q_len ? RowTerms{p.lse[row], p.delta[row]} : RowTerms{-INF, 0};
  }
};

// A key with all of its row's weight has no gradient of its logit, but in f16x2 dout·v and delta do not cancel exactly.
// That shows under a padding bias, beside rows that are spread over all keys. A weight that rounds to 1 leaves less
// than that error to the other keys, unless lse is too large to tell.
INLINE bool is_alone(const Params& p, float weight, float shift) {
  return SAME<Element, float> && ScoreFunction::ADDS_DATA && weight == 1 && abs(shift) < 4 && !p.dlse;
}

// `scores` become the final weights. `dweights` become the gradient of scale * q·k, or with OF_LOGITS that of the
// logits. The fragments lie one below the other, from query i and key j of `tile`.
template <bool OF_LOGITS = false, int FRAGMENTS, int N, class Tile>
INLINE void to_gradients(const Head& head, const Tile& tile, Fragment<N> (&scores)[FRAGMENTS],
                         Fragment<N> (&dweights)[FRAGMENTS], RowTerms terms, int i, int j) {
  static_assert(FRAGMENTS <= 2);
  const auto score_function = ScoreFunction::of(head);
  auto place = [&](int s) { return QueriesByKeys::of(i + 16 * s, j); };
  Fragment<N> derivatives[FRAGMENTS];
  UNROLL for (int s = 0; s < FRAGMENTS; ++s) derivatives[s] = score_function.to_logits(scores[s], place(s));
  const bool any_rebased = MAY_REBASE && __any_sync(ALL_LANES, needs_rebase(terms.lse));
  float shift = plain_shift(terms.lse);
  if (tile.is_partial() | any_rebased) {  // most tiles pay for one test
    UNROLL for (int s = 0; s < FRAGMENTS; ++s) tile.hide(head, scores[s], place(s));
    if (any_rebased) {
      UNROLL for (int s = 0; s < FRAGMENTS; ++s) rebase(head, scores[s], place(s));
      shift = weight_shift(terms.lse);
    }
  }

  UNROLL for (int s = 0; s < FRAGMENTS; ++s) {
    auto of_row = [&](float x, int half) { return __shfl_sync(ALL_LANES, x, 16 * s + 8 * half + lane_row_offset()); };
    const float shifts[2] = {of_row(shift, 0), of_row(shift, 1)};
    const float delta[2] = {of_row(terms.delta, 0), of_row(terms.delta, 1)};
    UNROLL for (int e = 0; e < scores[s].SIZE; ++e) {
      const int half = scores[s].half_of(e), query = place(s).query(e), key = place(s).key(e);
      const bool may_be_nan = ScoreFunction::ADDS_DATA && shifts[half] == INF;  // in a row past the length
      const float weight = may_be_nan ? 0 : weight_of(head.p, scores[s].at[e], shifts[half]);
      float dlogit = score_function.dlogit(weight, dweights[s].at[e], delta[half], query, key);
      if (is_alone(head.p, weight, shifts[half])) dlogit = 0;
      scores[s].at[e] = score_function.final_weight(weight, query, key);
      dweights[s].at[e] = OF_LOGITS ? dlogit : score_function.dscore(dlogit, derivatives[s].at[e]);
    }
  }
}
