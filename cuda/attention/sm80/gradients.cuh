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

// `scores` become the final weights. `dweights` become the gradient of scale * q·k, or with OF_LOGITS that of the logits.
// The fragments lie one below the other, from query i and key j of `tile`.
template <bool OF_LOGITS = false, int FRAGMENTS, int N, class Tile>
INLINE void to_gradients(const Head& head, const Tile& tile, Fragment<N> (&scores)[FRAGMENTS],
                         Fragment<N> (&dweights)[FRAGMENTS], RowTerms terms, int i, int j) {
  static_assert(FRAGMENTS <= 2);
  const auto score_function = ScoreFunction::of(head);
  auto place = [&](int s) { return QueriesByKeys::of(i + 16 * s, j); };
  Fragment<N> derivatives[FRAGMENTS];
  UNROLL for (int s = 0; s < FRAGMENTS; ++s) derivatives[s] = score_function.to_logits(scores[s], place(s));
  if (tile.is_partial())
    UNROLL for (int s = 0; s < FRAGMENTS; ++s) tile.hide(head, scores[s], place(s));
  if (MAY_REBASE && __any_sync(ALL_LANES, needs_rebase(terms.lse)))
    UNROLL for (int s = 0; s < FRAGMENTS; ++s) rebase(head, scores[s], place(s));

  UNROLL for (int s = 0; s < FRAGMENTS; ++s) {
    auto of_row = [&](float x, int half) { return __shfl_sync(ALL_LANES, x, 16 * s + 8 * half + lane_row_offset()); };
    const float shift[2] = {of_row(weight_shift(terms.lse), 0), of_row(weight_shift(terms.lse), 1)};
    const float delta[2] = {of_row(terms.delta, 0), of_row(terms.delta, 1)};
    UNROLL for (int e = 0; e < scores[s].SIZE; ++e) {
      const int half = scores[s].half_of(e), query = place(s).query(e), key = place(s).key(e);
      const bool may_be_nan = ScoreFunction::ADDS_DATA && shift[half] == INF;  // in a row past the length
      const float weight = may_be_nan ? 0 : weight_of(head.p, scores[s].at[e], shift[half]);
      const float dlogit = score_function.dlogit(weight, dweights[s].at[e], delta[half], query, key);
      scores[s].at[e] = score_function.final_weight(weight, query, key);
      dweights[s].at[e] = OF_LOGITS ? dlogit : dlogit * derivatives[s].at[e];
    }
  }
}
