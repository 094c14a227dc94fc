// The tangents that are sums over a key's queries: tdk and tdv.
//
// A block owns ROWS keys of one KV head, and walks the queries that see them, one head of the group after another.
#include "attention/tangents/gradients.cuh"

KERNEL __launch_bounds__(THREADS, 1) tangent_keys(const __grid_constant__ Params p, BlockOrder order) {
  const Block block = key_block<ROWS>(p, order, blockIdx.x);
  const Sequence& sequence = block.sequence;
  if (block.first >= sequence.kv_rows || is_for_other_form(p, sequence, block.head)) return;
  const auto walk = TransposedTileWalk<COLUMNS>::of<COLUMNS>(p, sequence, block.head, block.first, ROWS);

  Sums<HEAD_DIM> tdk{};
  Sums<VALUE_DIM> tdv{};
  auto queries_of = [&](const auto& tile) {
    Sequence own = sequence;
    if constexpr (WGMMA) asm volatile("" : "+r"(own.index));  // as in `for_each_key_tile`
    return QueryRows::of({p, own, tile.head}, tile.first);
  };
  auto add_tile = [&](const auto& tile, const auto& keys, const auto& queries) {
    const auto scores = ScoreTile::of(DualScoreFunction::of({p, sequence, tile.head}), tile, tile.first, block.first);
    if (Scores::may_skip(scores.hidden)) return;
    const auto gradients = DualGradients::of(scores, queries, keys);
    add_weighted<WEIGHTS_MOVE>(tdv, gradients.weights, queries.dout);
    add_weighted<true>(tdk, gradients.dscores, queries.q);
  };
  for_each_tile(walk, KeyRows::of(p, sequence, block.head, block.first), queries_of, add_tile);

  tdk.write(key_results(sequence, p.tdk, block.head, block.first), p.scale);
  tdv.write(key_results(sequence, p.tdv, block.head, block.first), ScoreFunction::weight_factor(p));
}
