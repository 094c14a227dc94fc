// dq = scale * dS k, with the weights recomputed from lse.
//
// A threadgroup owns kTileRows queries of one KV head's group, with q, dout and dq in registers, and walks over their
// keys as the forward pass does. Threadgroup memory holds a tile of k and one of v, guarded by `Stage::load`.
// It also finds the error of delta, for itself and the other gradients (common/delta_error.h).

#include "attention/common/delta_error.h"
#include "attention/common/row_tile.h"
#include "attention/common/stage.h"

namespace ua {

UA_INLINE void attention_dq(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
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

  KvStage stage = KvStage::of(shared, t);
  Accumulator<kHeadDim> dq = {};
  RowBalance balance;
  for (ColumnTile tile = walk.first(); walk.contains(tile); tile = walk.next(tile)) {
    const QueriesByKeys place = {rows.query, tile.first + lane.column};
    Visibility visible = mask.visibility(args, tile, place);
    const ScoreFunction::Inputs inputs = score_function.fetch(args, place, visible);
    if (!stage.load(kv.keys(tile), kv.values(tile), visible.any())) continue;
    const Logits logits = score_function.apply(args, stage.first.dot(q), inputs, kv, place, visible);
    Fragment dweights = stage.second.dot(dout);
    dropout.apply(args, dweights, place);
    const ScoreGradients gradients = ScoreGradients::of(args, logits, dweights, terms, visible);
    balance.add(gradients, logits, place);
    accumulate_unrounded(stage.first, dq, gradients.dproducts);
  }
  end_products(dq, lane);

  const float delta_error = balance.delta_error(args, rows.head, rows.query, terms, lane);
  balance.correct(dq, delta_error, kv, lane);
  if (!rows.is_written(args)) return;
  if (lane.leads_row()) *rows.row_of(args, args.found_delta_error) = delta_error;
  dq.store(rows.row_of(args, args.dq), rows.takes_part() ? ScoreFunction::gradient_scale(args) : 0.0f, lane);
}

}  // namespace ua
