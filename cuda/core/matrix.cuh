// A warp's matrix products, spelled the same for 16-bit elements and for float32.
#pragma once
#include "core/tf32.cuh"

// A piece has 16 rows of 32 bytes: so many terms of a product's sum.
template <class T> constexpr int DEPTH = 32 / sizeof(T);

// Of a product's sum. Unrolled further, float32's parts are split so far ahead that they spill. 16-bit
// heads of any width are summed in one chain, as the other kernels sum them.
template <class T> constexpr int STEPS_AT_ONCE = SAME<T, float> ? 4 : 64;

// Among how many of `warps`, a power of two, so many columns can be shared out in whole pieces.
constexpr int even_shares(int columns, int warps) {
  return columns % (16 * warps) == 0 ? warps : even_shares(columns, warps / 2);
}

// `multiply_add` for any element type.
template <class T, bool SWAPPED = false, int N>
INLINE void add_product(Fragment<N>& sum, int column, const Piece& left, const Piece& right) {
  if constexpr (SAME<T, float>) multiply_add_3xtf32<SWAPPED>(sum, column, left, right);
  else multiply_add<T>(sum, column, left, right);
}

// DEPTH columns of a fragment, to be multiplied with a `transposed_piece`. In float32 both take the even terms before
// the odd.
template <class T, int N> INLINE Piece narrowed_piece(const Fragment<N>& fragment, int column) {
  const float* x = fragment.at + column / 2;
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
  template <bool RIGHT = false> INLINE Piece transposed_piece(int row, int column) const {
    if constexpr (SAME<T, float>) {
      Piece piece;
      UNROLL for (int r = 0; r < piece.SIZE; ++r) {
        const int own = 4 * Tile::index(lane_column_offset() + r / 2, lane_row_offset() / 4) + lane_row_offset() % 4;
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

  // From rows that lie evenly: `from` has their `first`, `stride` and `count`.
  template <int THREADS, class Rows> INLINE void fetch(Rows from, int columns, int thread) {
    const int first = thread / Tile::PERMUTED;  // the thread's other rows are a known number of strides further on
    const T* own = from.first + first * from.stride;
    fetch<THREADS>([&](int row) { return own + (row - first) * from.stride; }, from.count, columns, thread);
  }

  // Fills 16 rows from `row` on.
  INLINE void store(int row, const Fragment<COLUMNS>& fragment) {
    if constexpr (SAME<T, float>) {
      UNROLL for (int e = 0; e < fragment.SIZE; e += 2) {
        const int column = lane_column_offset() + fragment.column_of(e);
        uint4* to =
            tile.vectors + (row + fragment.row_of(e)) * Tile::VECTORS + Tile::index(lane_row_offset(), column / 4);
        reinterpret_cast<float2*>(to)[column / 2 % 2] = {fragment.at[e], fragment.at[e + 1]};
      }
    } else {
      tile.store(row, 0, to_half<T>(fragment));
    }
  }
};

// 16 rows of `left` times the transpose of N rows of `right`.
template <int N, bool SWAPPED = false, class T, int LEFT_ROWS, int RIGHT_ROWS, int COLUMNS>
INLINE Fragment<N> row_products(const SharedMatrix<T, LEFT_ROWS, COLUMNS>& left, int left_row,
                            const SharedMatrix<T, RIGHT_ROWS, COLUMNS>& right, int right_row) {
  auto over = [&](int first) {
    Fragment<N> sum;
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
  Fragment<N> sum;
  sum.fill(0);
  NO_UNROLL for (int first = 0; first < COLUMNS; first += STEPS_AT_ONCE<T> * DEPTH<T>) {
    const Fragment<N> part = over(first);
    UNROLL for (int e = 0; e < sum.SIZE; ++e) sum.at[e] += part.at[e];
  }
  return sum;
}

// sum += weights * (N rows of `right`).
template <int N, class T, int ROWS, int COLUMNS>
INLINE void add_weighted_rows(Fragment<COLUMNS>& sum, const Fragment<N>& weights,
                              const SharedMatrix<T, ROWS, COLUMNS>& right, int row) {
  UNROLL for (int k = 0; k < N; k += DEPTH<T>) {
    const Piece piece = narrowed_piece<T>(weights, k);
    UNROLL for (int n = 0; n < COLUMNS; n += 16)
      add_product<T>(sum, n, piece, right.template transposed_piece<true>(row + k, n));
  }
}
