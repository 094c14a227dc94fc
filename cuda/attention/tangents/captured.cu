// The tangent of the gradient of an array that `score_mod` reads, through one of its loads. It is summed as that
// gradient is (passes/captured_sums.cuh).
//
// A block owns ROWS queries of one head and walks their keys once.
#include "attention/tangents/gradients.cuh"

#include "attention/passes/captured_sums.cuh"

KERNEL __launch_bounds__(THREADS, 1) tangent_captured(const __grid_constant__ Params p, BlockOrder order,
                                                      const __grid_constant__ FixedPointSums sums, int measures) {
  const Block block = query_block<ROWS>(p, order, blockIdx.x);
  if (block.first >= block.sequence.q_rows) return;
  const Head head{p, block.sequence, block.head};

  Adder adder{sums, bool(measures)};
  for_each_key_tile(head, block.first, [&](const ScoreTile& tile, const auto& queries, const auto& keys) {
    const auto gradients = DualGradients::of(tile, queries, keys);
    UNROLL for (int e = 0; e < Scores::SIZE; ++e) {
      const Dual dlogit = gradients.dlogits.at[e], score = gradients.scores.at[e];
      if (dlogit.value == 0 && dlogit.tangent == 0) continue;
      const auto load = p.score_mod->load(score.value, head.sequence.index, head.index, tile.query(e), tile.key(e));
      adder.add(load.offset, (dlogit * Dual{load.derivative, fma(load.curvature, score.tangent, load.drift)}).tangent);
    }
  });
  adder.finish();
}
