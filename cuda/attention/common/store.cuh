// Results go from fragments straight to global memory, which leaves all of shared memory to the loads that run ahead.
#pragma once
#include "attention/common/rows.cuh"
#include "core/fragment.cuh"

// Among each LANES neighbouring lanes, lane l ends up with what was x[l] in each of them.
template <int LANES> INLINE void transpose_among_lanes(u32 (&x)[LANES]) {
  UNROLL for (int bit = 1; bit < LANES; bit *= 2) {
    const bool upper = lane_index() & bit;
    UNROLL for (int low = 0; low < LANES; ++low) {
      if (low & bit) continue;
      const u32 got = __shfl_xor_sync(ALL_LANES, upper ? x[low] : x[low + bit], bit);
      x[low] = upper ? got : x[low];
      x[low + bit] = upper ? x[low + bit] : got;
    }
  }
}

// If the lane's row `half` exists, stores its first `columns` times `factor`, and zeros if that is 0, whatever the row
// holds. The whole warp calls it. A lane has only two neighbouring columns of every eight, so for 16-bit elements the
// lanes of a quad trade pairs first, until each has BYTES in a row, 8 or 16. 16 take twice the shuffles.
template <int BYTES = 8, int FIRST = 0, class T, int N>
INLINE void store_row(T* to, bool exists, int columns, const Fragment<N>& fragment, int half, float factor) {
  constexpr int LANES = SAME<T, float> ? 1 : BYTES == 16 && N - FIRST >= 32 ? 4 : 2, WORDS = SAME<T, float> ? 2 : LANES;
  struct alignas(4 * WORDS) { u32 at[WORDS]; } words;
  const float* x = fragment.at + FIRST / 2 + 2 * half;
  UNROLL for (int n = 0; n < WORDS; ++n) {
    if constexpr (SAME<T, float>) words.at[n] = __float_as_uint(x[n] * factor);
    else words.at[n] = pack<T>(x[4 * n] * factor, x[4 * n + 1] * factor);
    if (factor == 0) words.at[n] = 0;
  }
  if constexpr (LANES > 1) transpose_among_lanes(words.at);
  const int lane = lane_index() % 4, own = FIRST + lane % LANES * 8 + lane / LANES * 2 * LANES;
  using Bits = Choose<WORDS == 4, uint4, uint2>;
  if (exists && own < columns) *reinterpret_cast<Bits*>(to + own) = __builtin_bit_cast(Bits, words);
  if constexpr (FIRST + 8 * LANES < N) store_row<BYTES, FIRST + 8 * LANES>(to, exists, columns, fragment, half, factor);
}

// A fragment from column FIRST on, whose first row is the first of `to`. `factors` are for the lane's two rows.
template <int BYTES = 8, int FIRST = 0, class T, int N>
INLINE void store_rows(Rows<T> to, int columns, const Fragment<N>& fragment, const float (&factors)[2]) {
  to = to.from_row(lane_row_offset());
  UNROLL for (int half = 0; half < 2; ++half)
    store_row<BYTES, FIRST>(to[8 * half], 8 * half < to.count, columns, fragment, half, factors[half]);
}

// Where the output of a warp's 16 queries goes, once they have met all their keys.
struct OutputRows {
  Element* first;
  int count;
  float factors[2];

  // For the queries from query i. It stores their lse. `softmax` is anything with OnlineSoftmax's `finish`.
  template <class Softmax> static INLINE OutputRows finish(const Head& head, const Softmax& softmax, int i) {
    const Params& p = head.p;
    const Rows<Element> to = query_results(head.sequence, p.out, head.index, i);
    const int upper_row = lane_row_offset();
    const auto upper = softmax.finish(head, 0, i + upper_row), lower = softmax.finish(head, 1, i + upper_row + 8);
    const int half = lane_index() % 4, row = upper_row + 8 * half;  // two lanes of a quad store one lse each
    if (p.lse && half < 2 && row < to.count)
      p.lse[head.sequence.row_index(p, head.index, i) + row] = half ? lower.lse : upper.lse;
    return {to.first, to.count, {upper.factor, lower.factor}};
  }

  template <int BYTES = 8, int N> INLINE void store(const Params& p, const Fragment<N>& out, int columns) const {
    store_rows<BYTES>(rows(p), columns, out, factors);
  }
  INLINE Rows<Element> rows(const Params& p) const { return {first, p.out.strides[2], count}; }
};
