// The tangents that are sums over a query's keys: tout, tdq and the row's term of tdslopes.
//
// A block owns ROWS queries of one head and walks their keys once.
#include "attention/tangents/gradients.cuh"

// It locates the block again, or all that it needs of that would take registers throughout the main loop.
INLINE void store_results(const Params& p, BlockOrder order, const Sums<VALUE_DIM>& tout, const Sums<HEAD_DIM>& tdq,
                          const Dual (&dslopes)[Scores::OWN_ROWS]) {
  int number;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(number));
  const Block block = query_block<ROWS>(p, order, number);
  const Head head{p, block.sequence, block.head};
  tout.write(query_results(block.sequence, p.tout, head.index, block.first), ScoreFunction::weight_factor(p));
  tdq.write(query_results(block.sequence, p.tdq, head.index, block.first), p.scale);
  UNROLL for (int r = 0; r < Scores::OWN_ROWS; ++r) {
    const Wide term = row_total(dslopes[r]).tangent;
    if (const OwnRow row = OwnRow::of(head, block.first, r); row.stores) store_dslope(p, row.index, term);
  }
}

KERNEL __launch_bounds__(THREADS, 1) tangent_queries(const __grid_constant__ Params p, BlockOrder order) {
  const Block block = query_block<ROWS>(p, order, blockIdx.x);
  if (block.first >= block.sequence.q_rows) return;
  const Head head{p, block.sequence, block.head};
  if (is_for_other_form(p, block.sequence, head.kv_index())) return;

  Sums<VALUE_DIM> tout{};
  Sums<HEAD_DIM> tdq{};
  Dual dslopes[Scores::OWN_ROWS] = {};
  for_each_key_tile(head, block.first, [&](const ScoreTile& tile, const auto& queries, const auto& keys) {
    const auto gradients = DualGradients::of(tile, queries, keys);
    gradients.add_dslopes(tile, dslopes);
    add_weighted<WEIGHTS_MOVE>(tout, gradients.weights, keys.v);
    add_weighted<true>(tdq, gradients.dscores, keys.k);
  });
  store_results(p, order, tout, tdq, dslopes);
}
