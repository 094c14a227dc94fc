// Each row's term of the gradient of its head's ALiBi slope. Nothing has a tangent here.
//
// A block owns ROWS queries of one head and walks their keys once.
#include "attention/tangents/gradients.cuh"

KERNEL __launch_bounds__(THREADS, 1) tangent_slopes(const __grid_constant__ Params p, BlockOrder order) {
  const Block block = query_block<ROWS>(p, order, blockIdx.x);
  if (block.first >= block.sequence.q_rows) return;
  const Head head{p, block.sequence, block.head};
  if (is_for_other_form(p, block.sequence, head.kv_index())) return;

  Dual dslopes[Scores::OWN_ROWS] = {};
  for_each_key_tile(head, block.first, [&](const ScoreTile& tile, const auto& queries, const auto& keys) {
    DualGradients::of(tile, queries, keys).add_dslopes(tile, dslopes);
  });

  UNROLL for (int r = 0; r < Scores::OWN_ROWS; ++r) {
    const Wide term = row_total(dslopes[r]).value;
    if (const OwnRow row = OwnRow::of(head, block.first, r); row.stores) store_dslope(p, row.index, term);
  }
}
