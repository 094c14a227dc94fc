// Products of tiles without tensor cores, in the wide type, for head dims of any size.
//
// A block's threads form a 16 x 16 square, and each has 4 columns of ROWS / 16 rows of a tile. Operands pass through
// shared memory 64 columns at a time. A product has a barrier before it writes there and one before it reads.
#pragma once
#include "attention/blocks.cuh"
#include "attention/head_notes.cuh"
#include "attention/softmax.cuh"
#include "attention/weights.cuh"

constexpr int PLAIN_THREADS = 256, PLAIN_COLUMNS = 64;

// Behind the float32 kernels on tensor cores, the plain ones do only the heads that could not be split. As there is
// seldom any, their grid is then small, and a block takes many of the `count` tiles.
template <class Do> INLINE void for_each_tile(const Params& p, int count, Do body) {
  wait_for_earlier_grid();
  if (SAME<Element, float> && p.head_notes && !p.head_notes->unsplittable) return;
  NO_UNROLL for (int number = blockIdx.x; number < count; number += gridDim.x) body(number);
}
INLINE bool is_done(const Params& p, const Sequence& sequence, int kv_head) {
  return SAME<Element, float> && p.head_notes && !HeadNotes::of(p, sequence, kv_head).unsplittable;
}

template <int ROWS> struct PlainTile {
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

  INLINE void operator+=(const PlainTile& other) { each([&](int r, int c) { at[r][c] += other.at[r][c]; }); }
};

// ROWS x DIM sums of weighted rows.
template <int ROWS, int DIM> struct PlainResult {
  static constexpr int TILES = ceil_div(DIM, PLAIN_COLUMNS);
  using Tile = PlainTile<ROWS>;
  Tile tiles[TILES];

  INLINE void scale_row(int r, Wide factor) {
    UNROLL for (Tile& tile : tiles)
      UNROLL for (Wide& x : tile.at[r]) x *= factor;
  }

  INLINE void write(Rows<Element> to, Wide factor = 1) const {
    UNROLL for (int t = 0; t < TILES; ++t)
      Tile::each([&](int r, int c) {
        const int d = t * PLAIN_COLUMNS + Tile::result_column(c);
        if (Tile::row(r) < to.count && d < DIM) to[Tile::row(r)][d] = narrow<Element>(tiles[t].at[r][c] * factor);
      });
  }
};

// Lives in shared memory. Each 64 terms are summed apart and then added, which keeps long float32 sums accurate.
template <int ROWS> struct alignas(16) PlainProducts {
  using Tile = PlainTile<ROWS>;
  static constexpr int STEP = Vector<Wide>::SIZE, PITCH = PLAIN_COLUMNS + STEP;
  Wide left[ROWS][PITCH], right[PLAIN_COLUMNS][PITCH];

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
  INLINE void add_weighted(PlainResult<ROWS, DIM>& result, const Tile& weights, Rows<Element> values) {
    UNROLL for (int t = 0; t < result.TILES; ++t) {
      __syncthreads();
      if (t == 0) Tile::each([&](int r, int c) { left[Tile::row(r)][Tile::score_column(c)] = weights.at[r][c]; });
      stage<DIM>(right, values, t * PLAIN_COLUMNS);
      __syncthreads();
      Tile part;
      NO_UNROLL for (int j = 0; j < min(values.count, PLAIN_COLUMNS); j += STEP)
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
    NO_UNROLL for (int first = 0; first < DIM; first += PLAIN_COLUMNS) {
      __syncthreads();
      stage<DIM>(left, rows, first);
      stage<DIM>(right, columns, first);
      __syncthreads();
      use(min(DIM - first, PLAIN_COLUMNS));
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
    constexpr int WIDTH = Vector<Element>::SIZE, PER_ROW = PLAIN_COLUMNS / WIDTH;
    UNROLL for (int top = 0; top < COUNT; top += PLAIN_THREADS / PER_ROW) {
      const int row = top + threadIdx.x / PER_ROW, d = threadIdx.x % PER_ROW * WIDTH;
      if (row >= COUNT) break;
      Vector<Element> narrow_values{};
      if (row < from.count && first + d < DIM) narrow_values = Vector<Element>::load(from[row] + first + d);
      UNROLL for (int e = 0; e < WIDTH; ++e) to[row][d + e] = widen(narrow_values.at[e]);
    }
  }
};

// Softmax over keys that arrive a tile at a time. Sixteen neighbouring lanes share a row.
template <int ROWS> struct PlainSoftmax {
  using Tile = PlainTile<ROWS>;
  Wide top[Tile::OWN_ROWS], sum[Tile::OWN_ROWS] = {};

  INLINE PlainSoftmax() { UNROLL for (Wide& x : top) x = -INF; }

  // The products of the tile at query i and key j become the weights that dropout keeps. `rescale(r, factor)` is for
  // what row r has accumulated with earlier weights.
  template <class Rescale> INLINE void update(const Head& head, Tile& scores, int i, int j, Rescale rescale) {
    UNROLL for (int r = 0; r < Tile::OWN_ROWS; ++r) {
      const int query = i + Tile::row(r);
      Wide highest = top[r], unused, tile_sum = 0;
      UNROLL for (int c = 0; c < 4; ++c) {
        const int key = j + Tile::score_column(c);
        Wide& x = scores.at[r][c];
        x = head.visible(query, key) ? head.logit(x, head.bias(query, key), query, key, unused) : -Wide(INF);
        highest = max(highest, x);
      }
      highest = reduce_lanes<16>(highest, Max());
      const Wide base = highest == -INF ? 0 : highest;  // -inf - -inf would be NaN
      UNROLL for (int c = 0; c < 4; ++c) {
        const Wide weight = fast_exp((scores.at[r][c] - base) * logit_unit(head.p));
        tile_sum += weight;
        scores.at[r][c] = head.kept(query, j + Tile::score_column(c)) ? weight : 0;
      }
      const Wide shrink = fast_exp((top[r] - base) * logit_unit(head.p));
      top[r] = highest;
      sum[r] = sum[r] * shrink + tile_sum;
      rescale(r, shrink);
    }
  }

  INLINE RowEnd finish(const Head& head, int r) const {
    return finish_row(head, rounded_product(top[r], logit_unit(head.p)), reduce_lanes<16>(sum[r], Sum()));
  }
};

// What the backward pass knows of a tile of scores. All three are 0 for a key that is hidden.
template <int ROWS> struct PlainGradients {
  using Tile = PlainTile<ROWS>;
  Tile weights;  // those that dropout keeps, not yet rescaled
  Tile dlogits;  // the gradient of the bias
  Tile dscores;  // the gradient of scale * q·k

  // For the tile whose first query is i and first key j. Without DERIVATIVES only `weights` is of use.
  template <bool KEYS_ON_ROWS, bool DERIVATIVES = true>
  static INLINE PlainGradients of(PlainProducts<ROWS>& products, const Head& head, int i, int j) {
    const Params& p = head.p;
    const Sequence& sequence = head.sequence;
    auto side = [&](bool keys, const Strided<Element>& by_query, const Strided<Element>& by_key) {
      return keys ? key_rows(sequence, by_key, head.kv_index(), j) : query_rows(sequence, by_query, head.index, i);
    };
    const Tile qk = products.template scores<HEAD_DIM>(side(KEYS_ON_ROWS, p.q, p.k), side(!KEYS_ON_ROWS, p.q, p.k));
    Tile dweights;
    if constexpr (DERIVATIVES)
      dweights = products.template products<VALUE_DIM>(side(KEYS_ON_ROWS, p.dout, p.v), side(!KEYS_ON_ROWS, p.dout, p.v));

    PlainGradients result;
    Tile::each([&](int r, int c) {
      const int query = i + (KEYS_ON_ROWS ? Tile::score_column(c) : Tile::row(r));
      const int key = j + (KEYS_ON_ROWS ? Tile::row(r) : Tile::score_column(c));
      if (!head.visible(query, key)) return;
      const i64 row = sequence.row_index(p, head.index, query);
      Wide cap_slope = 1;
      const Wide logit = head.logit(qk.at[r][c], head.bias(query, key), query, key, cap_slope);
      const Wide weight = weight_of(p, Rebase::of(p, row)(p, logit), weight_shift(p.lse[row]));
      const bool kept = head.kept(query, key);
      result.weights.at[r][c] = kept ? weight : 0;
      result.dlogits.at[r][c] = weight * (head.through_dropout(dweights.at[r][c], kept) - p.delta[row]);
      result.dscores.at[r][c] = result.dlogits.at[r][c] * cap_slope;
    });
    return result;
  }
};
