// Products of tiles without tensor cores, in the wide type, for head dims of any size.
//
// A block's threads form a 16 x 16 square, and each has 4 columns of ROWS / 16 rows of a tile. Operands pass through
// shared memory 64 columns at a time. A product has a barrier before it writes there and one before it reads.
#pragma once
#include "attention/common/rows.cuh"

constexpr int SIMT_THREADS = 256, SIMT_COLUMNS = 64;

template <int ROWS> struct SimtTile {
  static constexpr int OWN_ROWS = ROWS / 16;
  Wide at[OWN_ROWS][4] = {};

  static INLINE int row(int r) { return threadIdx.x / 16 * OWN_ROWS + r; }

  // Both spread a warp's reads over all banks: the first is for tiles of scores, the second for tiles of results.
  static INLINE int score_column(int c) { return threadIdx.x % 16 + 16 * c; }
  static INLINE int result_column(int c) { return threadIdx.x % 16 * 4 + c; }

  template <class Visit> static INLINE void each(Visit visit) {
    UNROLL for (int r = 0; r < OWN_ROWS; ++r)
      UNROLL for (int c = 0; c < 4; ++c) visit(r, c);
  }

  INLINE void operator+=(const SimtTile& other) { each([&](int r, int c) { at[r][c] += other.at[r][c]; }); }
};

// ROWS x DIM sums of weighted rows.
template <int ROWS, int DIM> struct SimtResult {
  static constexpr int TILES = ceil_div(DIM, SIMT_COLUMNS);
  using Tile = SimtTile<ROWS>;
  Tile tiles[TILES];

  INLINE void scale_row(int r, Wide factor) {
    UNROLL for (Tile& tile : tiles)
      UNROLL for (Wide& x : tile.at[r]) x *= factor;
  }

  INLINE void write(Rows<Element> to, Wide factor = 1) const {
    UNROLL for (int t = 0; t < TILES; ++t)
      Tile::each([&](int r, int c) {
        const int d = t * SIMT_COLUMNS + Tile::result_column(c);
        if (Tile::row(r) < to.count && d < DIM) to[Tile::row(r)][d] = narrow<Element>(tiles[t].at[r][c] * factor);
      });
  }
};

// Lives in shared memory. Each 64 terms are summed apart and then added, which keeps long float32 sums accurate.
template <int ROWS> struct alignas(16) SimtProducts {
  using Tile = SimtTile<ROWS>;
  static constexpr int STEP = Vector<Wide>::SIZE, PITCH = SIMT_COLUMNS + STEP;
  Wide left[ROWS][PITCH], right[SIMT_COLUMNS][PITCH];

  // rows * transpose(columns)
  template <int DIM> INLINE Tile products(Rows<Element> rows, Rows<Element> columns) {
    Tile sum;
    for_each_stage<DIM>(rows, columns, [&](int count) {
      Tile part;
      _Pragma("unroll 2") for (int d = 0; d < count; d += STEP) add_products(part, d);
      sum += part;
    });
    return sum;
  }

  // q·k. Where a few channels make most of a logit, every later addition is rounded at their size, so float32 takes
  // Kahan's summation over each 8 terms.
  template <int DIM> INLINE Tile scores(Rows<Element> rows, Rows<Element> columns) {
    if (!SAME<Element, float>) return products<DIM>(rows, columns);
    Tile sum, lost;
    for_each_stage<DIM>(rows, columns, [&](int count) {
      NO_UNROLL for (int d = 0; d < count; d += 2 * STEP) {
        Tile other;
        add_products(lost, d), add_products(other, d + STEP);
        Tile::each([&](int r, int c) {
          const Wide term = lost.at[r][c] + other.at[r][c], before = sum.at[r][c];
          sum.at[r][c] += term;
          lost.at[r][c] = term - (sum.at[r][c] - before);
        });
      }
    });
    return sum;
  }

  // result += weights * values
  template <int DIM>
  INLINE void add_weighted(SimtResult<ROWS, DIM>& result, const Tile& weights, Rows<Element> values) {
    UNROLL for (int t = 0; t < result.TILES; ++t) {
      __syncthreads();
      if (t == 0) Tile::each([&](int r, int c) { left[Tile::row(r)][Tile::score_column(c)] = weights.at[r][c]; });
      stage<DIM>(right, values, t * SIMT_COLUMNS);
      __syncthreads();
      Tile part;
      NO_UNROLL for (int j = 0; j < min(values.count, SIMT_COLUMNS); j += STEP)
        Tile::each([&](int r, int c) {
          const auto a = Vector<Wide>::load(&left[Tile::row(r)][j]);
          UNROLL for (int e = 0; e < STEP; ++e)
            part.at[r][c] +=
                a.at[e] * Vector<Wide>::load(&right[j + e][Tile::result_column(c / STEP * STEP)]).at[c % STEP];
        });
      result.tiles[t] += part;
    }
  }

 private:
  // Calls `use(count)` whenever the next `count` columns of both are in shared memory.
  template <int DIM, class Use> INLINE void for_each_stage(Rows<Element> rows, Rows<Element> columns, Use use) {
    NO_UNROLL for (int first = 0; first < DIM; first += SIMT_COLUMNS) {
      __syncthreads();
      stage<DIM>(left, rows, first);
      stage<DIM>(right, columns, first);
      __syncthreads();
      use(min(DIM - first, SIMT_COLUMNS));
    }
  }

  // Of STEP columns from d on.
  INLINE void add_products(Tile& sum, int d) const {
    Tile::each([&](int r, int c) {
      const auto a = Vector<Wide>::load(&left[Tile::row(r)][d]);
      const auto b = Vector<Wide>::load(&right[Tile::score_column(c)][d]);
      UNROLL for (int e = 0; e < STEP; ++e) sum.at[r][c] += a.at[e] * b.at[e];
    });
  }

  // Columns `first` to `first + 63`, with zeros for what the rows lack.
  template <int DIM, int COUNT> static INLINE void stage(Wide (&to)[COUNT][PITCH], Rows<Element> from, int first) {
    constexpr int WIDTH = Vector<Element>::SIZE, PER_ROW = SIMT_COLUMNS / WIDTH;
    UNROLL for (int top = 0; top < COUNT; top += SIMT_THREADS / PER_ROW) {
      const int row = top + threadIdx.x / PER_ROW, d = threadIdx.x % PER_ROW * WIDTH;
      if (row >= COUNT) break;
      Vector<Element> narrow_values{};
      if (row < from.count && first + d < DIM) narrow_values = Vector<Element>::load(from[row] + first + d);
      UNROLL for (int e = 0; e < WIDTH; ++e) to[row][d + e] = widen(narrow_values.at[e]);
    }
  }
};
