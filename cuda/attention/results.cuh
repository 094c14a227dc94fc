// Slabs of results, written straight from registers.
#pragma once
#include "attention/operands.cuh"
#include "attention/softmax.cuh"

// Writes a slab whose first element is (row, column) of a result with `dim` columns. A quad writes 32 bytes at once.
template <int N> INLINE void write_slab(Rows<Element> to, int dim, int row, int column, const Slab<N>& slab) {
  const int lane = lane_index();
  UNROLL for (int half = 0; half < 2; ++half) {
    const int own_row = row + slab_first_row() + 8 * half;
    UNROLL for (int first = 0; first < N; first += SPLIT ? 8 : 16) {
      const float* at = slab.at + first / 2 + 2 * half;
      int d = column + first + slab_first_column();
      uint2 bits{__float_as_uint(at[0]), __float_as_uint(at[1])};
      if constexpr (!SPLIT) {  // neighbouring lanes trade, so that each has four columns in a row
        const u32 left = pack<Half>(at[0], at[1]), right = pack<Half>(at[4], at[5]);
        const u32 other = __shfl_xor_sync(ALL_LANES, lane % 2 ? left : right, 1);
        bits = lane % 2 ? uint2{other, right} : uint2{left, other};
        d += lane % 2 * 6;
      }
      if (own_row < to.count && d < dim) *reinterpret_cast<uint2*>(to[own_row] + d) = bits;
    }
  }
}

// The output and lse of the 16 queries from query `first`.
template <int N, class Softmax>
INLINE void write_output(const Head& head, const Softmax& softmax, int first, Slab<N>& out, int dim) {
  const Params& p = head.p;
  const Sequence& sequence = head.sequence;
  UNROLL for (int half = 0; half < 2; ++half) {
    const int i = first + slab_first_row() + 8 * half;
    const RowEnd end = softmax.finish(head, half, i);
    UNROLL for (int e = 0; e < out.SIZE; ++e)  // a row past the length may have met NaN in the bias
      if (out.half_of(e) == half) out.at[e] = RAGGED && i >= sequence.q_len ? 0 : out.at[e] * end.factor;
    if (p.lse && i < sequence.q_rows && lane_index() % 4 == 0) p.lse[sequence.row_index(p, head.index, i)] = end.lse;
  }
  write_slab(query_results(sequence, p.out, head.index, first), dim, 0, 0, out);
}
