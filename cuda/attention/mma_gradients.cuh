// From a slab of q·k and one of dout·v, with queries on their rows, to the weights and the gradient of the scores.
#pragma once
#include "attention/weights.cuh"

// Of up to 32 queries, one in each lane. They are loaded well before they are used, so they must take few registers.
struct RowTerms {
  float lse, delta;

  static INLINE RowTerms of(const Params& p, const Sequence& sequence, int head, int first_query) {
    const int i = first_query + lane_index();
    const i64 row = sequence.row_index(p, head, i);
    return i < sequence.q_len ? RowTerms{p.lse[row], p.delta[row]} : RowTerms{-INF, 0};
  }
};

// `scores` become the weights that dropout keeps, not yet rescaled. `dweights` become the gradient of scale * q·k, or,
// unless THROUGH_CAP, that of the bias. The slabs lie one below the other, from query i and key j.
template <bool THROUGH_CAP, int SLABS, int N>
INLINE void to_gradients(const Head& head, Slab<N> (&scores)[SLABS], Slab<N> (&dweights)[SLABS], RowTerms terms, int i,
                         int j, bool solid) {
  static_assert(SLABS <= 2);
  auto place = [&](int s) { return QueriesByKeys::of(i + 16 * s, j); };
  Slab<N> cap_slopes[SLABS];
  UNROLL for (int s = 0; s < SLABS; ++s) head.to_logits(scores[s], place(s), cap_slopes[s]);
  if (!solid)
    UNROLL for (int s = 0; s < SLABS; ++s) head.hide(scores[s], place(s));
  if (MAY_REBASE && __any_sync(ALL_LANES, needs_rebase(terms.lse)))
    UNROLL for (int s = 0; s < SLABS; ++s) rebase(head, scores[s], place(s));
  UNROLL for (int s = 0; s < SLABS; ++s) {
    auto of_row = [&](float x, int half) { return __shfl_sync(ALL_LANES, x, 16 * s + 8 * half + slab_first_row()); };
    const float shift[2] = {of_row(weight_shift(terms.lse), 0), of_row(weight_shift(terms.lse), 1)};
    const float delta[2] = {of_row(terms.delta, 0), of_row(terms.delta, 1)};
    UNROLL for (int e = 0; e < scores[s].SIZE; ++e) {
      const int half = scores[s].half_of(e);
      const bool kept = head.kept(place(s).query(e), place(s).key(e));
      // A row past the length may have met NaN in the bias.
      const float weight = BIAS && shift[half] == INF ? 0 : weight_of(head.p, scores[s].at[e], shift[half]);
      const float dlogit = weight * (head.through_dropout(dweights[s].at[e], kept) - delta[half]);
      scores[s].at[e] = kept ? weight : 0;
      dweights[s].at[e] = THROUGH_CAP ? dlogit * cap_slopes[s].at[e] : dlogit;
    }
  }
}
