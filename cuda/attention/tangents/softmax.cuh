// The online softmax on dual numbers.
//
// The top of a row is its largest logit so far, with that logit's tangent. So tangents are centred on the heaviest
// key's: neither what they have in common nor that key's own term has to cancel later. The sink is the first key.
#pragma once
#include "attention/tangents/tiles.cuh"

struct DualSoftmax {
  Dual top[Scores::OWN_ROWS];
  Dual sum[Scores::OWN_ROWS];  // this lane's share of Σ exp(logit - top)

  INLINE explicit DualSoftmax(const Head& head) {
    const Dual sink = sink_of(head);
    const bool counts = sink.value != -INF && threadIdx.x % Scores::LANES == 0;
    UNROLL for (int r = 0; r < Scores::OWN_ROWS; ++r) top[r] = sink, sum[r] = {Wide(counts), 0};
  }

  // The weights of a tile, which join the sums. Before that, if any top in the warp moves, `move(r, rescale, at_top)`
  // is called for each row. What it has summed must be multiplied by `rescale`. `at_top(scores, old)` is the element of
  // `scores` at the row's new top, or `old` if that stays.
  template <class Move> INLINE Scores weigh(const Scores& logits, Move move) {
    Wide highest[Scores::OWN_ROWS];
    bool any_rises = false;
    UNROLL for (int r = 0; r < Scores::OWN_ROWS; ++r) {
      highest[r] = top[r].value;
      in_row(r, [&](int e) { highest[r] = max(highest[r], logits.at[e].value); });
      any_rises |= highest[r] > top[r].value;
    }
    if (__any_sync(ALL_LANES, any_rises))
      UNROLL for (int r = 0; r < Scores::OWN_ROWS; ++r)
        raise(r, reduce_lanes<Scores::LANES>(highest[r], Max()), logits, move);

    Scores weights;
    UNROLL for (int r = 0; r < Scores::OWN_ROWS; ++r) {
      const Dual base = top[r].value == -INF ? Dual{} : top[r];  // -inf - -inf would be NaN
      Dual added{};
      in_row(r, [&](int e) { weights.at[e] = exp_of(logits.at[e] - base), added = added + weights.at[e]; });
      sum[r] = sum[r] + added;
    }
    return weights;
  }

  // Once a row has met all its keys. The whole warp calls it.
  struct End {
    Dual inverse_sum;  // 0 for a row without weights
    Wide tlse;
  };
  INLINE End finish(const Head& head, int r, bool exists) const {
    const Dual total = row_total(sum[r]);
    if (!exists || total.value == 0) return {{}, sink_of(head).tangent};
    return {total.reciprocal(), top[r].tangent + total.tangent / total.value};
  }

  template <class Visit> static INLINE void in_row(int r, Visit visit) {
    UNROLL for (int e = 0; e < Scores::SIZE; ++e)
      if (Scores::own_row(e) == r) visit(e);
  }

 private:
  // Where keys tie for the top, any of their numbers is as good a centre as another.
  template <class Move> INLINE void raise(int r, Wide highest, const Scores& logits, Move move) {
    const bool rises = highest > top[r].value;
    auto at_top = [&](const Scores& scores, Dual old) {
      Dual x{-INF, -INF};
      in_row(r, [&](int e) { if (logits.at[e].value == highest) x = scores.at[e]; });
      x = {reduce_lanes<Scores::LANES>(x.value, Max()), reduce_lanes<Scores::LANES>(x.tangent, Max())};
      return rises ? x : old;
    };
    const Dual raised{highest, at_top(logits, top[r]).tangent};
    const Dual rescale = rises ? exp_of(top[r] - raised) : Dual{1, 0};
    move(r, rescale, at_top);
    top[r] = raised, sum[r] = sum[r] * rescale;
  }
};
