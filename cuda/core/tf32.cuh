// 3xTF32: a float32 is the sum of two tf32 numbers, and a product is three products of those.
//
// tf32 has float32's exponent, so nothing needs scaling and operands can be converted where they are used. That suits
// kernels that use each element a few times only. For the others f16x2 has twice the speed
// (attention/common/f16x2.cuh).
#pragma once
#include "core/mma.cuh"

// sum (16 x 8) += left (16 x 8) * right (8 x 8). The low 13 bits of the operands are ignored.
INLINE void mma_tf32(float* sum, const u32* left, u32 right_low, u32 right_high) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

struct Tf32Parts {
  Piece high, low;

  static INLINE Tf32Parts of(const Piece& x) {
    Tf32Parts parts;
    UNROLL for (int r = 0; r < x.SIZE; ++r) {
      parts.high.at[r] = (x.at[r] + 0x1000) & ~0x1fff;  // to nearest
      parts.low.at[r] = __float_as_uint(__uint_as_float(x.at[r]) - __uint_as_float(parts.high.at[r]));
    }
    return parts;
  }
};

// `multiply_add` for pieces of 16 x 8 floats. With the factors SWAPPED, the result is the transpose, bit for bit.
template <bool SWAPPED, int N>
INLINE void multiply_add_3xtf32(Fragment<N>& sum, int column, const Piece& left, const Piece& right) {
  const auto a = Tf32Parts::of(left), b = Tf32Parts::of(right);
  UNROLL for (int n = 0; n < 2; ++n) {
    float terms[4] = {};  // the tensor cores round towards zero, so the running sum stays out of them
    if constexpr (!SWAPPED) mma_tf32(terms, a.low.at, b.high.at[n], b.high.at[n + 2]);
    mma_tf32(terms, a.high.at, b.low.at[n], b.low.at[n + 2]);
    if constexpr (SWAPPED) mma_tf32(terms, a.low.at, b.high.at[n], b.high.at[n + 2]);
    mma_tf32(terms, a.high.at, b.high.at[n], b.high.at[n + 2]);
    UNROLL for (int e = 0; e < 4; ++e) sum.at[column / 2 + 4 * n + e] += terms[e];
  }
}

// The same with the running sum in the tensor cores, which spares the additions. It is for sums of a few pieces.
INLINE void chain_3xtf32(Fragment<16>& sum, const Piece& left, const Piece& right) {
  const auto a = Tf32Parts::of(left), b = Tf32Parts::of(right);
  UNROLL for (int n = 0; n < 2; ++n) {
    mma_tf32(sum.at + 4 * n, a.low.at, b.high.at[n], b.high.at[n + 2]);
    mma_tf32(sum.at + 4 * n, a.high.at, b.low.at[n], b.low.at[n + 2]);
    mma_tf32(sum.at + 4 * n, a.high.at, b.high.at[n], b.high.at[n + 2]);
  }
}
