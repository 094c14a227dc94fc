// What the backward pass knows of a SIMT tile of scores. All but q·k is 0 for a key that is hidden.
#pragma once
#include "attention/common/backward_weights.cuh"
#include "attention/common/kv_source.cuh"
#include "attention/simt/tiles.cuh"

template <int ROWS> struct SimtGradients {
  using Tile = SimtTile<ROWS>;
  Tile qk;
  Tile weights;  // the final ones
  Tile dlogits;
  Tile dscores;  // the gradient of scale * q·k

  // For the `tile` of a walk whose first query is i and first key j. Without DERIVATIVES only `weights` is of use.
  template <bool KEYS_ON_ROWS, bool DERIVATIVES = true, class WalkTile>
  static INLINE SimtGradients of(SimtProducts<ROWS>& products, const Head& head, const WalkTile& tile, int i, int j) {
    const Params& p = head.p;
    const Sequence& sequence = head.sequence;
    const auto score_function = ScoreFunction::of(head);
    const KvSource kv{p, sequence, head.kv_index()};
    const auto q = query_rows(sequence, p.q, head.index, i), dout = query_rows(sequence, p.dout, head.index, i);
    const auto k = kv.keys(j), v = kv.values(j);
    const Tile qk = products.template scores<HEAD_DIM>(KEYS_ON_ROWS ? k : q, KEYS_ON_ROWS ? q : k);
    Tile dweights;
    if constexpr (DERIVATIVES)
      dweights = products.template products<VALUE_DIM>(KEYS_ON_ROWS ? v : dout, KEYS_ON_ROWS ? dout : v);

    SimtGradients result{qk};
    Tile::each([&](int r, int c) {
      const int query = i + (KEYS_ON_ROWS ? Tile::score_column(c) : Tile::row(r));
      const int key = j + (KEYS_ON_ROWS ? Tile::row(r) : Tile::score_column(c));
      if (!tile.shows(head, query, key)) return;
      const i64 row = sequence.row_index(p, head.index, query);
      Wide derivative;
      const Wide logit = score_function.logit(qk.at[r][c], query, key, derivative);
      const Wide weight = weight_of(p, Rebase::of(p, row)(p, logit), weight_shift(p.lse[row]));
      result.weights.at[r][c] = score_function.final_weight(weight, query, key);
      result.dlogits.at[r][c] = score_function.dlogit(weight, dweights.at[r][c], p.delta[row], query, key);
      result.dscores.at[r][c] = score_function.dscore(result.dlogits.at[r][c], derivative);
    });
    return result;
  }
};
