// The tensor cores as one warp uses them, and the tiles in shared memory that feed them.
//
// Turing (sm_75) has only float16, takes a product in two steps, and copies through registers.
#pragma once
#include "core/fragment.cuh"

// Turing's product, which is half as deep: sum (16 x 8) += left (16 x 8) * right (8 x 8), in float16.
INLINE void mma_of_8(float* sum, const u32* left, u32 right) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(left[0]), "r"(left[1]), "r"(right));
}

// sum (16 x 8) += left (16 x 16) * right (16 x 8), in 4, 4 and 2 registers.
template <class T> INLINE void mma(float* sum, const u32* left, u32 right_low, u32 right_high) {
  static_assert(SAME<T, f16> || (SAME<T, bf16> && ARCH >= 80));
#if ARCH < 80
  mma_of_8(sum, left, right_low), mma_of_8(sum, left + 2, right_high);
#else
#define MMA(TYPE)                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "        \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])              \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high))
  if constexpr (SAME<T, f16>) MMA("f16");
  else MMA("bf16");
#undef MMA
#endif
}

// A product takes 16 x 16 pieces. Its right operand is held transposed: the piece's rows are the result's columns.
using Piece = HalfFragment<16>;

// Columns `column` to `column + 15` of a fragment.
template <int N> INLINE Piece piece_of(const HalfFragment<N>& fragment, int column) {
  const u32* at = fragment.at + column / 4;
  return {at[0], at[1], at[2], at[3]};
}

// Columns `column` to `column + 15` of sum += left * transpose(right).
template <class T, int N>
INLINE void multiply_add(Fragment<N>& sum, int column, const Piece& left, const Piece& right) {
  mma<T>(sum.at + column / 2, left.at, right.at[0], right.at[2]);
  mma<T>(sum.at + column / 2 + 4, left.at, right.at[1], right.at[3]);
}

// Starts a copy of BYTES (4, 8 or 16) to shared memory. Unless `real`, nothing is read and zeros arrive. L2 fetches the
// whole line, which narrow heads share with their neighbours: that is worth 4% at head dim 16.
template <int BYTES = 16> INLINE void copy_async(u32 to, const void* from, bool real = true) {
#if ARCH < 80
  using Bits = Choose<BYTES == 16, uint4, Choose<BYTES == 8, uint2, u32>>;
  *static_cast<Bits*>(__cvta_shared_to_generic(to)) = real ? *static_cast<const Bits*>(from) : Bits{};
#else
#define COPY(CACHE)                                                                \
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %3, 0;"                       \
               "cp.async." CACHE ".shared.global.L2::128B [%0], [%1], %2, skip; }" \
               ::"r"(to), "l"(from), "n"(BYTES), "r"(u32(real)) : "memory")
  if constexpr (BYTES == 16) COPY("cg");
  else COPY("ca");
#undef COPY
#endif
}

// The copies that this thread has started since the last call become a group.
INLINE void commit_copies() {
  if constexpr (ARCH >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Until no more than the newest PENDING groups of this thread are under way. Other threads' copies need a barrier too.
template <int PENDING = 0> INLINE void wait_for_copies() {
  if constexpr (ARCH >= 80) asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A barrier after which all that the block's threads have started to copy is there.
INLINE void wait_for_all_copies() {
  commit_copies();
  wait_for_copies();
  __syncthreads();
}

// ROWS x COLUMNS 16-bit elements in shared memory, both multiples of 16. The 16-byte vectors of each row are permuted
// so that the same vector of 8 successive rows lies in 8 different groups of banks.
template <int ROWS, int COLUMNS> struct alignas(128) SharedTile {
  static constexpr int VECTORS = COLUMNS / 8;                                        // in a row
  static constexpr int PERMUTED = VECTORS % 8 == 0 ? 8 : VECTORS % 4 == 0 ? 4 : 2;  // vectors that trade places
  uint4 vectors[ROWS * VECTORS];

  static INLINE int index(int row, int vector) { return row * VECTORS + (vector ^ (row & 7) / (8 / PERMUTED)); }

  // A warp's own part of the tile starts at an origin known only at run time. Its row is a multiple of 16, and its
  // column a multiple of 64 or of a power of two that the part is no wider than.
  struct Origin { u32 row, column; };

  // The piece whose first element is (row, column), both multiples of 16, or its transpose. One that is to be the RIGHT
  // operand is loaded in the order in which `mma` wants its registers, which saves moving them.
  template <bool TRANSPOSED = false, bool RIGHT = false>
  INLINE Piece piece(int row, int column, Origin origin = {}) const {
    const int lane = lane_index();
    const bool across = TRANSPOSED != RIGHT;
    const int own_row = across ? lane % 8 + lane / 16 * 8 : lane % 16, own_vector = across ? lane / 8 % 2 : lane / 16;
    const u32 own = 16 * index(origin.row + own_row, origin.column / 8 + own_vector);
    u32 at[4];
    load_matrices<TRANSPOSED>(at, shared_address(vectors) + moved(own, row, column / 8));
    return {at[0], at[RIGHT ? 2 : 1], at[RIGHT ? 1 : 2], at[3]};
  }

  // Puts a fragment's first element at (row, column), multiples of 16 and 8.
  template <int N> INLINE void store(int row, int column, const HalfFragment<N>& fragment, Origin origin = {}) {
    const u32 own = 16 * index(origin.row + lane_row_offset(), origin.column / 8) + 2 * lane_column_offset();
    UNROLL for (int r = 0; r < fragment.SIZE; ++r)
      *reinterpret_cast<u32*>(reinterpret_cast<u8*>(vectors) + moved(own, row + r % 2 * 8, column / 8 + r / 2)) =
          fragment.at[r];
  }

  // A lane's offset in bytes, moved by a multiple of 8 rows and by some vectors. Hiding where `own` came from keeps the
  // compiler from merging the constants into it, so that all accesses share a few address registers.
  static INLINE u32 moved(u32 own, int rows, int vector) {
    asm("" : "+r"(own));
    return (own ^ 16 * (vector & PERMUTED - 1)) + 16 * (rows * VECTORS + (vector & -PERMUTED));
  }

  // Calls `visit(row, vector)` for the share of the first COUNT rows that falls to `thread` of THREADS.
  template <int THREADS, int COUNT = ROWS, class Visit> static INLINE void share_out(int thread, Visit visit) {
    constexpr int ROWS_AT_ONCE = THREADS / PERMUTED;
    UNROLL for (int row = 0; row < COUNT; row += ROWS_AT_ONCE) {
      if (row + ROWS_AT_ONCE > COUNT && row + thread / PERMUTED >= COUNT) break;
      UNROLL for (int vector = 0; vector < VECTORS; vector += PERMUTED)
        visit(row + thread / PERMUTED, vector + thread % PERMUTED);
    }
  }

  // THREADS threads start to copy a matrix of `rows` x `columns` whose rows are `stride` elements apart. The rest of
  // the tile becomes zeros.
  template <int THREADS, class T>
  INLINE void fetch(const T* from, i64 stride, int rows, int columns, int thread = threadIdx.x) {
    constexpr int ROWS_AT_ONCE = THREADS / PERMUTED;
    const int own_row = u32(thread) / PERMUTED, own_vector = u32(thread) % PERMUTED;
    from += own_row * stride + 8 * own_vector;
    UNROLL for (int row = 0; row < ROWS; row += ROWS_AT_ONCE, from += ROWS_AT_ONCE * stride) {
      if (row + ROWS_AT_ONCE > ROWS && own_row >= ROWS - row) break;
      const u32 to = shared_address(vectors) + 16 * (index(own_row + row % 8, own_vector) + row / 8 * 8 * VECTORS);
      UNROLL for (int vector = 0; vector < VECTORS; vector += PERMUTED)
        copy_async(to + 16 * vector, from + 8 * vector, row < rows - own_row && 8 * (vector + own_vector) < columns);
    }
  }
};
