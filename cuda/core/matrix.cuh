// A warp's matrix products, spelled the same for 16-bit elements and for float32.
//
// A float32 is taken as the sum of two tf32 numbers, and a product as three products of those. tf32 has float32's
// exponent, so nothing needs scaling and the operands can be split where they are used: that suits kernels that use
// each element a few times only.
#pragma once
#include "core/mma.cuh"

// A piece has 16 rows of 32 bytes: so many terms of a product's sum.
template <class T> constexpr int DEPTH = 32 / sizeof(T);

// Of a product's sum. Unrolled further, float32's parts are split so far ahead that they spill.
template <class T> constexpr int STEPS_AT_ONCE = SAME<T, float> ? 4 : 16;

// Among how many of `warps`, a power of two, so many columns can be shared out in whole pieces.
constexpr int even_shares(int columns, int warps) {
  return columns % (16 * warps) == 0 ? warps : even_shares(columns, warps / 2);
}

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

// `multiply_add` for any element type. With the factors SWAPPED, the result is the transpose, bit for bit.
template <class T, bool SWAPPED = false, int N>
INLINE void add_product(Slab<N>& sum, int column, const Piece& left, const Piece& right) {
  if constexpr (SAME<T, float>) {
    const auto a = Tf32Parts::of(left), b = Tf32Parts::of(right);
    UNROLL for (int n = 0; n < 2; ++n) {
      float terms[4] = {};  // the tensor cores round towards zero, so the running sum stays out of them
      if constexpr (!SWAPPED) mma_tf32(terms, a.low.at, b.high.at[n], b.high.at[n + 2]);
      mma_tf32(terms, a.high.at, b.low.at[n], b.low.at[n + 2]);
      if constexpr (SWAPPED) mma_tf32(terms, a.low.at, b.high.at[n], b.high.at[n + 2]);
      mma_tf32(terms, a.high.at, b.high.at[n], b.high.at[n + 2]);
      UNROLL for (int e = 0; e < 4; ++e) sum.at[column / 2 + 4 * n + e] += terms[e];
    }
  } else {
    multiply_add<T>(sum, column, left, right);
  }
}

// DEPTH columns of a slab, to be multiplied with a `turned_piece`. In float32 both take the even terms before the odd.
template <class T, int N> INLINE Piece narrowed_piece(const Slab<N>& slab, int column) {
  const float* x = slab.at + column / 2;
  if constexpr (SAME<T, float>)
    return {__float_as_uint(x[0]), __float_as_uint(x[2]), __float_as_uint(x[1]), __float_as_uint(x[3])};
  else return {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
}

// ROWS x COLUMNS elements in shared memory, both multiples of 16.
template <class T, int ROWS, int COLUMNS> struct SharedMatrix {
  using Tile = SharedTile<ROWS, COLUMNS * sizeof(T) / 2>;
  static constexpr int WIDTH = Vector<T>::SIZE;
  Tile tile;

  INLINE Vector<T> vector(int row, int n) const {
    return __builtin_bit_cast(Vector<T>, tile.vectors[Tile::index(row, n)]);
  }

  // 16 rows by DEPTH columns.
  template <bool RIGHT = false> INLINE Piece piece(int row, int column) const {
    return tile.template piece<false, RIGHT>(row, column * int(sizeof(T)) / 2);
  }

  // The transpose of DEPTH rows by 16 columns.
  template <bool RIGHT = false> INLINE Piece turned_piece(int row, int column) const {
    if constexpr (SAME<T, float>) {
      Piece piece;
      UNROLL for (int r = 0; r < piece.SIZE; ++r) {
        const int own = 4 * Tile::index(slab_first_column() + r / 2, slab_first_row() / 4) + slab_first_row() % 4;
        const int n = column / 4 + r % 2 * 2;
        const int word = (own ^ 4 * (n & Tile::PERMUTED - 1)) + 4 * (row * Tile::VECTORS + (n & -Tile::PERMUTED));
        piece.at[r] = reinterpret_cast<const u32*>(tile.vectors)[word];
      }
      return piece;
    } else {
      return tile.template piece<true, RIGHT>(row, column);
    }
  }

  // THREADS threads start to copy `rows` x `columns` elements from `row_at(row)`. The rest becomes zeros.
  template <int THREADS, class RowAt> INLINE void fetch(RowAt row_at, int rows, int columns, int thread) {
    Tile::template share_out<THREADS>(thread, [&](int row, int n) {
      copy_async(shared_address(tile.vectors + Tile::index(row, n)), row_at(row) + WIDTH * n,
                 row < rows && WIDTH * n < columns);
    });
  }

  template <int THREADS> INLINE void fetch(const T* from, i64 stride, int rows, int columns, int thread) {
    const int first = thread / Tile::PERMUTED;  // the thread's other rows are a known number of strides further on
    const T* own = from + first * stride;
    fetch<THREADS>([&](int row) { return own + (row - first) * stride; }, rows, columns, thread);
  }

  // Fills 16 rows from `row` on.
  INLINE void store(int row, const Slab<COLUMNS>& slab) {
    if constexpr (SAME<T, float>) {
      UNROLL for (int e = 0; e < slab.SIZE; e += 2) {
        const int column = slab_first_column() + slab.column_of(e);
        uint4* to = tile.vectors + (row + slab.row_of(e)) * Tile::VECTORS + Tile::index(slab_first_row(), column / 4);
        reinterpret_cast<float2*>(to)[column / 2 % 2] = {slab.at[e], slab.at[e + 1]};
      }
    } else {
      tile.store(row, 0, to_half<T>(slab));
    }
  }
};

// 16 rows of `left` times the transpose of N rows of `right`.
template <int N, bool SWAPPED = false, class T, int LEFT_ROWS, int RIGHT_ROWS, int COLUMNS>
INLINE Slab<N> row_products(const SharedMatrix<T, LEFT_ROWS, COLUMNS>& left, int left_row,
                            const SharedMatrix<T, RIGHT_ROWS, COLUMNS>& right, int right_row) {
  auto over = [&](int first) {
    Slab<N> sum;
    sum.fill(0);
    UNROLL for (int step = 0; step < STEPS_AT_ONCE<T>; ++step) {
      const int k = first + step * DEPTH<T>;
      if (COLUMNS % (STEPS_AT_ONCE<T> * DEPTH<T>) != 0 && k >= COLUMNS) break;
      const Piece piece = left.piece(left_row, k);
      UNROLL for (int n = 0; n < N; n += 16)
        add_product<T, SWAPPED>(sum, n, piece, right.template piece<true>(right_row + n, k));
    }
    return sum;
  };
  if (COLUMNS <= STEPS_AT_ONCE<T> * DEPTH<T>) return over(0);

  // In two levels, so that a large term meets few roundings.
  Slab<N> sum;
  sum.fill(0);
  NO_UNROLL for (int first = 0; first < COLUMNS; first += STEPS_AT_ONCE<T> * DEPTH<T>) {
    const Slab<N> part = over(first);
    UNROLL for (int e = 0; e < sum.SIZE; ++e) sum.at[e] += part.at[e];
  }
  return sum;
}

// sum += weights * (N rows of `right`).
template <int N, class T, int ROWS, int COLUMNS>
INLINE void add_weighted_rows(Slab<COLUMNS>& sum, const Slab<N>& weights,
                              const SharedMatrix<T, ROWS, COLUMNS>& right, int row) {
  UNROLL for (int k = 0; k < N; k += DEPTH<T>) {
    const Piece piece = narrowed_piece<T>(weights, k);
    UNROLL for (int n = 0; n < COLUMNS; n += 16)
      add_product<T>(sum, n, piece, right.template turned_piece<true>(row + k, n));
  }
}

// Writes the first `columns` of the lane's row `half` times `factor`, and zeros if that is 0, whatever the row holds.
// The whole warp calls it. A quad writes 32 bytes at a time, a whole sector, for which 16-bit neighbours trade pairs.
template <class T, int N> INLINE void write_row(T* to, int columns, const Slab<N>& slab, int half, float factor) {
  UNROLL for (int column = 0; column < N; column += DEPTH<T>) {
    const float* x = slab.at + column / 2 + 2 * half;
    uint2 bits;
    int own = column + slab_first_column();
    if constexpr (SAME<T, float>) {
      bits = {__float_as_uint(x[0] * factor), __float_as_uint(x[1] * factor)};
      if (factor == 0) bits = {};
    } else {
      const bool odd = lane_index() % 2;
      const u32 near = pack<T>(x[0] * factor, x[1] * factor), far = pack<T>(x[4] * factor, x[5] * factor);
      const u32 traded = __shfl_xor_sync(ALL_LANES, odd ? near : far, 1);
      bits = factor == 0 ? uint2{} : odd ? uint2{traded, far} : uint2{near, traded};
      own += odd ? 6 : 0;
    }
    if (own < columns) *reinterpret_cast<uint2*>(to + own) = bits;
  }
}
