// Matrices in registers, laid out as the tensor cores (mma.sync and wgmma alike) want them.
#pragma once
#include "core/threads.cuh"

// 16 rows by N columns of float, held by a warp. A lane has two rows, lane / 4 and 8 below it, and of every 8 columns
// the two that start at 2 * (lane % 4). So four neighbouring lanes, a quad, share a row.
template <int N> struct Fragment {
  static constexpr int SIZE = N / 2;
  float at[SIZE];

  // Which of the lane's two rows element e is in, and how far its row and column are from the lane's first.
  static constexpr int half_of(int e) { return e / 2 % 2; }
  static constexpr int row_of(int e) { return 8 * half_of(e); }
  static constexpr int column_of(int e) { return e / 4 * 8 + e % 2; }

  // The lane's elements of columns 8n to 8n + 7.
  INLINE float4 four(int n) const { return {at[4 * n], at[4 * n + 1], at[4 * n + 2], at[4 * n + 3]}; }
  INLINE void set_four(int n, float4 x) {
    at[4 * n] = x.x, at[4 * n + 1] = x.y, at[4 * n + 2] = x.z, at[4 * n + 3] = x.w;
  }

  INLINE void fill(float value) { UNROLL for (int e = 0; e < SIZE; ++e) at[e] = value; }
  INLINE void scale_rows(const float (&factor)[2]) {
    UNROLL for (int e = 0; e < SIZE; ++e) at[e] *= factor[half_of(e)];
  }
};

INLINE int lane_row_offset() { return lane_index() / 4; }
INLINE int lane_column_offset() { return lane_index() % 4 * 2; }

// Of an 8 x 8 block of a fragment, one lane of each quad has the diagonal element of its row, in its `pair` of
// elements.
INLINE bool holds_diagonal() { return lane_row_offset() / 2 == lane_index() % 4; }
INLINE float diagonal_of(const float* pair) { return lane_row_offset() % 2 ? pair[1] : pair[0]; }

// The same in 16 bits. Registers 4k to 4k + 3 are the left operand of a product over columns 16k to 16k + 15.
template <int N> struct HalfFragment {
  static constexpr int SIZE = N / 4;
  u32 at[SIZE];
};

template <class T, int N> INLINE HalfFragment<N> to_half(const Fragment<N>& fragment) {
  HalfFragment<N> half;
  UNROLL for (int r = 0; r < half.SIZE; ++r) half.at[r] = pack<T>(fragment.at[2 * r], fragment.at[2 * r + 1]);
  return half;
}

// A warpgroup's four fragments in memory, for the same threads of another to load.
template <int N> struct StoredFragments {
  float4 fours[N / 8][128];  // by 8 columns, and by thread

  INLINE void store(const Fragment<N>& own) {
    UNROLL for (int n = 0; n < N / 8; ++n) fours[n][threadIdx.x % 128] = own.four(n);
  }
  INLINE void load(Fragment<N>& own) const {
    UNROLL for (int n = 0; n < N / 8; ++n) own.set_four(n, fours[n][threadIdx.x % 128]);
  }
};

// Shared memory goes by its 32-bit address.
INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Four 8 x 8 matrices of 16-bit elements. Lane 8m + r gives the address of row r of matrix m, which lands in to[m].
template <bool TRANSPOSED = false> INLINE void load_matrices(u32* to, u32 address) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}
