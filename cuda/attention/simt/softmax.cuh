// The online softmax over SIMT tiles. Sixteen neighbouring lanes share a row.
#pragma once
#include "attention/common/softmax.cuh"
#include "attention/common/tile_walk.cuh"
#include "attention/simt/tiles.cuh"

template <int ROWS> struct SimtSoftmax {
  using Tile = SimtTile<ROWS>;
  Wide row_max[Tile::OWN_ROWS], sum[Tile::OWN_ROWS] = {};

  INLINE SimtSoftmax() { UNROLL for (Wide& x : row_max) x = -INF; }

  // The products of the queries from i on with `keys` become final weights. `rescale_row(r, factor)` is for what row r
  // has accumulated with earlier weights.
  template <class Rescale>
  INLINE void update(const ScoreFunction& score_function, Tile& scores, int i, const KeyTile<SIMT_COLUMNS>& keys,
                     Rescale rescale_row) {
    const Head& head = score_function.head;
    UNROLL for (int r = 0; r < Tile::OWN_ROWS; ++r) {
      const int query = i + Tile::row(r);
      Wide highest = row_max[r], tile_sum = 0;
      UNROLL for (int c = 0; c < 4; ++c) {
        const int key = keys.first + Tile::score_column(c);
        Wide& x = scores.at[r][c];
        x = keys.shows(head, query, key) ? score_function.logit(x, query, key) : -Wide(INF);
        highest = max(highest, x);
      }
      highest = reduce_lanes<16>(highest, Max());
      const Wide base = highest == -INF ? 0 : highest;  // -inf - -inf would be NaN
      UNROLL for (int c = 0; c < 4; ++c) {
        const Wide weight = fast_exp((scores.at[r][c] - base) * logit_scale(head.p));
        tile_sum += weight;
        scores.at[r][c] = score_function.final_weight(weight, query, keys.first + Tile::score_column(c));
      }
      const Wide rescale = fast_exp((row_max[r] - base) * logit_scale(head.p));
      row_max[r] = highest;
      sum[r] = sum[r] * rescale + tile_sum;
      rescale_row(r, rescale);
    }
  }

  INLINE RowEnd finish(const Head& head, int r) const {
    return finish_row(head, row_max[r], reduce_lanes<16>(sum[r], Sum()));
  }
};
