// The product of two split operands on wgmma. Both passes use it, so that their scores agree to the bit.
#pragma once
#include "attention/operands.cuh"
#include "core/wgmma.cuh"

// Starts sums = left * right, where `left(part, k)` and `right(part, k)` give terms 16k to 16k + 15. The small products
// come first, because the tensor cores round every sum towards zero.
template <int DEPTH, bool RIGHT_BY_ROWS, bool LEFT_BY_ROWS = false, int N, class Left, class Right>
INLINE void start_split_product(Slab<N>& sums, Left left, Right right) {
  wgmma::begin();
  UNROLL for (int product = 0; product < 3; ++product)
    UNROLL for (int k = 0; k < ceil_div(DEPTH, 16); ++k)
      wgmma::step<Half, RIGHT_BY_ROWS, LEFT_BY_ROWS>(sums, left(product == 0, k), right(product == 1, k),
                                                     product + k > 0);
  wgmma::commit();
}
