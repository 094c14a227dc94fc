// Before the backward kernels: each row's `RowStatistics`, and from them tlse and the row's term of tdsinks.
//
// A block owns ROWS queries of one head and walks their keys once. Delta is the weighted mean of the very dout·v that
// the later kernels take it from, centred like the logits on the heaviest key's.
#include "attention/tangents/softmax.cuh"

KERNEL __launch_bounds__(THREADS, 1) tangent_statistics(const __grid_constant__ Params p, BlockOrder order) {
  const Block block = query_block<ROWS>(p, order, blockIdx.x);
  if (block.first >= block.sequence.q_rows) return;
  const Head head{p, block.sequence, block.head};
  if (is_for_other_form(p, block.sequence, head.kv_index())) return;

  DualSoftmax softmax(head);
  Dual centre[Scores::OWN_ROWS] = {};
  Dual sum[Scores::OWN_ROWS] = {};  // this lane's share of Σ weight * (dweight - centre)
  for_each_key_tile(head, block.first, [&](const ScoreTile& tile, const auto& queries, const auto& keys) {
    const Scores logits = tile.logits(products(queries.q, keys.k));
    const Scores dweights = tile.dweights(products(queries.dout, keys.v));
    const Scores weights = softmax.weigh(logits, [&](int r, Dual rescale, auto at_top) {
      const Dual moved = at_top(dweights, centre[r]);
      sum[r] = (sum[r] + (centre[r] - moved) * softmax.sum[r]) * rescale;
      centre[r] = moved;
    });
    UNROLL for (int r = 0; r < Scores::OWN_ROWS; ++r) {
      Dual added{};
      softmax.in_row(r, [&](int e) { added = added + weights.at[e] * (dweights.at[e] - centre[r]); });
      sum[r] = sum[r] + added;
    }
  });

  UNROLL for (int r = 0; r < Scores::OWN_ROWS; ++r) {
    const OwnRow row = OwnRow::of(head, block.first, r);
    const auto end = softmax.finish(head, r, row.exists);
    const Dual mean = row_total(sum[r]) * end.inverse_sum;
    if (!row.stores) continue;
    RowStatistics statistics{};
    if (end.inverse_sum.value != 0)
      statistics = {softmax.top[r], end.inverse_sum, centre[r], mean - Dual{p.dlse ? p.dlse[row.index] : 0, 0}};
    p.statistics[row.index] = statistics;
    if (!p.tlse) continue;
    p.tlse[row.index] = end.tlse;
    store_dsink(p, row.index, statistics.dlogit(statistics.weight(sink_of(head)), {}).tangent);
  }
}
