// The tangent of the bias's gradient, which is summed as that gradient is (passes/bias_sums.cuh).
#include "attention/tangents/gradients.cuh"

#include "attention/passes/bias_sums.cuh"

using WideTile = Wide[ROWS][COLUMNS + 1];
static_assert(sizeof(WideTile) <= SHARED_BYTES, "the sum takes the operands' place");

KERNEL __launch_bounds__(THREADS, 1)
tangent_bias(const __grid_constant__ Params p, const __grid_constant__ Shares shares) {
  const int share = blockIdx.x / shares.owned.count();
  const Tiles own = shares.owned.place_of(blockIdx.x % shares.owned.count());

  Wide sum[Scores::SIZE] = {};
  for (i64 n = share; n < shares.summed.count(); n += shares.count) {
    const Tiles term = shares.summed.place_of(n);
    const Head head{p, Sequence::of(p, p.reader_of_bias(own.batch, term.batch)), own.heads + term.heads};
    const int i = (own.queries + term.queries) * ROWS, j = (own.keys + term.keys) * COLUMNS;
    const auto walk = TileWalk<COLUMNS>::of(head, i, ROWS);
    if (!walk.visits(j)) continue;
    const auto tile = ScoreTile::of(DualScoreFunction::of(head), walk.tile_at(j), i, j);
    auto add_tile = [&](const auto& queries, const auto& keys) {
      const auto gradients = DualGradients::of(tile, queries, keys);
      UNROLL for (int e = 0; e < Scores::SIZE; ++e) sum[e] += gradients.dbiases.at[e].tangent;
    };
    with_tile(QueryRows::of(head, i), KeyRows::of(p, head.sequence, head.kv_index(), j), add_tile);
  }
  WideTile& sums = *reinterpret_cast<WideTile*>(shared_memory);
  __syncthreads();
  UNROLL for (int e = 0; e < Scores::SIZE; ++e) sums[ScoreTile::query_offset(e)][ScoreTile::key_offset(e)] = sum[e];
  __syncthreads();
  store_share(p, shares, own, share, sums);
}
