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

struct NaturalOrder { INLINE int operator()(int k) const { return k; } };

// Starts sums = left * right, where `left(part, k)` and `right(part, k)` give terms 16k to 16k + 15. The small products
// come first, because the tensor cores round every sum towards zero.
template <int DEPTH, bool RIGHT_BY_ROWS, bool LEFT_BY_ROWS = false, int N, class Left, class Right, class Order>
INLINE void start_f16x2_product(Fragment<N>& sums, Left left, Right right, Order order) {
  wgmma::begin();
  UNROLL for (int product = 0; product < 3; ++product)
    UNROLL for (int n = 0; n < ceil_div(DEPTH, 16); ++n) {
      const int k = product == 2 ? order(n) : n;
      wgmma::step<Half, RIGHT_BY_ROWS, LEFT_BY_ROWS>(sums, left(product == 0, k), right(product == 1, k),
                                                     product + n > 0);
    }
  wgmma::commit();
}
