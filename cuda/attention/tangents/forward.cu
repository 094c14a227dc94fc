// The tangent of attention: its forward pass on dual numbers.
//
// A block owns ROWS queries of one head and walks their keys once. It sums both the output and its tangent.
#include "attention/tangents/softmax.cuh"

KERNEL __launch_bounds__(THREADS, 1) tangent_forward(const __grid_constant__ Params p, BlockOrder order) {
  const Block block = query_block<ROWS>(p, order, blockIdx.x);
  if (block.first >= block.sequence.q_rows) return;
  const Head head{p, block.sequence, block.head};
  if (is_for_other_form(p, block.sequence, head.kv_index())) return;

  DualSoftmax softmax(head);
  Sums<VALUE_DIM> out{}, tout{};
  auto scale_row = [&](int r, auto scaled) {
    UNROLL for (int n = 0; n < out.SIZE; ++n) {
      if (out.own_row(n) != r) continue;
      const Dual x = scaled(Dual{WEIGHTS_MOVE ? out[n] : 0, tout[n]});
      out[n] = x.value, tout[n] = x.tangent;
    }
  };
  for_each_key_tile(head, block.first, [&](const ScoreTile& tile, const auto& queries, const auto& keys) {
    const Scores weights = softmax.weigh(tile.logits(products(queries.q, keys.k)), [&](int r, Dual rescale, auto) {
      scale_row(r, [&](Dual x) { return x * rescale; });
    });
    add_weighted<WEIGHTS_MOVE, WEIGHTS_MOVE>(tout, tile.final_weights(weights), on_to_values(keys), &out);
  });

  UNROLL for (int r = 0; r < Scores::OWN_ROWS; ++r) {
    const OwnRow row = OwnRow::of(head, block.first, r);
    const auto end = softmax.finish(head, r, row.exists);
    scale_row(r, [&](Dual x) { return end.inverse_sum.value == 0 ? Dual{} : x * end.inverse_sum; });
    if (row.stores) p.tlse[row.index] = end.tlse;
  }
  tout.write(query_results(block.sequence, p.tout, head.index, block.first), ScoreFunction::weight_factor(p));
}
