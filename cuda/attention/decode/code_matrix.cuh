// Quantized keys or values that stay codes in shared memory, and become elements in the registers of a product.
//
// `ldmatrix` hands a lane a word of codes where it would hand it two elements, so the codes are not in the columns that
// the tensor cores take them for. They are left there: the queries' columns are put in the keys' order, and the sums
// of values are put in order once, at the end.
//
// A row of fp8 has one scale, so that goes on its score and on its weight, which are fewer than its elements.
#pragma once
#include "attention/common/kv_cache.cuh"
#include "core/matrix.cuh"

constexpr int CODE_BITS = QUANTIZED_BITS == 4 ? 4 : 8;
constexpr int CODES_IN_HALF = 16 / CODE_BITS, CODES_IN_VECTOR = 8 * CODES_IN_HALF;  // of a word; of 16 bytes

// Each GROUP_SIZE columns of a row share a scale and a bias.
template <int ROWS, int COLUMNS, int GROUP_SIZE> struct CodeMatrix {
  static constexpr int VECTORS = COLUMNS / CODES_IN_VECTOR, GROUPS = COLUMNS / GROUP_SIZE;
  using Tile = SharedTile<ROWS, 16 * ceil_div(VECTORS, 2)>;
  using Scale = Choose<Dequantizer<Element, ScaleElement>::IN_PAIRS, ScaleElement, float>;
  using Group = Dequantizer<Element, Scale>;

  Tile tile;
  Group groups[GROUPS][ROWS];

  static constexpr bool starts_group(int vector) { return vector * CODES_IN_VECTOR % GROUP_SIZE == 0; }
  INLINE const Group& group(int row, int vector) const { return groups[vector * CODES_IN_VECTOR / GROUP_SIZE][row]; }

  // Each column times the scale of a row, from `row` on.
  template <int N> INLINE Fragment<N> times_scales(Fragment<N> x, int row) const {
    UNROLL for (int e = 0; e < x.SIZE; ++e)
      x.at[e] *= widen(groups[0][row + lane_column_offset() + x.column_of(e)].scale);
    return x;
  }
};

// The two codes of a key's word that make register n of its operands: those that are cheapest to take out together.
constexpr int first_of_pair(int n) { return FP8 ? 2 * n : n; }
constexpr int second_of_pair(int n) { return FP8 ? 2 * n + 1 : n + CODES_IN_HALF; }

// As `SharedMatrix::fetch`, but at once, and in the order of the keys' codes.
template <int THREADS, int ROWS, int COLUMNS>
INLINE void load_in_code_order(SharedMatrix<Element, ROWS, COLUMNS>& to, auto row_at, int rows, int thread) {
  constexpr int VECTORS = COLUMNS / CODES_IN_VECTOR;
  for (u32 n = thread; n < ROWS * VECTORS; n += THREADS) {
    const int row = n / VECTORS, first = n % VECTORS * CODES_IN_HALF;
    Vector<Element> given[CODES_IN_HALF] = {};
    if (row < rows)
      UNROLL for (int v = 0; v < CODES_IN_HALF; ++v) given[v] = Vector<Element>::load(row_at(row) + 8 * (first + v));
    UNROLL for (int pair = 0; pair < CODES_IN_HALF; ++pair) {
      Vector<Element> ordered;
      UNROLL for (int e = 0; e < 8; ++e) {
        const int column = e / 2 * 2 * CODES_IN_HALF + (e % 2 ? second_of_pair(pair) : first_of_pair(pair));
        ordered.at[e] = given[column / 8].at[column % 8];
      }
      to.tile.vectors[to.tile.index(row, first + pair)] = __builtin_bit_cast(uint4, ordered);
    }
  }
}

// 16 such queries times the transpose of N keys.
template <int N, int QUERIES, int ROWS, int COLUMNS, int GROUP_SIZE>
INLINE Fragment<N> row_products(const SharedMatrix<Element, QUERIES, COLUMNS>& queries, int query_row,
                                const CodeMatrix<ROWS, COLUMNS, GROUP_SIZE>& keys, int key_row) {
  Fragment<N> sum = {};
  Piece words[N / 16];
  typename CodeMatrix<ROWS, COLUMNS, GROUP_SIZE>::Group groups[N / 8];
  UNROLL for (int vector = 0; vector < keys.VECTORS; ++vector) {
    if (vector % 2 == 0)
      UNROLL for (int n = 0; n < N; n += 16) words[n / 16] = keys.tile.piece(n, 8 * vector, {u32(key_row)});
    if (!FP8 && keys.starts_group(vector))
      UNROLL for (int n = 0; n < N; n += 8) groups[n / 8] = keys.group(key_row + lane_row_offset() + n, vector);
    UNROLL for (int r = 0; r < CODES_IN_HALF; r += 2) {
      const Piece left = queries.tile.piece(0, vector * CODES_IN_VECTOR + 8 * r, {u32(query_row)});
      UNROLL for (int n = 0; n < N; n += 8) {
        const u32 word = words[n / 16].at[vector % 2 * 2 + n / 8 % 2];
        const auto& group = groups[n / 8];
        auto pair = [&](int r) {
          const int low = first_of_pair(r), high = second_of_pair(r);
          return FP8 ? pair_from_e4m3<Element>(word, low, high) : group.pair(word, low, group, high);
        };
        mma<Element>(sum.at + n / 2, left.at, pair(r), pair(r + 1));
      }
    }
  }
  return FP8 ? keys.times_scales(sum, key_row) : sum;
}

// sum += weights * (N values), with the columns out of order. Transposed, a word has the same columns of two values,
// one in each half. Product n of a vector takes code n of each half.
template <int N, int ROWS, int COLUMNS, int GROUP_SIZE>
INLINE void add_weighted_rows(Fragment<COLUMNS>& sum, const Fragment<N>& weights,
                              const CodeMatrix<ROWS, COLUMNS, GROUP_SIZE>& values, int row) {
  using Group = CodeMatrix<ROWS, COLUMNS, GROUP_SIZE>::Group;
  struct alignas(2 * sizeof(Group)) Neighbours { Group even, odd; } groups[2];
  constexpr bool SCALES_WEIGHTS = FP8 && SAME<Element, bf16>;  // float16 has not the range
  const Fragment<N> factors = SCALES_WEIGHTS ? values.times_scales(weights, row) : weights;
  UNROLL for (int k = 0; k < N; k += 16) {
    const Piece left = narrowed_piece<Element>(factors, k);
    Piece words;
    UNROLL for (int vector = 0; vector < values.VECTORS; ++vector) {
      if (vector % 2 == 0) words = values.tile.template piece<true>(k, 8 * vector, {u32(row)});
      if (values.starts_group(vector))
        UNROLL for (int half = 0; half < 2; ++half)
          groups[half] =
              reinterpret_cast<const Neighbours&>(values.group(row + lane_column_offset() + k + 8 * half, vector));
      UNROLL for (int n = 0; n < CODES_IN_HALF; ++n) {
        auto pair = [&](int half) {
          const u32 word = words.at[vector % 2 + 2 * half];
          if (SCALES_WEIGHTS) return pair_from_e4m3<Element>(word, n, n + CODES_IN_HALF);
          return groups[half].even.pair(word, n, groups[half].odd, n + CODES_IN_HALF);
        };
        mma<Element>(sum.at + 4 * (vector * CODES_IN_HALF + n), left.at, pair(0), pair(1));
      }
    }
  }
}

// Of whole vectors of such a sum. A lane has the columns of one word of each vector, and needs two of every eight.
template <int N> INLINE Fragment<N> in_column_order(const Fragment<N>& sum) {
  const int lane = lane_index() % 4;
  Fragment<N> ordered;
  UNROLL for (int e = 0; e < sum.SIZE; ++e) {
    const int eighth = e / 4 % CODES_IN_HALF, first = e / 4 - eighth, holder = (4 * eighth + lane) / CODES_IN_HALF;
    UNROLL for (int pair = 0; pair < CODES_IN_HALF; ++pair) {
      const int code = 2 * pair + e % 2;
      const float own = sum.at[4 * (first + code % CODES_IN_HALF) + 2 * sum.half_of(e) + code / CODES_IN_HALF];
      const float got = __shfl_sync(ALL_LANES, own, holder, 4);
      if (pair == 0 || lane % CODES_IN_HALF == pair) ordered.at[e] = got;
    }
  }
  return ordered;
}
