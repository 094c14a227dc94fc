// The tangents of the gradients of the arrays that `score_mod` reads, summed as backward_dcaptured.metal sums those.
//
// A threadgroup owns kTileRows queries of one KV head's group, with q, tq and dout in registers, and walks over their
// keys as the forward pass does. Threadgroup memory holds the tiles of `DualStage`.

#include "attention/common/pending_sum.h"
#include "attention/common/row_tile.h"
#include "attention/tangents/gradients.h"
#include "attention/tangents/stage.h"

namespace ua {

UA_INLINE void attention_tdcaptured(const thread Arguments& args, Thread t, threadgroup DualShared& shared) {
  const Lane lane = Lane::of(t);
  const QueryTile rows = QueryTile::of(args, Piece::entry(args, t), t);
  const TileWalk walk = rows.walk;
  const DualKvSource kv = DualKvSource::of(args, rows.head.sequence, rows.kv_head, walk.visible);
  const DualScoreFunction score_function = DualScoreFunction::of(args, rows.head);
  const Mask mask = Mask::of(args, rows.head);
  const Dropout dropout = Dropout::of(args, rows.head);
  const Dual<Operand<kHeadDim>> q = dual_query(args, rows.head, rows.query, lane);
  const Operand<kValueDim> dout = rows.load<kValueDim>(args.dout, lane);
  const FragmentStatistics statistics = FragmentStatistics::load(args, rows.head, QueriesByKeys{rows.query, 0});
  const bool owns_scores = rows.is_written(args) && t.simdgroup % kDimSlices == 0;

  DualKvStage stage = DualKvStage::of(shared, t);
  PendingSum pending[kLoadGradients];
  for (ColumnTile tile = walk.first(); walk.contains(tile); tile = walk.next(tile)) {
    const QueriesByKeys place = {rows.query, tile.first + lane.column};
    Visibility visible = mask.visibility(args, tile, place);
    const ScoreFunction::Inputs inputs = score_function.fetch(args, place, visible);
    if (!stage.load(kv.keys(tile), kv.values(tile), visible.any())) continue;
    const DualLogits logits = score_function.apply(args, stage.dot_first(q), inputs, kv, place, visible);
    const Dual<Fragment> dweights = dweights_of(args, stage.dot_second(dout), dropout, place, visible);
    const Dual<Fragment> dlogits = DualGradients::of(logits, dweights, statistics, visible).dlogits;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      if (!owns_scores || !visible.has(e)) continue;
      const ModifiedScore modified = score_function.function.modify(args, logits.value.scores.at[e], place, e);
      UA_UNROLL for (int n = 0; n < kLoadGradients; ++n) {
        const LoadGradient load = modified.loads[n];
        const float tderivative = fma(load.curvature, logits.motion[e].tscore, load.drift);
        pending[n].add(args, load, dlogits.tangent.at[e]);
        pending[n].sum.add_product(dlogits.value.at[e], tderivative);
      }
    }
  }
  UA_UNROLL for (int n = 0; n < kLoadGradients; ++n) pending[n].flush(args);
}

}  // namespace ua
