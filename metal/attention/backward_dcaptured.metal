// The gradients of the arrays that `score_mod` reads: each score adds to the elements that were read for it.
//
// A threadgroup owns kTileRows queries of one KV head's group, with q and dout in registers, and walks over their keys
// as the forward pass does. Threadgroup memory holds a tile of k and one of v, guarded by `Stage::load`. Any score may
// add to any element, so the sums are exact ones in device memory, and passes/dcaptured_sum.metal rounds them.

#include "attention/common/gradients.h"
#include "attention/common/pending_sum.h"
#include "attention/common/row_tile.h"
#include "attention/common/stage.h"

namespace ua {

UA_INLINE void attention_dcaptured(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  const Lane lane = Lane::of(t);
  const QueryTile rows = QueryTile::of(args, Piece::entry(args, t), t);
  const TileWalk walk = rows.walk;
  const KvSource kv = KvSource::of(args, rows.head.sequence, rows.kv_head, walk.visible);
  const ScoreFunction score_function = ScoreFunction::of(args, rows.head);
  const Mask mask = Mask::of(args, rows.head);
  const Dropout dropout = Dropout::of(args, rows.head);
  const Operand<kHeadDim> q = rows.load<kHeadDim>(args.q, lane);
  const Operand<kValueDim> dout = rows.load<kValueDim>(args.dout, lane);
  const RowTerms terms = RowTerms::load(args, rows.head, QueriesByKeys{rows.query, 0});
  const bool owns_scores = rows.is_written(args) && t.simdgroup % kDimSlices == 0;

  KvStage stage = KvStage::of(shared, t);
  PendingSum pending[kLoadGradients];
  for (ColumnTile tile = walk.first(); walk.contains(tile); tile = walk.next(tile)) {
    const QueriesByKeys place = {rows.query, tile.first + lane.column};
    Visibility visible = mask.visibility(args, tile, place);
    const ScoreFunction::Inputs inputs = score_function.fetch(args, place, visible);
    if (!stage.load(kv.keys(tile), kv.values(tile), visible.any())) continue;
    const Logits logits = score_function.apply(args, stage.first.dot(q), inputs, kv, place, visible);
    Fragment dweights = stage.second.dot(dout);
    dropout.apply(args, dweights, place);
    const Fragment dlogits = ScoreGradients::of(args, logits, dweights, terms, visible).dlogits;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      if (!owns_scores || !visible.has(e)) continue;
      const ModifiedScore modified = score_function.modify(args, logits.scores.at[e], place, e);
      UA_UNROLL for (int n = 0; n < kLoadGradients; ++n) pending[n].add(args, modified.loads[n], dlogits.at[e]);
    }
  }
  UA_UNROLL for (int n = 0; n < kLoadGradients; ++n) pending[n].flush(args);
}

}  // namespace ua
