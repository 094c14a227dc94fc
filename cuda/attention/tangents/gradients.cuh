// What the backward kernels know of a tile of scores, as dual numbers. All is 0 where a key has no weight.
#pragma once
#include "attention/tangents/tiles.cuh"

struct DualGradients {
  Scores weights;  // the final ones
  Scores scores;   // as `score_mod` gets them, with or without a weight
  Scores dlogits, dbiases;
  Scores dscores;  // the gradient of scale * q·k

  template <class Queries, class Keys>
  static INLINE DualGradients of(const ScoreTile& tile, const Queries& queries, const Keys& keys) {
    auto between = [](const auto& of_queries, const auto& of_keys) {
      if constexpr (OWNS_KEYS) return products(of_keys, of_queries);
      else return products(of_queries, of_keys);
    };
    const Scores qk = between(queries.q, keys.k), dweights = tile.dweights(between(queries.dout, keys.v));
    DualGradients all;
    UNROLL for (int e = 0; e < Scores::SIZE; ++e) {
      const RowStatistics row = queries.statistics[tile.query_offset(e)];
      const Logit logit = tile.logit(qk, e);
      const Dual weight = row.weight(logit.logit), dlogit = row.dlogit(weight, dweights.at[e]);
      const Dual dbias = logit.dbias(dlogit);
      // Without a weight, what came from a bias or a score function may be anything.
      auto if_weighed = [&](Dual x) { return ScoreFunction::ADDS_DATA && weight.value == 0 ? Dual{} : x; };
      all.weights.at[e] = if_weighed(weight);
      all.scores.at[e] = logit.score;
      all.dlogits.at[e] = if_weighed(dlogit);
      all.dbiases.at[e] = if_weighed(dbias);
      all.dscores.at[e] = if_weighed(logit.dscore(dbias));
    }
    all.weights = tile.final_weights(all.weights);
    return all;
  }

  // To a lane's shares of its rows' terms of the slope's gradient.
  INLINE void add_dslopes(const ScoreTile& tile, Dual (&sums)[Scores::OWN_ROWS]) const {
    UNROLL for (int e = 0; e < Scores::SIZE; ++e) {
      Dual& sum = sums[Scores::own_row(e)];
      sum = sum + tile.function.dslope(dbiases.at[e], tile.query(e), tile.key(e));
    }
  }
};
