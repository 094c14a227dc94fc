// Results go from registers straight to global memory, which leaves all of shared memory to the loads that run ahead.
#pragma once
#include "attention/params.cuh"
#include "core/slab.cuh"

// Lane l of a quad ends up with what was x[l] in each of the four.
INLINE void transpose_in_quad(u32 (&x)[4]) {
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_index() & bit;
    UNROLL for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const u32 got = __shfl_xor_sync(ALL_LANES, upper ? x[low] : x[low + bit], bit);
      x[low] = upper ? got : x[low];
      x[low + bit] = upper ? x[low + bit] : got;
    }
  }
}

// Where a lane's two rows of a slab go, and what they are multiplied by.
struct ResultRows {
  Element* first;   // the upper row; the other is 8 tokens on
  int rows_left;    // from the upper row to the end of the sequence's rows
  float factor[2];  // 0 gives zeros, whatever the sums are

  template <int N> INLINE void store(const Slab<N>& sums, i64 token_stride, int columns) const {
    UNROLL for (int half = 0; half < 2; ++half)
      UNROLL for (int column = 0; column < N; column += 32) {
        u32 pairs[4];
        UNROLL for (int n = 0; n < 4; ++n) {
          const int e = (column / 2 + 4 * n + 2 * half) % sums.SIZE;  // wraps only for columns that are not stored
          pairs[n] = pack<Element>(sums.at[e] * factor[half], sums.at[e + 1] * factor[half]);
          if (factor[half] == 0) pairs[n] = 0;
        }
        transpose_in_quad(pairs);
        const int mine = column + lane_index() % 4 * 8;
        if (8 * half < rows_left && (column + 32 < N || mine < columns))
          *reinterpret_cast<uint4*>(first + 8 * half * token_stride + mine) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
  }
};
