// The product of two f16x2 operands on wgmma. Both passes use it, so that their scores agree to the bit.
#pragma once
#include "attention/common/f16x2.cuh"
#include "core/wgmma.cuh"

// The tensor cores cut each term that they add to the precision of the sum so far. So where a few channels make most of
// a logit, as in trained models, their 16 go last. Other heads keep the natural order, whatever their tokens hold.
struct ChannelOrder {
  u32 steps;  // a hex digit each, the first lowest

  // For the whole warp.
  static INLINE ChannelOrder of(const Params& p, const Sequence& sequence, int kv_head) {
    constexpr int STEPS = ceil_div(HEAD_DIM, 16);
    const HeadNotes& notes = HeadNotes::of(p, sequence, kv_head);
    const int own = min(lane_index(), STEPS - 1);
    float size = notes.largest[0][own] * notes.largest[1][own];
    if (size <= 4 * reduce_lanes(size, Min())) size = 0;
    int rank = 0;
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const float other = __shfl_sync(ALL_LANES, size, step);
      rank += other < size || (other == size && step < own);
    }
    return {__reduce_or_sync(ALL_LANES, own << 4 * rank)};
  }

  INLINE int operator()(int k) const { return steps >> 4 * k & 7; }
};

// Where `left(part, k)` and `right(part, k)` give terms 16k to 16k + 15: sums = the two products that have a low part.
// They come first, because the tensor cores round every sum towards zero.
template <int STEPS, bool RIGHT_BY_ROWS = false, bool LEFT_BY_ROWS = false, int N, class Left, class Right>
INLINE void multiply_low_parts(Fragment<N>& sums, Left left, Right right) {
  UNROLL for (int product = 0; product < 2; ++product)
    UNROLL for (int k = 0; k < STEPS; ++k)
      wgmma::step<Half, RIGHT_BY_ROWS, LEFT_BY_ROWS>(sums, left(1 - product, k), right(product, k), product + k > 0);
}

// Starts sums = left * right.
template <int DEPTH, bool RIGHT_BY_ROWS, bool LEFT_BY_ROWS = false, int N, class Left, class Right>
INLINE void start_f16x2_product(Fragment<N>& sums, Left left, Right right) {
  constexpr int STEPS = ceil_div(DEPTH, 16);
  wgmma::begin();
  multiply_low_parts<STEPS, RIGHT_BY_ROWS, LEFT_BY_ROWS>(sums, left, right);
  UNROLL for (int k = 0; k < STEPS; ++k)
    wgmma::step<Half, RIGHT_BY_ROWS, LEFT_BY_ROWS>(sums, left(0, k), right(0, k), true);
  wgmma::commit();
}

// q·k, whose errors the exponential magnifies. A wide head is summed in two halves, so that the tensor cores cut fewer
// sums, and smaller ones.
template <int N> struct F16x2Scores {
  static constexpr int STEPS = ceil_div(HEAD_DIM, 16), EARLY_STEPS = STEPS > 4 ? STEPS / 2 : STEPS;
  Fragment<N> early, late;

  template <class Left, class Right> INLINE void start(Left left, Right right, ChannelOrder order) {
    wgmma::begin();
    multiply_low_parts<STEPS>(early, left, right);
    UNROLL for (int n = 0; n < STEPS; ++n)
      wgmma::step<Half, false>(n < EARLY_STEPS ? early : late, left(0, order(n)), right(0, order(n)), n != EARLY_STEPS);
    wgmma::commit();
  }

  INLINE Fragment<N> finish() {
    wgmma::finish<0>(early);
    if constexpr (EARLY_STEPS < STEPS) {
      wgmma::pin(late);
      UNROLL for (int e = 0; e < early.SIZE; ++e) early.at[e] += late.at[e];
    }
    return early;
  }
};
